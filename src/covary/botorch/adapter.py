"""A covary model behind BoTorch's interface."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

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
from covary._checks import require_finite
from covary._posterior.pairing import join
from covary._tensors import broadcast_shapes
from covary.botorch import shortcut
from covary.botorch.distributions import translated
from covary.botorch.fantasies import Fantasies
from covary.covariance import Covariance, Diagonal
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.distributions.multivariate_normal import Origin
from covary.errors import ShapeError
from covary.likelihoods import FixedNoiseGaussianLikelihood, Likelihood, _GaussianLikelihoodBase
from covary.models import ApproximateGP, ExactGP, IndependentModelList
from covary.models.deep_gps import DeepGP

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
    """
    if isinstance(model, IndependentModelList):
        if likelihood is not None or outputs_in_batch:
            raise TypeError("For options of their own, wrap the members: ModelListGP(as_model(first, ...), ...).")
        members, start = [], 0
        for member in model.eval().models:
            layout = _layout(member, False)
            columns, start = list(range(start, start + layout.outputs)), start + layout.outputs
            own = None if outcome_transform is None else outcome_transform.subset_output(columns)
            members.append(Adapter(member, layout, None, input_transform, own))
        return ModelListGP(*members).eval()
    return Adapter(model, _layout(model, outputs_in_batch), likelihood, input_transform, outcome_transform)


class Layout(NamedTuple):
    """How a model's predictions map to BoTorch's ``[..., q, outputs]``."""

    batch: tuple[int, ...] = ()
    """Without the draws, which the model may gain or lose after it is wrapped."""
    outputs: int = 1
    multitask: bool = False
    """Whether it returns a multitask normal."""
    in_batch: bool = False
    """Whether it returns a batch of normals, the last dimension of which counts the outputs."""
    spare: int = 0
    """How many of the inputs' last batch dimensions become outputs."""

    def spread(self, X: Tensor) -> Tensor:
        return X[(..., *[None] * self.spare, slice(None), slice(None))] if self.spare else X

    def arranged(self, values: Tensor) -> Tensor:
        """``[..., q, outputs]`` in the shape of the model's mean."""
        return values if self.multitask else values.mT if self.in_batch else values.squeeze(-1)

    def flat(self, values: Tensor) -> Tensor:
        """The same, with one value for each row of its covariance."""
        return values.flatten(-2) if self.multitask else self.arranged(values)


def _layout(model: Any, outputs_in_batch: bool) -> Layout:
    if not isinstance(model, ExactGP | ApproximateGP) or isinstance(model, DeepGP):
        raise TypeError(
            f"as_model takes a covary ExactGP, ApproximateGP or IndependentModelList, not {type(model).__name__}.\n"
            "Convert a GPyTorch model with covary.from_gpytorch. A deep GP has no Gaussian posterior to offer."
        )
    points, _ = model.eval()._known_points()
    if points is None or len(points) != 1:
        raise ValueError("BoTorch needs a model with data or inducing points, which takes one tensor of inputs.")
    x = points[0].flatten(0, -2)[:2].detach()
    with torch.no_grad(), settings.debug(False):
        found = model(x)
        batch = list(found.batch_shape)
        if model._draws is not None:
            del batch[-1 - model._draws.rank]
        if isinstance(found, MultitaskMultivariateNormal) and not outputs_in_batch:
            # Tasks may come from a batch of kernels, which would otherwise meet BoTorch's batch of candidates.
            rank = len(found.batch_shape) + 3
            return Layout(tuple(batch), found.num_tasks, True, spare=rank - len(model(x[(None,) * rank]).batch_shape))
    if not outputs_in_batch:
        return Layout(tuple(batch))
    if len(found.event_shape) > 1 or not batch:
        raise ShapeError(f"outputs_in_batch needs a batch of single-output GPs, but the prediction is a {found}.")
    return Layout(tuple(batch[:-1]), batch[-1], in_batch=True, spare=1)


