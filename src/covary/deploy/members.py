"""One model inside a pipeline, with its likelihood, and the head that follows the members."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from covary import settings
from covary._runtime.copying.origins import package_of
from covary._runtime.overrides import is_overridden
from covary._runtime.registries import own_modules
from covary._runtime.tensors import common_dtype
from covary.deploy import calling
from covary.deploy.gradients import Predict, with_input_gradients
from covary.deploy.observations import (
    WarpOnly,
    at_test_points,
    has_normal_noise,
    is_gaussian,
    observed_moments,
    with_nodes,
)
from covary.deploy.quantiles import checked_levels, quantiles_of
from covary.deploy.user_code import any_overrides_call, overrides_call
from covary.errors import GPInputWarning, ShapeError
from covary.likelihoods import (
    FixedNoiseGaussianLikelihood,
    FixedNoiseMultitaskGaussianLikelihood,
    HeteroskedasticNoise,
    Likelihood,
    LikelihoodList,
)
from covary.likelihoods.conditionals import unvalidated
from covary.likelihoods.gaussian import warp_of
from covary.models import GP, ExactGP, IndependentModelList
from covary.models.exact_conditioning import ExactServing, has_data, training_covariance
from covary.models.serving import serving
from covary.module import Module
from covary.module.base import require_finite_parameters
from covary.posterior import Posterior
from covary.solvers import Conditional
from covary.solvers.conditionals.sketch import Sketched
from covary.variational import _VariationalStrategy
from covary.variational.serving import freeze_strategy

KnownPoints = tuple[Sequence[Tensor] | None, Tensor | None]


class Outputs(NamedTuple):
    """What a predictor returns besides the mean."""

    variance: bool
    covariance: bool
    gradients: bool
    past_no_grad: bool = False
    """Whether the gradients need the model's own ``torch.no_grad`` to be ignored."""
    quantiles: tuple[float, ...] = ()
    """Their levels."""

    @classmethod
    def asked(cls, variance: bool, covariance: bool, quantiles: Any, gradients: bool) -> "Outputs":
        """From the arguments of `freeze` and `export`."""
        levels = () if quantiles is None else checked_levels(quantiles, "quantiles")
        return cls(variance, covariance, gradients, quantiles=levels)

    @property
    def names(self) -> list[str]:
        """The name of each output, in order."""
        moments = ["mean", "variance"] if self.variance else ["mean"]
        gradients = [f"{name}_gradient" for name in moments] if self.gradients else []
        return [*moments, *["covariance"] * bool(self.covariance), *["quantiles"] * bool(self.quantiles), *gradients]


class Head(torch.nn.Module):
    """The last step of a pipeline, from the moments to its outputs. This base is the identity.

    An estimator's subclass restores the target's units, or gives class probabilities. ``buffers`` are its constants.
    """

    takes_missing = False
    """Whether the inputs may hold NaN, which `around` fills in."""

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.clone())

    def outputs(self, asked: Outputs) -> Outputs:
        """What is returned, given what `freeze` or `export` was asked for."""
        return asked

    def needs(self, outputs: Outputs) -> Outputs:
        """What the members must compute for those outputs."""
        return outputs

    def around(self, moments: Predict, points: Sequence[Tensor], outputs: Outputs) -> tuple[list[Tensor], bool]:
        """Every output except the gradients, and whether they have a task dimension, given the members' ``moments``."""
        found, tasks = moments(points)
        return self(found, outputs), tasks

    def example(self, points: Sequence[Tensor]) -> Sequence[Tensor]:
        """The caller's inputs for which `around` would give the members these points."""
        return points

    def with_gradients(self, moments: Predict, points: Sequence[Tensor], count: int) -> tuple[Tensor, ...]:
        """`with_input_gradients`, for ``moments`` that end in this head."""
        return with_input_gradients(moments, points, count)

    def names(self, outputs: Outputs) -> list[str]:
        """The name of each tensor that `forward` returns, and then of any gradients."""
        return outputs.names

    def forward(self, moments: list[Tensor], outputs: Outputs) -> list[Tensor]:
        return moments


