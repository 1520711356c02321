"""Moving the default lower bound of the noise to the units of the targets."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary._runtime.registries import own_modules
from covary.constraints import Interval, is_default_floor, move_default_floor
from covary.kernels import ScaleKernel
from covary.module.base import constraint_of
from covary.training.objectives.coordinates import Coordinates, bounds_of
from covary.training.starts.defaults import is_at_default

# Shares of the variance that the mean leaves: low enough for any measurement, and far above the rounding of that dtype.
_SHARE, _SHARE_IN_FLOAT64 = 1e-6, 1e-7
# With the floor, this keeps signal over noise within what float64 can factorize.
_MAX_PRIOR_VARIANCE = 2e5


def scale_noise_floors(modules: list[torch.nn.Module], variance: Tensor) -> None:
    """Set each default floor to a share of this ``variance [...]``. A batch has one floor, so its least."""
    varying = variance[(variance > 0) & variance.isfinite()]
    if not varying.numel():
        return
    least = varying.min().item()
    for module in modules:
        for name, constraint in own_modules(module).items():
            if isinstance(constraint, Interval) and is_default_floor(constraint):
                wide = constraint.lower_bound.dtype == torch.float64
                _move(
                    module,
                    name.removesuffix("_constraint"),
                    constraint,
                    least * (_SHARE_IN_FLOAT64 if wide else _SHARE),
                )


def _move(module: Any, raw: str, constraint: Interval, floor: float) -> None:
    """Move the floor under the parameter ``raw``, if there is one, and keep its value wherever the floor allows."""
    parameter = getattr(module, raw, None)
    if parameter is None or constraint_of(module, raw) is not constraint:  # a heteroskedastic noise
        move_default_floor(constraint, floor)
    elif parameter.requires_grad:
        value = constraint.transform(parameter.detach())
        floor = min(floor, bounds_of(module, raw)[1].min().item() / 100)  # a prior's support must stay in reach
        move_default_floor(constraint, floor)
        if not is_at_default(module, raw):
            parameter.data.copy_(constraint.inverse_transform(value.clamp_min(1.001 * floor)))


def limit_outputscales(modules: list[torch.nn.Module], space: Coordinates, variance: Tensor, prior: Tensor) -> None:
    """Bound the search for outputscales, if the noise has a default floor.

    For a polynomial without noise, the evidence grows with the outputscale until rounding swamps the predictions.

    Args:
        modules: The model's.
        space: Its upper bounds are lowered in place.
        variance: ``[...]``, what the means leave of the targets' variance.
        prior: The prior variances at the space's start, which show any factor that ``forward`` applies.
    """
    if not any(isinstance(module, Interval) and is_default_floor(module) for module in modules):
        return
    most = _MAX_PRIOR_VARIANCE * variance.max().item()
    room = max(math.log(most / max(prior.mean().item(), 1e-300)), 0)
    scales = {id(module.raw_outputscale) for module in modules if isinstance(module, ScaleKernel)}
    sizes = [parameter.numel() for parameter in space.parameters]
    own = np.repeat([id(parameter) in scales for parameter in space.parameters], sizes) & space.is_positive
    upper = space.bounds[1]
    upper[own] = np.minimum(upper[own], np.maximum(space.start[own] + room, math.log(most)))
