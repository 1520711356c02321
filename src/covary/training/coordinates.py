"""The space that L-BFGS searches: the hyperparameters' constrained values, on comparable scales, within bounds.

Raw parameters make poor coordinates. Softplus is linear in large values and flat near a bound, so the same step is too
small for a lengthscale of 1,000, and a noise that reaches its floor never leaves it.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from covary.constraints import Interval
from covary.module import Attribute, Module
from covary.module.base import constraint_of

Scales = Mapping[int, Tensor]
"""By the ``id`` of a parameter."""

_NONE: Scales = {}
_MARGIN = 1e-4  # how far inside a bound to stay, relative to it: on it, the raw value is infinite
_MAX_LOG_CHANGE = 25.0  # how far a logarithm may move from its start, so that nothing overflows


def lacks_inverse(constraint: Interval | None) -> bool:
    """Whether a constraint transforms the raw parameter, but cannot map a value back to it."""
    return constraint is not None and constraint.enforced and constraint._inv_transform is None


def is_prior_on(prior: object, read: object, raw: str) -> bool:
    """Whether a prior, whose argument comes from ``read``, is on the untransformed value of the parameter ``raw``."""
    return read == Attribute(raw.removeprefix("raw_")) and getattr(prior, "_transform", None) is None


def bounds_of(module: torch.nn.Module, raw: str) -> tuple[Tensor, Tensor]:
    """The lower and upper bounds of a parameter's value, from its constraint and its priors' support, in float64."""
    shape = module.get_parameter(raw).shape
    bounds: list[tuple[object, object]] = [(-math.inf, math.inf)]
    if isinstance(module, Module):
        constraint = constraint_of(module, raw)
        bounds += [] if constraint is None else [(constraint.lower_bound, constraint.upper_bound)]
        for _, owner, prior, read, _ in module.named_priors():
            if owner is module and is_prior_on(prior, read, raw):
                support = prior.support
                bounds.append((getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)))
    lows, highs = (
        torch.stack([_cpu_float64(bound).expand(shape) for bound in side]) for side in zip(*bounds, strict=True)
    )
    return lows.amax(0), highs.amin(0)


def allowed_range(module: torch.nn.Module, raw: str) -> tuple[Tensor, Tensor]:
    """`bounds_of`, narrowed slightly so that the raw parameter stays finite."""
    low, high = bounds_of(module, raw)

    def margin(bound: Tensor) -> Tensor:
        return _MARGIN * bound.abs().minimum(high - low).nan_to_num(posinf=0)

    return low + margin(low), high - margin(high)


def _cpu_float64(value: object) -> Tensor:
    return (
        value.detach().cpu().double()
        if isinstance(value, Tensor)
        else torch.tensor(value, dtype=torch.float64, device="cpu")
    )


class _Axis:
    """The coordinates of one parameter: ``log(value) / scale`` if the value is positive, or else ``value / scale``."""

    def __init__(self, module: torch.nn.Module, raw: str, scales: Scales, log_scales: Scales) -> None:
        self.parameter = module.get_parameter(raw)
        self.constraint = constraint_of(module, raw) if isinstance(module, Module) else None
        self.low, self.high = allowed_range(module, raw)
        if lacks_inverse(self.constraint):
            self.constraint = None  # without an inverse, only the raw value can be searched
            self.low, self.high = torch.full_like(self.low, -math.inf), torch.full_like(self.high, math.inf)
        self.logarithmic = bool((self.low >= 0).all())
        self.scale: Tensor | float = (log_scales if self.logarithmic else scales).get(id(self.parameter), 1.0)

    def coordinate(self, value: Tensor) -> Tensor:
        return (value.log() if self.logarithmic else value) / self.scale

    def raw(self, coordinate: Tensor) -> Tensor:
        value = (coordinate * self.scale).exp() if self.logarithmic else coordinate * self.scale
        return value if self.constraint is None else self.constraint.inverse_transform(value).clamp(min=-700)

    def box(self) -> Tensor:
        """``[3, k]``: the lower bounds, the present position and the upper bounds."""
        value = _cpu_float64(self.parameter if self.constraint is None else self.constraint.transform(self.parameter))
        if self.logarithmic:
            value = value.maximum(self.high.clamp(max=1) * 1e-30)
        low, here, high = map(self.coordinate, (self.low, value.clamp(self.low, self.high), self.high))
        if self.logarithmic:
            low, high = (
                low.maximum(here - _MAX_LOG_CHANGE / self.scale),
                high.minimum(here + _MAX_LOG_CHANGE / self.scale),
            )
        return torch.stack([low, here, high]).reshape(3, -1)


class Coordinates:
    """A model's trainable parameters as a `FlatSpace`. It starts at their current values.

    Args:
        model: Any module.
        scales: The typical step in each parameter that may be negative. By default 1.
        log_scales: The typical step in the logarithm of each positive one. By default 1.

    Attributes:
        sizes: The number of coordinates of each parameter, by its name, in the order of the vector.
        box: The lower bounds, the start and the upper bounds, as the tensors that a checkpoint stores.
    """

    def __init__(self, model: torch.nn.Module, scales: Scales = _NONE, log_scales: Scales = _NONE) -> None:
        self.axes, self.sizes = [], {}
        for path, parameter in model.named_parameters():
            if parameter.requires_grad and parameter.numel():
                parent, _, raw = path.rpartition(".")
                self.axes.append(_Axis(model.get_submodule(parent), raw, scales, log_scales))
                self.sizes[path] = parameter.numel()
        self.parameters = [axis.parameter for axis in self.axes]
        boxes = [axis.box() for axis in self.axes] or [torch.empty(3, 0, device="cpu")]
        self.box = [*torch.cat(boxes, -1)]

    @property
    def start(self) -> np.ndarray:
        return self.box[1].numpy()

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.box[0].numpy(), self.box[2].numpy()

    def _raws(self, point: Tensor) -> list[Tensor]:
        parts = point.split([*self.sizes.values()])
        return [axis.raw(part.view(axis.parameter.shape)) for axis, part in zip(self.axes, parts, strict=True)]

    def assign(self, vector: np.ndarray) -> None:
        for parameter, raw in zip(self.parameters, self._raws(torch.from_numpy(vector)), strict=True):
            parameter.data.copy_(raw)

    def gradient(self, objective: Tensor, point: Tensor) -> Tensor:
        """The gradient ``[k]`` in the coordinates, of an objective that was computed after ``assign(point)``."""
        if not objective.requires_grad:
            return torch.zeros_like(point)
        by_raw = torch.autograd.grad(objective, self.parameters, allow_unused=True, materialize_grads=True)
        position = point.clone().requires_grad_()
        return torch.autograd.grad(self._raws(position), position, [_cpu_float64(g) for g in by_raw])[0]

    def random_restart(self, generator: torch.Generator) -> Tensor:
        """A random point around the start. Network weights and other unbounded parameters stay where they are."""
        lower, start, upper = self.box
        bounded = lower.isfinite() | upper.isfinite()
        jump = torch.empty_like(start).normal_(std=1.5, generator=generator)
        for axis, part in zip(self.axes, jump.split([*self.sizes.values()]), strict=True):
            if axis.logarithmic:  # undo a period's small scale: a restart should leave its local optimum
                part.view(axis.low.shape).div_(axis.scale)
        return (start + bounded * jump).clamp(lower, upper)