class Adapter(GPyTorchModel, FantasizeMixin):
    """What `as_model` returns. ``model`` is the covary model.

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
        super().__init__()
        self.model, self._layout, self._likelihood = model, layout, likelihood
        self.fantasies: Fantasies | None = None
        self._chosen: list[int] | None = None
        self._imagined = False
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
        return self._layout.outputs if self._chosen is None else len(self._chosen)

    @property
    def batch_shape(self) -> torch.Size:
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
        return getattr(self.model, "likelihood", None) if self._likelihood is None else self._likelihood

    @property
    def covar_module(self) -> Any:
        return self.model.covar_module

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The model's own, before the input transform."""
        x = self.model.train_inputs[0]
        return (self.input_transform.untransform(x) if hasattr(self, "input_transform") else x,)

    def _set_transformed_inputs(self) -> None:
        """The model holds transformed inputs in either mode, so there is nothing to swap."""

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        return torch.nn.Module.load_state_dict(self, state_dict, strict, assign)

    def subset_output(self, idcs: list[int]) -> Adapter:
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
        """The joint posterior at ``X [..., q, d]``.

        ``observation_noise`` is True for the likelihood's, or variances ``[..., q, outputs]``. Where the training
        noise is known, True means its average.
        """
        if self.training or self.model.training:
            self.eval()
        if self._sampled and self.model._draws.rank > self._layout.in_batch:
            raise ShapeError(
                "BoTorch needs the draws last in a batch, but this model has a batch of its own after them.\n"
                "If that counts outputs, pass outputs_in_batch=True to as_model."
            )
        X = self.transform_inputs(X)
        x = self._layout.spread(X.unsqueeze(-3) if self._sampled else X)
        normal = self._latent(x)
        if observation_noise is not False:
            given = None if observation_noise is True else observation_noise
            if given is not None and self._sampled and given.dim() == X.dim():
                given = given.unsqueeze(-3)
            normal = normal._with(normal.loc, normal._covariance + self._noise(x, normal, given))
        transform, chosen = self._modules.get("outcome_transform"), self._outputs_at(output_indices)
        layout = self._layout
        if chosen is not None:
            index = chosen[0] if len(chosen) == 1 else torch.tensor(chosen, device=X.device)
            normal = normal[..., index, :] if layout.in_batch else normal[..., index]
            transform = None if transform is None else transform.subset_output(chosen)
            layout = Layout() if len(chosen) == 1 else layout
        affine = None
        if type(transform) is Standardize and transform._outputs is None:
            # Its own way is several times as slow, and evaluates the whole covariance.
            affine, transform = (layout.arranged(transform.stdvs), layout.arranged(transform.means)), None
        kind = GaussianMixturePosterior if self._sampled else GPyTorchPosterior
        posterior = kind(translated(normal, layout.in_batch, affine))
        if transform is not None:
            posterior = transform.untransform_posterior(posterior, X=X)
        if posterior_transform is not None:
            posterior = posterior_transform(posterior=posterior, X=X)
        # Scalarising forgets that the draws are a mixture.
        return kind(posterior.distribution) if type(posterior) is GPyTorchPosterior is not kind else posterior

    def _latent(self, x: Tensor) -> MultivariateNormal:
        x = x if self.fantasies is None else join(self.fantasies.inputs, x)
        normal = shortcut.predicted(self.model, x)
        if normal is None:
            with settings.debug(False):  # BoTorch asks about the training points all the time
                normal = self.model(x)._by_point()
        return normal if self.fantasies is None else self.fantasies.given(normal)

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
        return likelihood(like._with(like.loc, Diagonal(zeros), Origin(False)), x)._covariance

    # Conditioning.

    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any) -> Adapter:
        """A view of the same model that has also seen ``Y [..., k, outputs]`` at ``X [..., k, d]``."""
        if Y.shape[-2:] != (X.shape[-2], self.num_outputs):
            raise ShapeError(f"Y has shape {tuple(Y.shape)}, which must end in {(X.shape[-2], self.num_outputs)}.")
        if self._chosen is not None:
            raise NotImplementedError("Condition on all the outputs first, and take the subset afterwards.")
        self.eval()
        if hasattr(self, "outcome_transform"):
            Y, _ = self.outcome_transform(Y, X=X)
        return self._given(X, Y, noise)

    def fantasize(self, *args: Any, **kwargs: Any) -> Adapter:
        fantasy = super().fantasize(*args, **kwargs)
        fantasy._imagined = True  # the knowledge gradient averages over draws, so its inner function must not
        return fantasy

    def get_fantasy_model(self, inputs: Tensor, targets: Tensor, noise: Tensor | None = None) -> Adapter:
        """How a `ModelListGP` conditions its members: on ``targets [..., k]`` that it has transformed."""
        if self._layout.outputs > 1:
            raise NotImplementedError("A list can only condition members with one output each.")
        return self._given(inputs, targets.unsqueeze(-1), None if noise is None else noise.unsqueeze(-1))

    def _given(self, X: Tensor, Y: Tensor, noise: Tensor | None) -> Adapter:
        require_finite({"X": X, "Y": Y}, DROP_FAILED)
        X = self.transform_inputs(X)
        x = self._layout.spread(X.unsqueeze(-3) if self._sampled and X.dim() < Y.dim() else X)
        kind = MultitaskMultivariateNormal if self._layout.multitask else MultivariateNormal
        zeros = Y.new_zeros(Y.shape[-2:] if self._layout.multitask else Y.shape[-2])
        covariance = self._noise(x, kind(zeros, Diagonal(zeros.flatten())), noise).to_dense()
        view, new = self._view(), Fantasies(x, self._layout.flat(Y).unsqueeze(-1), covariance)
        view.fantasies = new if self.fantasies is None else self.fantasies.then(new)
        return view

    def _view(self) -> Adapter:
        transforms = [self._modules.get(name) for name in ("input_transform", "outcome_transform")]
        view = Adapter(self.model, self._layout, self._likelihood, *transforms)
        view.fantasies, view._chosen, view._imagined = self.fantasies, self._chosen, self._imagined
        return view

    def _outputs_at(self, indices: list[int] | None) -> list[int] | None:
        """The model's outputs at these indices of the adapter's, or None for all in their order."""
        if indices is None or self.num_outputs == 1:  # given noise, a list passes its own indices to its members
            return self._chosen
        everything = list(range(self._layout.outputs))
        if not indices or not all(-self.num_outputs <= i < self.num_outputs for i in indices):
            raise IndexError(f"The model has {self.num_outputs} output(s), but was asked for {indices}.")
        chosen = [(self._chosen or everything)[i] for i in indices]
        return None if chosen == everything else chosen