class Packed(NamedTuple):
    """What ``_covary_pack(dtype, likelihood)`` returns, by which an estimator or a BoTorch adapter is served.

    It holds the GP to freeze, the head to apply, entries for the file's metadata, and notes for the export report.
    """

    model: Any
    head: Head
    metadata: dict[str, Any]
    notes: list[str]
    likelihood: Any = None
    """One that is still to be applied to the model's output."""


def packed(model: Any, likelihood: Any, dtype: torch.dtype | None) -> Packed:
    """Any model as a `Packed`. Estimators and BoTorch adapters pack themselves, with any noise that they add."""
    if hasattr(model, "_covary_pack"):
        return model._covary_pack(dtype, likelihood)
    members = getattr(model, "models", None)
    if not (
        isinstance(members, torch.nn.ModuleList) and {hasattr(member, "_covary_pack") for member in members} == {True}
    ):
        return Packed(model, Head(), {}, [], likelihood)
    if package_of(model) != "botorch":
        raise TypeError(f"A {type(model).__name__} may change its members' posteriors. Freeze a ModelListGP of them.")
    if likelihood is not None and likelihood is not model.likelihood:
        raise TypeError("A list of models takes one likelihood for each: pass likelihood=model.likelihood.")
    adapters: list[Any] = list(members)
    each = [
        adapter._covary_pack(dtype, None if likelihood is None else adapter.likelihood).model for adapter in adapters
    ]
    return Packed(IndependentModelList(*each), Head(), {}, [])


