"""Step sizes for inducing points. One that moves further than a lengthscale no longer matches its part of q(u)."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from covary.distributions import MultivariateNormal
from covary.posterior.pairing import FORWARD_ERRORS

_PROBES, _HALVINGS = 16, 16


def inducing_step(prior: Callable[[Tensor], MultivariateNormal], points: Tensor) -> Tensor:
    """The step ``[..., 1, d]`` for ``points [..., m, d]``: 0.3 of their std, or less if the prior varies faster."""
    std = points.std(-2, correction=0, keepdim=True)
    step = 0.3 * std.where(std > 0, 1e-3)
    with suppress(TypeError, *FORWARD_ERRORS):  # a forward may refuse other points, or need more arguments
        return step * _lengthscale_fraction(prior, points, step)
    return step


def _lengthscale_fraction(prior: Callable[[Tensor], MultivariateNormal], points: Tensor, step: Tensor) -> Tensor:
    """``[d]``: the prior's shortest lengthscale as a fraction of ``step``, and at most one.

    Doubling a shift at least doubles ``1 - correlation``, until the shift nears a lengthscale or half a period.
    This finds a short term in a sum of kernels too, even beside a far larger long one.
    """
    count, width = points.shape[-2:]
    groups = max(min(width, _PROBES), 1)  # of axes that are shifted together
    probes = torch.arange(_PROBES // groups * groups, device=points.device)
    group = torch.arange(width, device=points.device) % groups
    shift = step * (group == probes.unsqueeze(-1) % groups)
    origins = points[..., probes * count // len(probes), :]
    shares = [0.0, *(2.0**power for power in range(-_HALVINGS, 3))]
    decorrelation = 1 - _correlations(prior, origins, [origins + share * shift for share in shares])
    decorrelation = decorrelation.reshape(-1, len(shares), len(probes) // groups, groups).mean(-2)
    # Rounding, white noise and dropout decorrelate even without a shift.
    seen = decorrelation[:, 1:-1] > (4 * decorrelation[:, :1]).clamp_min(1e-3)
    saturated = (seen & (decorrelation[:, 2:] < 1.5 * decorrelation[:, 1:-1])).any(0)
    doublings = (saturated.cumsum(0) == 0).sum(0)
    return torch.exp2((doublings - _HALVINGS - 1).clamp_max(0).to(step))[group]


def _correlations(prior: Callable[[Tensor], MultivariateNormal], origins: Tensor, moved: list[Tensor]) -> Tensor:
    """``[..., k, n]``: between each of the ``[..., n, d]`` origins and its place in each of the k moved copies."""
    count = origins.shape[-2]
    covariance = prior(torch.cat([origins, *moved], -2)).lazy_covariance
    std = covariance.diagonal().sqrt().unflatten(-1, (len(moved) + 1, count))
    cross = covariance.submatrix(slice(0, count), slice(count, None)).to_dense().unflatten(-1, (len(moved), count))
    return cross.diagonal(dim1=-3, dim2=-1) / (std[..., :1, :] * std[..., 1:, :])
