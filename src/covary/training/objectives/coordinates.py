"""The space that a fit searches: the hyperparameters' constrained values, on comparable scales, within bounds.

Raw parameters make poor coordinates. Softplus is linear in large values and flat near a bound, so the same step is too
small for a lengthscale of 1,000, and a noise that reaches its floor never leaves it.
"""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary._runtime.tensors import widest_dtype
from covary.constraints import Interval
from covary.means import LinearMean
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


def _bounds(module: torch.nn.Module, raw: str) -> tuple[np.ndarray, np.ndarray]:
    shape = module.get_parameter(raw).shape
    bounds: list[tuple[object, object]] = []
    if isinstance(module, Module):
        constraint = constraint_of(module, raw)
        bounds += [] if constraint is None else [(constraint.lower_bound, constraint.upper_bound)]
        for _, owner, prior, read, _ in module.named_priors():
            if owner is module and is_prior_on(prior, read, raw):
                support = prior.support
                bounds.append((getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)))
    low, high = np.full(shape, -math.inf), np.full(shape, math.inf)
    for lower, upper in bounds:
        np.maximum(low, _as_array(lower), out=low)
        np.minimum(high, _as_array(upper), out=high)
    return low, high


def _allowed_range(module: torch.nn.Module, raw: str) -> tuple[np.ndarray, np.ndarray]:
    low, high = _bounds(module, raw)
    width = high - low
    for bound, inward in (low, _MARGIN), (high, -_MARGIN):
        margin = np.minimum(np.abs(bound), width)
        bound += inward * np.where(margin < math.inf, margin, 0)
    return low, high


def bounds_of(module: torch.nn.Module, raw: str) -> tuple[Tensor, Tensor]:
    """The lower and upper bounds of a parameter's value, from its constraint and its priors' support, in float64."""
    low, high = _bounds(module, raw)
    return torch.from_numpy(low), torch.from_numpy(high)


def allowed_range(module: torch.nn.Module, raw: str) -> tuple[Tensor, Tensor]:
    """`bounds_of`, narrowed slightly so that the raw parameter stays finite."""
    low, high = _allowed_range(module, raw)
    return torch.from_numpy(low), torch.from_numpy(high)


def _as_array(value: object) -> np.ndarray:
    return value.detach().cpu().double().numpy() if isinstance(value, Tensor) else np.array(value, float)


class _Axis:
    """The coordinates of one parameter: ``log(value) / scale`` if the value is positive, or else ``value / scale``."""

    def __init__(self, module: torch.nn.Module, raw: str, scales: Scales, log_scales: Scales) -> None:
        self.parameter = module.get_parameter(raw)
        self.constraint = constraint_of(module, raw) if isinstance(module, Module) else None
        self.low, self.high = _allowed_range(module, raw)
        self.is_raw = lacks_inverse(self.constraint)
        if self.is_raw:
            self.constraint = None  # without an inverse, only the raw value can be searched
            self.low, self.high = np.full_like(self.low, -math.inf), np.full_like(self.high, math.inf)
        self.logarithmic = bool((self.low >= 0).all())
        self.scale: Tensor | float = (log_scales if self.logarithmic else scales).get(id(self.parameter), 1.0)
        self.host_constraint = self.constraint
        if self.constraint is not None and self.parameter.device.type != "cpu":  # or each step would wait for it
            self.host_constraint = copy.deepcopy(self.constraint).cpu()

    def value(self) -> Tensor:
        return self.parameter if self.constraint is None else self.constraint.transform(self.parameter)

    def raw(self, value: Tensor) -> Tensor:
        return value if self.host_constraint is None else self.host_constraint.inverse_transform(value).clamp(min=-700)


