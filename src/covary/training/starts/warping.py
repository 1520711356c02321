"""Starting a likelihood's warp where it makes the targets most nearly normal."""

import math
from typing import Any

import torch
from torch import Tensor

from covary.likelihoods import _MultitaskGaussianLikelihoodBase
from covary.likelihoods.gaussian import in_warped_units, warp_of
from covary.module.base import Module, constraint_of
from covary.training.objectives.coordinates import allowed_range
from covary.training.starts.defaults import default_values, is_at_default
from covary.warps import Warp

_SWEEPS, _CANDIDATES, _MAX_ROWS = 2, 12, 2000


def started_targets(likelihood: Any, targets: Tensor, has_tasks_last: bool) -> Tensor:
    """Start the likelihood's warp, if it has one, and return the targets after it."""
    if (warp := warp_of(likelihood)) is None:
        return targets
    has_tasks = isinstance(likelihood, _MultitaskGaussianLikelihoodBase)
    if has_tasks and not has_tasks_last:  # a deep GP's layer has them as a batch
        return started_targets(likelihood, targets.mT, True).mT
    in_warped_units(likelihood, targets)  # one outside the domain is an error, before anything is set from it
    _start(warp, targets, -2 if has_tasks else -1)
    return in_warped_units(likelihood, targets)


@torch.no_grad()
def _start(warp: Warp, targets: Tensor, axis: int) -> None:
    """Adapt the warp, and search a grid for each bounded parameter at its default. ``axis`` is that of the points."""
    warp.adapt(targets)
    sample = targets.movedim(axis, 0)[:: math.ceil(targets.shape[axis] / _MAX_ROWS)].movedim(0, axis)

    def log_likelihood() -> Tensor:
        z = warp(sample)
        variance = (z - z.nanmean(axis, keepdim=True)).square().nanmean(axis, keepdim=True)
        return warp.log_slope(sample).nanmean(axis, keepdim=True) - variance.log() / 2

    parts = [part for part in warp.modules() if isinstance(part, Module)]
    free = [(part, raw) for part in parts for raw in default_values(part) if is_at_default(part, raw)]
    for part, raw in free * _SWEEPS:
        parameter, constraint, (low, high) = part.get_parameter(raw), constraint_of(part, raw), allowed_range(part, raw)
        if constraint is None or not (high - low).isfinite().all():
            continue
        # The ends are left out, since a raw parameter has no gradient there.
        values = [torch.lerp(low, high, (step + 0.5) / _CANDIDATES).to(parameter) for step in range(_CANDIDATES)]
        candidates, scores = torch.stack([parameter, *map(constraint.inverse_transform, values)]), []
        for candidate in candidates:
            parameter.copy_(candidate)
            scores.append(log_likelihood().sum_to_size(parameter.shape).nan_to_num(-math.inf, -math.inf, -math.inf))
        parameter.copy_(candidates.gather(0, torch.stack(scores).argmax(0, keepdim=True))[0])
