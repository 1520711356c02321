"""A covary model behind BoTorch's interface."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models import ModelListGP
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import FantasizeMixin
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform, Standardize
from botorch.posteriors import GPyTorchPosterior, Posterior
from botorch.posteriors.fully_bayesian import GaussianMixturePosterior
from torch import Tensor

from covary import settings
from covary._runtime.binding import descendants
from covary._runtime.checks import require_finite
from covary._runtime.overrides import is_overridden
from covary._runtime.registries import own_buffers, own_parameters
from covary._runtime.tensors import broadcast_shapes
from covary.botorch.distributions import to_gpytorch
from covary.botorch.fantasies import Fantasies
from covary.botorch.layout import Layout, layout_of
from covary.botorch.serving import to_served_gp
from covary.covariance import Covariance, Diagonal
from covary.deploy.members import Head, Packed
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.distributions.multivariate_normal import Origin
from covary.errors import ExportError, ShapeError
from covary.likelihoods import FixedNoiseGaussianLikelihood, Likelihood, _GaussianLikelihoodBase
from covary.likelihoods.gaussian import warp_of
from covary.models import ExactGP, IndependentModelList
from covary.posterior.pairing import join

DROP_FAILED = "Drop the rows of failed trials, or give them a pessimistic value."


def as_model(
    model: torch.nn.Module,
    *,
    likelihood: Likelihood | None = None,
    input_transform: InputTransform | None = None,
    outcome_transform: OutcomeTransform | None = None,
    outputs_in_batch: bool = False,
) -> Adapter | ModelListGP:
    """A BoTorch model that predicts through ``model``, which it puts in eval mode and does not copy.

    Args:
        model: An exact, sampled or variational GP with one or several outputs, or an `IndependentModelList`.
        likelihood: For observation noise and fantasies. By default the model's own, if it has one.
        input_transform: From BoTorch's points to the inputs that the model was trained on.
        outcome_transform: The one that has already turned the outcomes into the model's targets.
        outputs_in_batch: Whether the last dimension of the model's batch counts independent outputs.

    Returns:
        An `Adapter`, or for a list a ``ModelListGP`` of them.

    Examples:
        >>> from covary.models import SaasGP
        >>> x = torch.linspace(0, 1, 12, dtype=torch.float64).unsqueeze(-1)
        >>> adapter = as_model(SaasGP(x, (6 * x).sin()))
        >>> adapter.posterior(x.view(4, 3, 1)).mean.shape  # [batch, q, outputs]
        torch.Size([4, 3, 1])
    """
    if isinstance(model, IndependentModelList):
        if likelihood is not None or outputs_in_batch:
            raise TypeError("For options of their own, wrap the members: ModelListGP(as_model(first, ...), ...).")
        members, start = [], 0
        for member in model.eval().models:
            layout = layout_of(member, False)
            columns, start = list(range(start, start + layout.outputs)), start + layout.outputs
            own = None if outcome_transform is None else outcome_transform.subset_output(columns)
            members.append(Adapter(member, layout, None, input_transform, own))
        return ModelListGP(*members).eval()
    return Adapter(model, layout_of(model, outputs_in_batch), likelihood, input_transform, outcome_transform)


class Adapter(GPyTorchModel, FantasizeMixin):
    """A covary model as a BoTorch model. Make one with `as_model`, which describes the arguments.

    As in BoTorch's own models, noise variances are on the scale of the transformed outcomes, and the draws of a
    sampled model are dimension -3 of a posterior.
    """

    model: Any
    """The covary model behind it."""

    _supports_batched_models = False  # Ax then fits one for each metric

    def __init__(
        self,
        model: Any,
        layout: Layout,
        likelihood: Likelihood | None = None,
        input_transform: InputTransform | None = None,
        outcome_transform: OutcomeTransform | None = None,
    ) -> None:
        if any(warp_of(part) is not None for part in (likelihood, *model.modules())):
            raise NotImplementedError("BoTorch would optimize in the warp's units. Use an outcome_transform instead.")
        super().__init__()
        self.model, self._layout, self._likelihood = model, layout, likelihood
        self.fantasies: Fantasies | None = None
        self._chosen: list[int] | None = None  # the outputs that `subset_output` kept
        self._imagined = False  # whether it came from `fantasize`
        self._supports_cache_root = not layout.multitask  # BoTorch can only update independent outputs' factors
        # BoTorch asks whether these attributes exist.
        if input_transform is not None:
            self.input_transform = input_transform
        if outcome_transform is not None:
            if not getattr(outcome_transform, "_is_trained", True):
                raise ValueError("The outcome transform has seen no outcomes. Make the model's targets with it first.")
            self.outcome_transform = outcome_transform
        self.eval()

    # What BoTorch and Ax read.

    @property
    def num_outputs(self) -> int:
        """The size of the last dimension of a posterior."""
        return self._layout.outputs if self._chosen is None else len(self._chosen)

    @property
    def batch_shape(self) -> torch.Size:
        """The model's batch, with any draws last and without the outputs, broadcast with that of any fantasies."""
        batch = (*self._layout.batch, self.model.num_draws) if self._sampled else self._layout.batch
        if self.fantasies is not None:
            batch = broadcast_shapes(batch, self.fantasies.targets.shape[: -3 if self._layout.in_batch else -2])
        return torch.Size(batch)

    @property
    def _sampled(self) -> bool:
        return getattr(self.model, "num_draws", 0) > 0

    _is_fully_bayesian = _sampled

    @property
    def _is_ensemble(self) -> bool:
        """Whether an acquisition function should average over the draws."""
        return self._sampled and not self._imagined

    @property
    def likelihood(self) -> Any:
        """The one given to `as_model`, or else the model's own, or None."""
        return getattr(self.model, "likelihood", None) if self._likelihood is None else self._likelihood

    @property
    def covar_module(self) -> Any:
        """The model's kernel."""
        return self.model.covar_module

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """``[..., n, d]``, or ``[..., outputs, n, d]`` for independent outputs, with any further observations last.

        As in BoTorch's own models, they have been through the input transform in eval mode, and not in training mode.
        """
        if self.training and (original := self._original_train_inputs) is not None:
            return (original,)
        x = self.model.train_inputs[0]
        x = x if self.fantasies is None else join(x, self.fantasies.inputs)
        return (self._expanded(x, self._all_targets().shape[: -1 - self._layout.multitask]),)

    @property
    def train_targets(self) -> Tensor:
        """``[..., n]``, ``[..., outputs, n]`` or a multitask model's ``[..., n, tasks]``, once transformed."""
        return self._chosen_part(self._all_targets(), -1 if self._layout.multitask else -2)

    @property
    def _original_train_inputs(self) -> Tensor | None:
        if not hasattr(self, "input_transform"):
            return None
        x = self._untransformed_inputs()
        x = x if self.fantasies is None else join(x, self.fantasies.points)
        return self._expanded(x, (self._layout.outputs,) if self._layout.in_batch else ())

    @property
    def _has_transformed_inputs(self) -> bool:
        return hasattr(self, "input_transform") and not self.training

    def _untransformed_inputs(self) -> Tensor:
        return self.input_transform.untransform(self.model.train_inputs[0])

    def _all_targets(self) -> Tensor:
        y, layout = self.model.train_targets, self._layout
        if self.fantasies is None:
            return y
        if not layout.multitask:
            return join(y.unsqueeze(-1), self.fantasies.targets).squeeze(-1)
        return join(y, self.fantasies.targets.squeeze(-1).unflatten(-1, (-1, layout.outputs)))

    def _expanded(self, x: Tensor, batch: tuple[int, ...]) -> Tensor:
        """Inputs as the model takes them, in BoTorch's layout and with at least this batch."""
        layout = self._layout
        if layout.multitask and layout.output_dims and self.fantasies is not None:
            x = x.squeeze(tuple(range(-2 - layout.output_dims, -2)))
        x = x.expand(*broadcast_shapes(x.shape[:-2], batch), -1, -1)
        return self._chosen_part(x, -3) if layout.in_batch else x

    def _chosen_part(self, tensor: Tensor, dim: int) -> Tensor:
        if self._chosen is None:
            return tensor
        return torch.stack([tensor.select(dim, i) for i in self._chosen], dim).squeeze(dim)

    def _set_transformed_inputs(self) -> None:
        """The model holds transformed inputs in either mode, so there is nothing to swap."""

    _revert_to_original_inputs = _set_transformed_inputs

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        return torch.nn.Module.load_state_dict(self, state_dict, strict, assign)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # BoTorch's analytic acquisition functions call to(X) at every evaluation, which nearly always changes nothing.
        # Torch takes a tenth of the evaluation to find that out.
        return self if recurse and _is_idle_cast(fn, self) else super()._apply(fn, recurse)

    def subset_output(self, idcs: list[int]) -> Self:
        """A view of the same model with only the outputs at these indices."""
        view = self._view()
        view._chosen = self._outputs_at(idcs)
        return view

    # Predicting.

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """The joint posterior at q points.

        Args:
            X: ``[..., q, d]``, before the input transform.
            output_indices: The outputs to keep. By default all.
            observation_noise: True to add the likelihood's noise, or variances ``[..., q, outputs]`` to add. Where the
                training noise is known, True adds its average.
            posterior_transform: Applied last.

        Returns:
            A posterior with the mean ``[..., q, outputs]``, or ``[..., draws, q, outputs]`` for a sampled model, in the
            units of the outcomes.
        """
        if self.training or self.model.training:
            self.eval()
        layout, sampled = self._layout, self._sampled
        layout.require_draws_last(self.model)
        X = self.transform_inputs(X)
        x = layout.with_output_dims(X.unsqueeze(-3) if sampled else X)
        normal = self._latent(x)
        if observation_noise is not False:
            given = None if observation_noise is True else observation_noise
            if given is not None and sampled and given.dim() == X.dim():
                given = given.unsqueeze(-3)
            normal = normal.with_moments(normal.loc, normal.lazy_covariance + self._noise(x, normal, given))
        transform, chosen = self._modules.get("outcome_transform"), self._outputs_at(output_indices)
        if chosen is not None:
            index = chosen[0] if len(chosen) == 1 else torch.tensor(chosen, device=X.device)
            normal = normal[..., index, :] if layout.in_batch else normal[..., index]
            transform = None if transform is None else transform.subset_output(chosen)
            layout = Layout() if len(chosen) == 1 else layout
        affine = None
        if type(transform) is Standardize and transform._outputs is None:
            # Its untransform_posterior is several times as slow, and evaluates the whole covariance.
            affine, transform = (
                (layout.from_outputs_last(transform.stdvs), layout.from_outputs_last(transform.means)),
                None,
            )
        kind = GaussianMixturePosterior if sampled else GPyTorchPosterior
        posterior = kind(to_gpytorch(normal, layout.in_batch, affine))
        if transform is not None:
            posterior = transform.untransform_posterior(posterior, X=X)
        if posterior_transform is not None:
            posterior = posterior_transform(posterior=posterior, X=X)
        # Scalarizing forgets that the draws are a mixture.
        return kind(posterior.distribution) if type(posterior) is GPyTorchPosterior is not kind else posterior

    def _latent(self, x: Tensor) -> MultivariateNormal:
        x = x if self.fantasies is None else join(self.fantasies.inputs, x)
        with settings.debug(False):  # BoTorch asks about the training points all the time
            normal = self.model(x).as_interleaved()
        return normal if self.fantasies is None else self.fantasies.condition(normal)

    def _noise(self, x: Tensor, like: MultivariateNormal, given: Tensor | None) -> Covariance:
        """The covariance of the noise at ``x``, for a normal of that shape."""
        likelihood, zeros = self.likelihood, like.loc.new_zeros(like.loc.shape[-1])
        if given is not None:
            require_finite({"The noise": given}, "Give a variance for each point and output.")
            if given.dim() < 2 or given.shape[-2] not in (1, x.shape[-2]) or (given < 0).any():
                raise ShapeError(f"The noise must be variances [..., {x.shape[-2]}, outputs], none of them negative.")
            return Diagonal(self._layout.flat(given.expand(*given.shape[:-2], x.shape[-2], self._layout.outputs)))
        if not isinstance(likelihood, _GaussianLikelihoodBase):
            raise TypeError(
                f"Observation noise needs a Gaussian likelihood, not {type(likelihood).__name__}. "
                "Pass one to as_model as likelihood=, or give the variances as a tensor."
            )
        if isinstance(likelihood, FixedNoiseGaussianLikelihood):
            return Diagonal(likelihood.noise.mean(-1, keepdim=True) + zeros)
        return likelihood(like.with_moments(like.loc, Diagonal(zeros), Origin(False)), x).lazy_covariance

    # Conditioning.

    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any) -> Self:
        """A model that has also seen k further observations, under the same hyperparameters.

        Args:
            X: ``[..., k, d]``, before the input transform.
            Y: ``[..., k, outputs]``, before the outcome transform. A batch gives a batch of models.
            noise: Their noise variances ``[..., k, outputs]``. By default the likelihood's.
            kwargs: Accepted for BoTorch's sake.

        Returns:
            A new adapter. This one does not change.
        """
        if Y.shape[-2:] != (X.shape[-2], self.num_outputs):
            raise ShapeError(f"Y has shape {tuple(Y.shape)}, which must end in {(X.shape[-2], self.num_outputs)}.")
        if self._chosen is not None:
            raise NotImplementedError("Condition on all the outputs first, and take the subset afterwards.")
        self.eval()
        if hasattr(self, "outcome_transform"):
            Y, _ = self.outcome_transform(Y, X=X)
        return self._with_fantasies(X, Y, noise)

    def fantasize(self, *args: Any, **kwargs: Any) -> Self:
        """BoTorch's ``fantasize``: a batch of models, each conditioned on one sample of the posterior at X."""
        fantasy = super().fantasize(*args, **kwargs)
        fantasy._imagined = True  # the knowledge gradient averages over draws, so its inner function must not
        return fantasy

    def get_fantasy_model(self, inputs: Tensor, targets: Tensor, noise: Tensor | None = None) -> Self:
        """How a `ModelListGP` conditions its members: on ``targets [..., k]`` that it has transformed."""
        if self._layout.outputs > 1:
            raise NotImplementedError("A list can only condition members with one output each.")
        return self._with_fantasies(inputs, targets.unsqueeze(-1), None if noise is None else noise.unsqueeze(-1))

    def _with_fantasies(self, X: Tensor, Y: Tensor, noise: Tensor | None) -> Self:
        require_finite({"X": X, "Y": Y}, DROP_FAILED)
        points, x = (
            self._layout.with_output_dims(each.unsqueeze(-3) if self._sampled and each.dim() < Y.dim() else each)
            for each in (X, self.transform_inputs(X))
        )
        kind = MultitaskMultivariateNormal if self._layout.multitask else MultivariateNormal
        zeros = Y.new_zeros(Y.shape[-2:] if self._layout.multitask else Y.shape[-2])
        covariance = self._noise(x, kind(zeros, Diagonal(zeros.flatten())), noise).to_dense()
        view = self._view()
        new = Fantasies(points, x, self._layout.flat(Y).unsqueeze(-1), covariance, noise is not None)
        view.fantasies = new if self.fantasies is None else self.fantasies.concatenate(new)
        return view

    def _view(self) -> Self:
        """A copy that shares its modules and tensors."""
        view = copy.copy(self)
        view.__dict__.update(
            {name: value.copy() for name, value in vars(self).items() if isinstance(value, dict | set)}
        )
        return view

    def _why_not_absorbable(self) -> str | None:
        """Why the fantasies cannot become training data of a copy of the model, or None if they can."""
        assert self.fantasies is not None
        if not isinstance(self.model, ExactGP) or self.likelihood is not self.model.likelihood:
            return "only an exact GP under its own likelihood takes further training data"
        batch = broadcast_shapes(self.fantasies.inputs.shape[:-2], self.fantasies.targets.shape[:-2])
        if math.prod(batch) != (self._layout.outputs if self._layout.in_batch else 1):
            return "they are a batch of fantasies. Condition on X [k, d] and Y [k, outputs]"
        if self.fantasies.has_own_noise and not isinstance(self.likelihood, FixedNoiseGaussianLikelihood):
            return "they came with a known noise, and the model learns its own. Leave out noise="
        return None

    def _conditioned_model(self) -> Any:
        """The model, or a copy of it that has the further observations among its training data."""
        if self.fantasies is None:
            return self.model
        if reason := self._why_not_absorbable():
            raise NotImplementedError(f"This model cannot be fitted or frozen with its further observations: {reason}.")
        layout, x = self._layout, self.fantasies.inputs.detach().flatten(0, -2)
        if not len(x):
            return copy.deepcopy(self.model)
        outputs = (layout.outputs,) if layout.in_batch or layout.multitask else ()
        shape = (len(x), *outputs) if layout.multitask else (*outputs, len(x))
        known = {}
        if isinstance(self.likelihood, FixedNoiseGaussianLikelihood):
            known["noise"] = self.fantasies.noise.detach().diagonal(0, -2, -1).reshape(shape)
        return self.model.get_fantasy_model(x, self.fantasies.targets.detach().reshape(shape), **known)

    def _covary_pack(self, dtype: torch.dtype | None, likelihood: Any = None) -> Packed:
        """What `covary.freeze` and `covary.export` take an adapter for."""
        if is_overridden(self, "posterior") or type(self).transform_inputs is not GPyTorchModel.transform_inputs:
            raise ExportError(
                f"{type(self).__name__} has a posterior or transform_inputs of its own, which cannot be frozen.\n"
                "Put that code in the __call__ of the covary model, or around the frozen one."
            )
        if likelihood is not None and likelihood is not self.likelihood:
            raise TypeError("A BoTorch model predicts under its own noise. Pass likelihood=model.likelihood, or none.")
        gp = to_served_gp(self, self._conditioned_model(), self._layout, self._chosen, noisy=likelihood is not None)
        return Packed(gp, Head(), {"model": type(self).__name__}, [])

    def _outputs_at(self, indices: list[int] | None) -> list[int] | None:
        """The model's outputs at these indices of the adapter's, or None for all in their order."""
        if indices is None or self.num_outputs == 1:  # given noise, a list passes its own indices to its members
            return self._chosen
        everything = list(range(self._layout.outputs))
        if not indices or not all(-self.num_outputs <= i < self.num_outputs for i in indices):
            raise IndexError(f"The model has {self.num_outputs} output(s), but was asked for {indices}.")
        chosen = [(self._chosen or everything)[i] for i in indices]
        return None if chosen == everything else chosen


_KNOWN_APPLY = torch.nn.Module._apply, ExactGP._apply, Adapter._apply


def _is_idle_cast(fn: Callable[[Tensor], Tensor], root: torch.nn.Module) -> bool:
    """Whether ``fn`` is the cast of ``Module.to``, and would return every tensor at or below the root as it is."""
    if not getattr(fn, "__qualname__", "").startswith("Module.to."):
        return False
    tensors: list[Any] = []
    for module in descendants(root):
        if type(module)._apply not in _KNOWN_APPLY:  # another may cast tensors that are not listed here
            return False
        if isinstance(module, ExactGP):
            tensors += [*(module.train_inputs or ()), module.train_targets]
        tensors += [*own_parameters(module).values(), *own_buffers(module).values()]
    # One tensor stands for all of its dtype and device, but a memory format concerns those of 4 or 5 dimensions.
    kinds = {(t.dtype, t.device) if t.ndim < 4 else id(t): t for t in tensors if t is not None}
    return all(fn(tensor) is tensor for tensor in kinds.values())