class Coordinates:
    """A model's trainable parameters as one vector ``[k]``. It starts at their current values.

    Args:
        model: Any module.
        scales: The typical step in each parameter that may be negative. By default 1.
        log_scales: The typical step in the logarithm of each positive one. By default 1.
        centers: For the unbounded weights ``[..., d, 1]`` of a linear mean, a point of that shape. The coordinate of
            its bias is then the mean at that point: far from the origin, a weight could not move without the bias.

    Attributes:
        sizes: The number of coordinates of each parameter, by its name, in the order of the vector.
        is_positive: ``[k]``, whether a coordinate is a logarithm.
        scale: ``[k]``, the factor that takes it to the value or its logarithm.
        shear: Where there are ``centers``, the sparse ``[k, k]`` matrix that takes ``vector * scale`` to the values or
            their logarithms.
        start: ``[k]``.
        bounds: The lower and upper bounds ``[k]``, which may be infinite.
    """

    def __init__(
        self, model: torch.nn.Module, scales: Scales = _NONE, log_scales: Scales = _NONE, centers: Scales = _NONE
    ) -> None:
        self.axes, self.sizes = [], {}
        for path, parameter in model.named_parameters():
            if parameter.requires_grad and parameter.numel():
                parent, _, raw = path.rpartition(".")
                self.axes.append(_Axis(model.get_submodule(parent), raw, scales, log_scales))
                self.sizes[path] = parameter.numel()
        self.parameters = [axis.parameter for axis in self.axes]
        self.is_positive = self._joined(axis.logarithmic for axis in self.axes) > 0
        self.scale = self._joined(axis.scale for axis in self.axes)
        low, high = self._joined(axis.low for axis in self.axes), self._joined(axis.high for axis in self.axes)
        self.centers, self.shear = centers, self._shear(model, centers)
        value = self._joined(self.values())
        value = np.where(self.is_positive & (value <= 0), np.minimum(high, 1) * 1e-30, value)
        with np.errstate(divide="ignore", invalid="ignore"):
            box = np.stack([low, np.clip(value, low, high), high])
            lowest, start, highest = np.where(self.is_positive, np.log(box), box)
        lowest, self.start, highest = lowest / self.scale, self.vector_at(start), highest / self.scale
        reach = np.where(self.is_positive, _MAX_LOG_CHANGE / self.scale, math.inf)
        self.bounds = np.fmax(lowest, self.start - reach), np.fmin(highest, self.start + reach)

    def _joined(self, parts: Iterable[object]) -> np.ndarray:
        pairs = zip(parts, self.parameters, strict=True)
        return np.concatenate([np.zeros(0), *(np.full(p.shape, _as_array(part)).ravel() for part, p in pairs)])

    def _shear(self, model: torch.nn.Module, centers: Scales) -> Any:
        lines = [m for m in model.modules() if isinstance(m, LinearMean) and id(m.weights) in centers]
        lines = [line for line in lines if line.bias is not None and line.bias.requires_grad]  # weights may be tied
        if not lines:
            return None
        from scipy import sparse  # loading it takes a while

        parts = np.split(np.arange(len(self.scale)), np.cumsum([*self.sizes.values()])[:-1])
        index = {id(p): part.reshape(p.shape) for p, part in zip(self.parameters, parts, strict=True)}
        shear = sparse.lil_array(sparse.identity(len(self.scale)))
        for line in lines:
            rows, columns = np.broadcast_arrays(index[id(line.bias)][..., None], index[id(line.weights)])
            shear[rows.ravel(), columns.ravel()] = -np.full(rows.shape, _as_array(centers[id(line.weights)])).ravel()
        return shear.tocsr()

    def vector_at(self, plain: np.ndarray) -> np.ndarray:
        """The vector for the same point in coordinates without scales or centers."""
        return (plain if self.shear is None else 2 * plain - self.shear @ plain) / self.scale

    def values(self) -> list[Tensor]:
        """The parameters' present constrained values, with their graph."""
        return [axis.value() for axis in self.axes]

    def is_at_bound(self, vector: np.ndarray) -> np.ndarray:
        """Which coordinates are on a bound, other than by having run off towards zero or infinity."""
        gap = np.minimum(vector - self.bounds[0], self.bounds[1] - vector) * np.where(self.is_positive, self.scale, 1)
        has_run_off = self.is_positive & (np.abs(vector - self.start) * self.scale >= _MAX_LOG_CHANGE - 1e-5)
        return (gap <= 1e-6) & ~has_run_off

    def _plain(self, vector: np.ndarray) -> Tensor:
        """The inverse of `vector_at`."""
        return torch.from_numpy(vector * self.scale if self.shear is None else self.shear @ (vector * self.scale))

    def _raws(self, plain: Tensor) -> list[Tensor]:
        parts = zip(self.axes, plain.split([*self.sizes.values()]), strict=True)
        return [axis.raw((part.exp() if axis.logarithmic else part).view(axis.parameter.shape)) for axis, part in parts]

    def assign(self, vector: np.ndarray) -> None:
        """Set the model's parameters to this vector."""
        if not self.parameters:
            return
        raws, first = self._raws(self._plain(vector)), self.parameters[0]
        if first.device.type != "cpu":  # one copy, since each makes the host wait
            joined = torch.cat([raw.flatten() for raw in raws]).to(widest_dtype(*(p.dtype for p in self.parameters)))
            parts = joined.to(first.device, non_blocking=True).split([*self.sizes.values()])
            raws = [part.view(raw.shape) for part, raw in zip(parts, raws, strict=True)]
        for parameter, raw in zip(self.parameters, raws, strict=True):
            parameter.data.copy_(raw)

    @torch.enable_grad()
    def gradient(self, by_raw: Tensor, vector: np.ndarray) -> np.ndarray:
        """The gradient ``[k]`` in the coordinates at this vector, from that in the raw parameters."""
        plain = self._plain(vector).requires_grad_()
        raws = torch.cat([raw.flatten() for raw in self._raws(plain)])
        by_plain = torch.autograd.grad((raws * by_raw).sum(), plain)[0].numpy()
        return (by_plain if self.shear is None else by_plain @ self.shear) * self.scale

    def random_restart(self, center: np.ndarray, generator: torch.Generator) -> np.ndarray:
        """A random point around this one. Network weights and other unbounded parameters stay where they are."""
        bounded = np.isfinite(self.bounds).any(0)
        jump = torch.empty_like(torch.from_numpy(center)).normal_(std=1.5, generator=generator).numpy()
        # Undo a period's small scale: a restart should leave its local optimum.
        return np.clip(center + bounded * jump / np.where(self.is_positive, self.scale, 1), *self.bounds)
