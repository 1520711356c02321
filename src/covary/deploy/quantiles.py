"""Quantiles of predictions, in operations that every exported format has."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary._runtime.capture import capturing
from covary._runtime.tensors import constant_like, exact_constant
from covary.distributions.warped import Warped, unwarped
from covary.models.serving import Mixture

_STEPS, _ROUNDS, _SECTIONS = 60, 3, 32
_TOLERANCE = 1e-8  # in the log odds of a quantile's level


def checked_levels(levels: Any, name: str) -> tuple[float, ...]:
    """The levels as plain numbers. An error calls them ``name``."""
    try:
        values = np.array(levels.tolist() if isinstance(levels, Tensor) else levels, dtype=np.float64)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not values.size or not ((values > 0) & (values < 1)).all():
        raise ValueError(f"{name} must be a list of numbers between 0 and 1, such as [0.025, 0.5, 0.975].")
    return tuple(values.tolist())


def normal_scores(levels: Sequence[float], like: Tensor) -> Tensor:
    """The standard normal's quantiles ``[q]``, with the dtype and device of ``like``."""
    return constant_like([NormalDist().inv_cdf(level) for level in levels], like)


def normal_cdf(scores: Tensor) -> Tensor:
    """The standard normal's distribution function."""
    return torch.erfc(scores * exact_constant(-math.sqrt(0.5), scores)) / 2


def quantiles_of(given: Any, mixture: Mixture | None, levels: Sequence[float]) -> Tensor:
    """The quantiles ``[..., q]`` of each point of a normal or a `Warped`, or of the ``mixture`` of a batch of them."""
    normal, warp = unwarped(given), given.warp if isinstance(given, Warped) else None
    mean, stddev = normal.mean, normal.variance.clamp_min(1e-30).sqrt()
    first = (-1, *[1] * mean.dim())  # the levels come first, since a warp's tensors broadcast against the points
    each = mean + stddev * normal_scores(levels, mean).reshape(first)
    each = each if warp is None else warp.inverse(each)
    if mixture is None:
        return each.movedim(0, -1)
    axis = mixture.axis(normal) % mean.dim() - mean.dim()

    def cdf(y: Tensor) -> Tensor:
        scores = ((y if warp is None else warp(y)) - mean) / stddev
        return mixture.average(normal_cdf(scores).movedim(axis, 0)).unsqueeze(axis)

    low, high = each.amin(axis, keepdim=True), each.amax(axis, keepdim=True)
    found = inverted(cdf, constant_like(levels, mean).reshape(first), low, high, low, high - low)
    return found.squeeze(axis).movedim(0, -1)


def inverted(
    cdf: Callable[[Tensor], Tensor], levels: Tensor, low: Tensor, high: Tensor, center: Tensor, unit: Tensor
) -> Tensor:
    """The values from ``low`` to ``high`` at which ``cdf`` reaches the ``levels``. All the tensors broadcast.

    An end may be many orders of magnitude away, so the search is on the scale ``asinh((y - center) / unit)``.
    """
    unit = unit.maximum(1e-9 * center.abs()).clamp_min(torch.finfo(unit.dtype).tiny ** 0.25)

    def value(u: Tensor) -> Tensor:
        growth = u.exp()
        return center + unit * (growth - 1 / growth) / 2

    def log_odds(share: Tensor) -> Tensor:
        return (share.clamp_min(1e-30) / (1 - share).clamp_min(1e-16)).log()

    wanted, ends = log_odds(levels), [torch.asinh((end - center) / unit) for end in (low, high)]
    root = (_root_by_sections if capturing() else _root)(lambda u: log_odds(cdf(value(u))) - wanted, *ends)
    # An end may be a bound on which targets lie, and an interval that misses it by a rounding error misses them all.
    margin = 8 * torch.finfo(root.dtype).eps * (ends[0].abs() + ends[1].abs())
    return torch.where(root <= ends[0] + margin, low, torch.where(root >= ends[1] - margin, high, value(root)))


def _root(function: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Tensor:
    """Where an increasing function is zero, or else the nearer end. The method is Anderson and Björck's (1973)."""
    at_low, at_high = function(low), function(high)
    old, new = torch.where(at_high <= 0, high, low), torch.where(at_low >= 0, low, high)
    at_old, at_new = at_low.clamp_max(-1e-30), at_high.clamp_min(1e-30)
    for _ in range(_STEPS):
        point = new + (old - new) * at_new.abs() / (at_new.abs() + at_old.abs()).clamp_min(1e-30)
        found = function(point)
        if not ((found.abs() > _TOLERANCE) & ((point - new).abs() > 1e-14)).any():
            return point
        crossed = (found > 0) != (at_new > 0)
        shrinkage = 1 - found.abs() / at_new.abs().clamp_min(1e-30)
        at_old = torch.where(crossed, at_new, at_old * torch.where(shrinkage > 0.1, shrinkage, 0.1))
        old, new, at_new = torch.where(crossed, new, old), point, found
    return new


def _root_by_sections(function: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Tensor:
    """`_root` for a graph, which cannot stop early and grows with each call. So a call tries many points at once."""
    places, width = constant_like(range(_SECTIONS + 1), low).reshape(-1, *[1] * low.dim()), high - low
    for _ in range(_ROUNDS):
        width = width / _SECTIONS
        found = function(low + width * places)
        section = (found[1:-1] < 0).to(low.dtype).sum(0)
        low = low + width * section
    at_low, at_high = ((found * (places == section + end).to(low.dtype)).sum(0) for end in (0, 1))
    return low + width * (at_low / (at_low - at_high).clamp_max(-1e-30)).clamp(0, 1)
