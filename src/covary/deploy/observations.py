"""The moments of observations under any likelihood, without drawing a sample."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from covary._capture import capturing
from covary.distributions.multivariate_normal import MultivariateNormal, Origin
from covary.errors import ExportError
from covary.likelihoods import Likelihood

_NODES = 32


def quadrature_for(likelihood: Likelihood | None, like: Tensor) -> Tensor | None:
    """``[2, Q]`` Gauss-Hermite nodes and weights, if the likelihood's own marginal would sample."""
    if likelihood is None or type(likelihood).marginal is not Likelihood.marginal:
        return None
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
    return torch.from_numpy(np.stack([nodes, weights / weights.sum()])).to(like)


def observed(likelihood: Likelihood, latent: MultivariateNormal, inputs: Sequence[Tensor]) -> Any:
    """The likelihood's own marginal at test points."""
    params = [inputs] if getattr(likelihood, "_needs_inputs", False) else []
    return likelihood(latent._with(latent.loc, latent._covariance, Origin(at_training_inputs=False)), *params)


def observed_moments(
    likelihood: Likelihood,
    latent: MultivariateNormal,
    inputs: Sequence[Tensor],
    quadrature: Tensor | None,
    variance: bool,
) -> tuple[Tensor, ...]:
    """The mean of the observations at test points, and their variance if asked for."""
    with _unvalidated():
        if quadrature is None:
            result = observed(likelihood, latent, inputs)
            return (result.mean, result.variance) if variance else (result.mean,)
        if len(latent.event_shape) > 1:
            raise ExportError(
                f"{type(likelihood).__name__} has no closed-form marginal for several outputs.\n"
                "Leave likelihood= out, and apply it to the latent mean and variance."
            )
        nodes, weights = quadrature.unbind()
        given = likelihood(latent.mean + latent.stddev * _leading(nodes, latent.mean.dim()))
        weights = _leading(weights, given.mean.dim() - 1)
        mean = (weights * given.mean).sum(0)
        return (mean, (weights * (given.variance + (given.mean - mean).square())).sum(0)) if variance else (mean,)


def _leading(vector: Tensor, others: int) -> Tensor:
    return vector.reshape(-1, *[1] * others)


@contextmanager
def _unvalidated() -> Iterator[None]:
    """Torch's distributions branch on their arguments' values unless told not to, and no graph can."""
    if not (capturing() and Distribution._validate_args):
        yield
        return
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(True)
