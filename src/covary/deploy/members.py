"""One GP inside a predictor, with its likelihood."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary._posterior import Posterior
from covary._tensors import common_dtype
from covary.deploy.observations import observed, observed_moments
from covary.distributions import MultivariateNormal
from covary.errors import GPInputWarning
from covary.likelihoods import FixedNoiseGaussianLikelihood, Likelihood, LikelihoodList, _GaussianLikelihoodBase
from covary.models import GP, ExactGP, IndependentModelList
from covary.models.approximate_gp import HoldsStrategies
from covary.module import Module
from covary.solvers import Conditional
from covary.solvers.sketch import Sketched


class Outputs(NamedTuple):
    """What a predictor returns besides the mean."""

    variance: bool
    covariance: bool
    gradients: bool

    @property
    def names(self) -> list[str]:
        moments = ["mean", "variance"] if self.variance else ["mean"]
        gradients = [f"{name}_gradient" for name in moments] if self.gradients else []
        return [*moments, *(["covariance"] if self.covariance else []), *gradients]


class Head(torch.nn.Module):
    """The last step of a predictor, from the moments to its outputs. This one leaves them as they are."""

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.clone())

    def names(self, outputs: Outputs) -> list[str]:
        return outputs.names

    def forward(self, moments: list[Tensor], outputs: Outputs) -> list[Tensor]:
        return moments


class Packed(NamedTuple):
    """A model with what else an estimator knows: its last step, and what a file's reader must be told."""

    model: Any
    head: Head
    metadata: dict[str, Any]
    notes: list[str]


def packed(model: Any, likelihood: Any, dtype: torch.dtype | None) -> Packed:
    if not hasattr(model, "_packed"):
        return Packed(model, Head(), {}, [])
    if likelihood is not None:
        raise TypeError("An estimator predicts observations already. Leave likelihood out.")
    return model._packed(dtype)


class Member(torch.nn.Module):
    """It is settled, then cast or moved, then conditioned, and perhaps sketched. After that it gives moments."""

    def __init__(self, model: GP, likelihood: Likelihood | None) -> None:
        super().__init__()
        self.model, self.likelihood = model, likelihood

    @property
    def posterior(self) -> Posterior | None:
        return getattr(self.model, "frozen_posterior", None)

    @property
    def is_gaussian(self) -> bool:
        return isinstance(self.likelihood, _GaussianLikelihoodBase | None)

    def settle(self) -> None:
        for module in self.modules():
            if isinstance(module, GP):
                module._settle()

    def condition(self, outputs: Outputs) -> None:
        """Work out all that does not depend on the test points. The model must never change again."""
        if outputs.covariance and (self.model._is_mixture or not self.is_gaussian):
            raise ValueError("covariance=True needs a normal prediction: no mixture, and only a Gaussian likelihood.")
        for part in filter(None, (self.model, self.likelihood)):
            part._require_finite_parameters()
        for module in list(self.modules()):
            if isinstance(module, Module):
                module._fold_constraints()
        self.model._freeze()
        # Under any other likelihood, the mean of an observation depends on the latent variance.
        if self.posterior is not None and self.is_gaussian and not (outputs.variance or outputs.covariance):
            self.posterior.conditional = self.posterior.conditional.for_mean()

    def _conditionals(self) -> list[Conditional]:
        parts = () if self.posterior is None else self.posterior.modules()
        return [part for part in parts if isinstance(part, Conditional)]

    def default_rank(self) -> int | None:
        """The rank that its variance must have before a graph can hold it, if any."""
        return max((part._default_rank for part in self._conditionals() if part._default_rank), default=None)

    def sketch(self, rank: int) -> bool:
        """Keep ``rank`` directions for the variance, if it has more and they grow with the data. Tells if it did."""
        if not (isinstance(self.model, ExactGP) and self.posterior and self.posterior.conditional._needs_points):
            return False
        if not all(part._sketchable for part in self._conditionals()):
            return False
        covariance = self.model._training_covariance()
        if rank >= covariance.shape[-1] and not self.default_rank():
            return False
        self.posterior.conditional = Sketched(self.posterior.conditional, covariance, min(rank, covariance.shape[-1]))
        return True

    def moments(self, points: Sequence[Tensor], outputs: Outputs) -> tuple[list[Tensor], bool]:
        """The outputs but for the gradients, and whether the mean has a last dimension for tasks."""
        points = self.model._spread(points)
        latent = self.model._predict(points)
        moments: tuple[Tensor, ...]
        if self.likelihood is None:
            moments = (latent.mean, latent.variance) if outputs.variance else (latent.mean,)
        else:
            moments = observed_moments(self.likelihood, latent, points, outputs.variance)
        found = list(self.model._mixed(moments, latent))
        if outputs.covariance:
            found.append((observed(self.likelihood, latent, points) if self.likelihood else latent).covariance_matrix)
        return found, len(latent.event_shape) > 1


class _Network(HoldsStrategies):
    """Any module that ends in a variational GP."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> MultivariateNormal:
        return self.network(*inputs)


def is_network(model: Any) -> bool:
    parts = model.modules() if isinstance(model, torch.nn.Module) and not isinstance(model, GP) else ()
    return any(isinstance(part, HoldsStrategies) for part in parts)


def members_of(model: Any, likelihood: Any) -> list[Member]:
    model = _Network(model) if is_network(model) else model
    if not isinstance(model, GP):
        raise TypeError(
            "Expected a GP, or a module that ends in a variational one, "
            f"not {type(model).__module__}.{type(model).__name__}."
        )
    if not isinstance(likelihood, Likelihood | None):
        raise TypeError(f"likelihood must be a likelihood, such as model.likelihood, not {type(likelihood).__name__}.")
    if isinstance(model, IndependentModelList):
        each = likelihood.likelihoods if isinstance(likelihood, LikelihoodList) else [None] * len(model.models)
        if len(each) != len(model.models) or not isinstance(likelihood, LikelihoodList | None):
            raise TypeError("A list of models takes one likelihood for each: pass likelihood=model.likelihood.")
        return [member for pair in zip(model.models, each, strict=True) for member in members_of(*pair)]
    if isinstance(likelihood, FixedNoiseGaussianLikelihood) and likelihood.second_noise_covar is None:
        message = "This likelihood knows the noise at the training points only, so the variance is the function's."
        warnings.warn(message, GPInputWarning, stacklevel=4)
        likelihood = None
    return [Member(model, getattr(likelihood, "base_likelihood", likelihood))]  # a DeepLikelihood predicts as its base


def dtype_of(model: GP) -> torch.dtype:
    """The dtype that a model predicts in."""
    inputs, targets = model._known_points()
    tensors = [*model.parameters(), *(inputs or ()), targets]
    floating = [tensor for tensor in tensors if tensor is not None and tensor.is_floating_point()]
    return common_dtype(*floating) if floating else torch.get_default_dtype()