class Member(torch.nn.Module):
    """An isolated copy of one model and its likelihood.

    Its defaults are pinned, it is cast or moved, conditioned, and perhaps given a low-rank variance, in that order.
    `moments` then calls the model and the likelihood as their user does. Only the GPs inside know that they are
    frozen, so overrides and hooks run as they always did.

    Attributes:
        is_custom: Whether code of the user's may stand between the caller and the posterior.
        asks_prior: Whether that code enters ``settings.prior_mode`` itself.
    """

    def __init__(self, model: torch.nn.Module, likelihood: Likelihood | None) -> None:
        super().__init__()
        self.is_custom = not isinstance(model, GP) or any_overrides_call(model, likelihood)
        self.has_layers, self.asks_prior = calling.has_layers(model), False
        self.model, self.likelihood = model, with_nodes(likelihood)

    @property
    def posterior(self) -> Posterior | None:
        """The model's stored posterior, if it is a frozen exact GP with data."""
        return serving(self.model).posterior

    def known_points(self, like: Tensor | None = None) -> KnownPoints:
        """Example inputs, and their targets if the predicted mean is on their scale, as a Poisson rate is not."""
        model = self.model
        while isinstance(model, IndependentModelList):
            model = model.models[0]
        if not isinstance(model, GP):
            return None, None
        inputs, targets = serving(model).example_data(like)
        if inputs is None and (posterior := serving(model).posterior) is not None:
            inputs = [x.nan_to_num(0) for x in posterior.train_inputs]  # after trimming
        return inputs, targets if is_gaussian(self.likelihood) and not self.is_custom else None

    def condition(self, outputs: Outputs, points: Sequence[Tensor] | None) -> None:
        """Precompute all that does not depend on the test points. The model must never change again."""
        if outputs.quantiles and not has_normal_noise(self.likelihood):
            raise ValueError("quantiles needs a Gaussian likelihood, with or without a warp, or no likelihood.")
        if outputs.covariance and not (is_gaussian(self.likelihood) and calling.mixture_in(self.model) is None):
            raise ValueError("covariance=True needs a normal prediction: no mixture, warp or non-Gaussian likelihood.")
        modules = list(self.modules())
        for part in (*calling.gps_in(self.model), *([] if self.likelihood is None else [self.likelihood])):
            require_finite_parameters(part)
        calls = self._exact_gp_calls(points) if self.is_custom and points else {}
        for root, (_, inside) in (*calls.items(), (self, ({}, settings.snapshot()))):
            with settings.restored(inside):
                for module in root.modules():
                    if isinstance(module, Module):
                        module._covary_freeze()
        for module in reversed(modules):  # an inner GP may be part of an outer one's prior or noise
            # A GP that has options is frozen already, as part of another predictor.
            if isinstance(module, ExactGP) and ExactServing(module).options is None:
                keywords, inside = calls.get(module, ({}, settings.snapshot()))
                with settings.restored(inside):
                    ExactServing(module).freeze(keywords)
            elif isinstance(module, _VariationalStrategy) and "_variational_distribution" in own_modules(module):
                freeze_strategy(module)
        if self.is_custom:  # its mean may be made from any variance
            return
        means_only = [module.noise_model for module in modules if isinstance(module, HeteroskedasticNoise)]
        # Under any other likelihood, the mean of an observation depends on the latent variance.
        if is_gaussian(self.likelihood) and not (outputs.variance or outputs.covariance or outputs.quantiles):
            means_only.append(self.model)
        for gp in means_only:
            if (posterior := serving(gp).posterior) is not None:
                posterior.conditional = posterior.conditional.for_mean()

    def _exact_gp_calls(
        self, points: Sequence[Tensor]
    ) -> dict[torch.nn.Module, tuple[dict[str, Any], settings.Snapshot]]:
        """Call the model once, to learn the keywords and the settings with which it calls each exact GP."""
        found: dict[torch.nn.Module, tuple[dict[str, Any], settings.Snapshot]] = {}
        outside = settings.snapshot()

        def note(gp: Any, args: Any, kwargs: dict[str, Any]) -> None:
            entered = settings.snapshot().blocks[len(outside.blocks) + 1 :]
            inside = settings.Snapshot((*outside.blocks, settings.prior_mode(False), *entered), outside.defaults)
            with settings.restored(inside):
                if settings.prior_mode.on():
                    self.asks_prior = True
                    ExactServing(gp).honor_prior_mode()
                else:
                    found.setdefault(gp, (dict(kwargs), inside))

        # Prior mode avoids conditioning. The call may fail, if it takes other inputs.
        with ExitStack() as stack, settings.prior_mode(True), suppress(Exception):
            for gp in (gp for gp in calling.gps_in(self.model) if isinstance(gp, ExactGP)):
                stack.enter_context(gp.register_forward_pre_hook(note, with_kwargs=True, prepend=True))
            self.model(*calling.arguments(self.model, points))
        return found

    def sketchable(self, rank: int | None) -> list[tuple[ExactGP, int]]:
        """Each GP whose variance grows with its data, with the rank to keep: by default, only what a graph needs."""
        noise = {gp for part in self.modules() if isinstance(part, HeteroskedasticNoise) for gp in part.modules()}
        found = []
        for gp in calling.gps_in(self.model):
            posterior = serving(gp).posterior
            if not isinstance(gp, ExactGP) or posterior is None or gp in noise or not has_data(gp):
                continue
            parts = [part for part in posterior.modules() if isinstance(part, Conditional)]
            wanted = rank or default_rank(posterior)
            if wanted and parts[0].traits.needs_points and all(part.traits.sketchable for part in parts):
                found.append((gp, wanted))
        return found

    def moments(self, points: Sequence[Tensor], outputs: Outputs) -> list[tuple[list[Tensor], bool]]:
        """For each distribution that the model returns: its moments, and whether they have a task dimension."""
        model, likelihood = self.model, self.likelihood
        arguments = calling.arguments(model, points)
        with calling.same_draws(self.has_layers), settings.prior_mode(False) if self.asks_prior else nullcontext():
            output = calling.checked(model, model(*arguments), points, likelihood)
        given = output
        if likelihood is not None:
            inputs = points if isinstance(model, IndependentModelList) else arguments
            marked = tree_map(at_test_points, output) if isinstance(output, list | tuple) else at_test_points(output)
            with unvalidated():
                given = likelihood(*calling.likelihood_arguments(likelihood, marked, inputs))
        latents, each = calling.flattened(output), []
        models, likelihoods = (calling.listed_parts(root, len(latents)) for root in (model, likelihood))
        for gp, own, latent, observed in zip(models, likelihoods, latents, calling.flattened(given), strict=True):
            with nullcontext() if own is None else unvalidated():
                found = observed_moments(own, observed, latent, outputs.variance)
            if (mixture := calling.mixed_in(gp, latent)) is not None:
                found = mixture.moments(found, latent)
            elif calling.mixture_in(gp) is not None and not self.is_custom:
                raise ShapeError(f"{type(gp).__name__}.forward must return its last layer's output, samples and all.")
            joint = [observed.as_interleaved().covariance_matrix] if outputs.covariance else []
            quantiles = [quantiles_of(observed, mixture, outputs.quantiles)] if outputs.quantiles else []
            each.append(([*found, *joint, *quantiles], len(latent.event_shape) > 1))
        if isinstance(output, list | tuple) and len(each) == 1 and not each[0][1]:  # a list of one is one task
            moments, count = each[0][0], 1 + outputs.variance
            if outputs.quantiles:
                moments[-1] = moments[-1].unsqueeze(-2)
            return [([*(moment.unsqueeze(-1) for moment in moments[:count]), *moments[count:]], True)]
        return each


