"""Whether a variational objective needs its q(f) computed in float64."""

from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.capture import unwrapped
from covary._runtime.speculation import read_flag
from covary.covariance import Constant, Covariance, Diagonal
from covary.distributions import MultivariateNormal
from covary.distributions.recomputing import recomputed
from covary.likelihoods import BetaLikelihood, LaplaceLikelihood, StudentTLikelihood, _GaussianLikelihoodBase
from covary.variational.inducing import _InducingStrategy
from covary.variational.marginals import VarianceChange


def with_enough_precision(
    latent: MultivariateNormal, model: torch.nn.Module, likelihood: Any, params: Any, options: dict[str, Any]
) -> MultivariateNormal:
    """``latent``, computed again in float64 if its rounding would show in the data term."""
    if latent._covary_recomputation is None:
        return latent
    # Eval mode predicts from a stored float32 posterior, whose terms cannot be told apart.
    if model.training and _suffices(latent.as_interleaved(), likelihood, params, options):
        return latent
    return recomputed(latent) if any(isinstance(part, _InducingStrategy) for part in model.modules()) else latent


@torch.no_grad()
def _suffices(latent: MultivariateNormal, likelihood: Any, params: Any, options: dict[str, Any]) -> bool:
    # What cancels is the prior variance and about as much again.
    variances = latent.lazy_covariance.map_leaves(_unsigned).compute_diagonal() / 2
    return read_flag(
        unwrapped(linalg.float32_suffices(variances * _precisions(likelihood, latent, params, options))).all()
    )


def _unsigned(leaf: Covariance) -> Covariance:
    """A leaf with the absolute values of its variances, so that the sum measures what cancels."""
    if isinstance(leaf, Constant):
        return Constant(leaf.tensor.abs())
    return Diagonal(leaf.variances.abs()) if isinstance(leaf, VarianceChange) else leaf


def _precisions(likelihood: Any, latent: MultivariateNormal, params: Any, options: dict[str, Any]) -> Tensor | float:
    """A rough upper bound on the curvature in f of each row's log likelihood."""
    if isinstance(likelihood, _GaussianLikelihoodBase):
        return likelihood.noise_covariance_for(latent, *params, **options).diagonal().reciprocal()
    if isinstance(likelihood, LaplaceLikelihood | StudentTLikelihood):
        return likelihood.noise.min().reciprocal()
    return likelihood.scale.max() / 4 if isinstance(likelihood, BetaLikelihood) else 1.0