def default_rank(posterior: Posterior) -> int:
    """The rank that a posterior needs for its variance to fit in a graph, or 0 if it needs no approximation."""
    return max(part.traits.default_rank or 0 for part in posterior.modules() if isinstance(part, Conditional))


def sketch(gp: ExactGP, rank: int) -> bool:
    """Replace a frozen GP's variance by an upper bound of this rank. False if the exact one is no larger."""
    posterior, covariance = serving(gp).posterior, training_covariance(gp, **ExactServing(gp).options or {})
    assert posterior is not None
    if rank >= covariance.shape[-1] and not default_rank(posterior):
        return False
    posterior.conditional = Sketched(posterior.conditional, covariance, min(rank, covariance.shape[-1]))
    return True


def parts_to_serve(model: Any, likelihood: Any) -> list[tuple[Any, Any]]:
    """Pairs of a model and its likelihood. A list is split into its members, unless it has a call of its own."""
    if not (isinstance(model, torch.nn.Module) and calling.gps_in(model)):
        raise TypeError(
            f"Expected a GP, or a module that holds one, not {type(model).__module__}.{type(model).__name__}."
        )
    if not isinstance(likelihood, Likelihood | None):
        raise TypeError(f"likelihood must be a likelihood, such as model.likelihood, not {type(likelihood).__name__}.")
    if isinstance(model, IndependentModelList):
        whole = overrides_call(model) or (likelihood is not None and overrides_call(likelihood))
        each = likelihood.likelihoods if isinstance(likelihood, LikelihoodList) else [None] * len(model.models)
        if whole:
            return [(model, likelihood)]
        if len(each) != len(model.models) or not isinstance(likelihood, LikelihoodList | None):
            raise TypeError("A list of models takes one likelihood for each: pass likelihood=model.likelihood.")
        return [part for pair in zip(model.models, each, strict=True) for part in parts_to_serve(*pair)]
    if _has_no_test_noise(likelihood):
        message = "This likelihood knows the noise at the training points only, so the variance is the function's."
        warnings.warn(message, GPInputWarning, stacklevel=4)
        likelihood = None if (warp := warp_of(likelihood)) is None else WarpOnly(warp)
    return [(model, likelihood)]


def _has_no_test_noise(likelihood: Any) -> bool:
    kinds = FixedNoiseGaussianLikelihood, FixedNoiseMultitaskGaussianLikelihood
    if not isinstance(likelihood, kinds) or likelihood.second_noise_covar is not None:
        return False
    noise = likelihood.noise_covar
    own_noise = is_overridden(likelihood, "_shaped_noise_covar") or is_overridden(noise, "forward")
    return not (own_noise or any_overrides_call(likelihood))


def dtype_of(model: torch.nn.Module) -> torch.dtype:
    """The dtype that a model predicts in."""
    exact = [gp for gp in calling.gps_in(model) if isinstance(gp, ExactGP)]
    points = [x for part in model.modules() if isinstance(x := getattr(part, "inducing_points", None), Tensor)]
    tensors = [*model.parameters(), *points, *(t for gp in exact for t in (*(gp.train_inputs or ()), gp.train_targets))]
    floating = [tensor for tensor in tensors if tensor is not None and tensor.is_floating_point()]
    return common_dtype(*floating) if floating else torch.get_default_dtype()
