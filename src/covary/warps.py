"""Warps: increasing maps from the target y to a scale z on which it is normal (Snelson et al. 2004).

A Gaussian likelihood takes one as ``warp=``. Each inverse has a closed form and is defined on the whole line.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import capturing
from covary._runtime.tensors import constant_like, exact_constant
from covary.constraints import Interval
from covary.module import Constrained, Module
from covary.priors import Prior

__all__ = ["Affine", "Arcsinh", "BoxCox", "Chain", "Log", "Logit", "SinhArcsinh", "Warp"]

# The trapezoid rule for a standard normal. Its nodes are closer together than Gauss-Hermite's, which matters where a
# warp's inverse bends sharply.
_NODES = [step / 4 for step in range(-40, 41)]
_ROOT_WEIGHTS = [math.sqrt(math.exp(-(node**2) / 2) / math.sqrt(2 * math.pi) / 4) for node in _NODES]
_TAIL_WEIGHT = 1e-3  # the factor on the second term of BoxCox's formula


class Warp(Module):
    """The base of warps. A subclass defines `forward`, `inverse` and `log_slope`, each entry by entry.

    Attributes:
        domain: The targets that it takes, in words for an error message.
    """

    domain = "in the warp's domain"

    def forward(self, y: Tensor) -> Tensor:
        """z, for targets ``y [..., n]`` or ``[..., n, t]``. It must increase with y, and take every real value."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(y).")

    def inverse(self, z: Tensor) -> Tensor:
        """y, for any real ``z``."""
        raise NotImplementedError(f"{type(self).__name__} must define inverse(z).")

    def log_slope(self, y: Tensor) -> Tensor:
        """``log dz/dy`` at each of the targets ``y``."""
        raise NotImplementedError(f"{type(self).__name__} must define log_slope(y).")

    def adapt(self, y: Tensor) -> None:
        """Set any ``center`` or ``scale`` that has no value yet from the targets ``y``. `covary.fit` calls this."""

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of y, for a normal z of this ``mean`` and ``variance``, by a fixed quadrature."""
        stddev, center = variance.sqrt(), self.inverse(mean)
        step = len(_NODES) if capturing() else max(sizes.ROW_BLOCK_ENTRIES // max(center.numel(), 1), 1)
        first, second = [], []
        for start in range(0, len(_NODES), step):
            nodes, roots = (
                constant_like(rule[start : start + step], center).reshape(-1, *[1] * center.dim())
                for rule in (_NODES, _ROOT_WEIGHTS)
            )
            # Moments about the median avoid cancellation. Weighting before squaring avoids overflow at far nodes.
            gaps = roots * (self.inverse(mean + stddev * nodes) - center)
            first.append((roots * gaps).sum(0))
            second.append(gaps.square().sum(0))
        shift = sum(first[1:], first[0])
        return center + shift, sum(second[1:], second[0]) - shift.square()


class Log(Warp):
    r"""$z = \log(y + \text{shift})$, for targets whose errors are relative. Its moments are exact.

    Args:
        shift: A fixed number, which lets in targets down to ``-shift``.
    """

    def __init__(self, shift: float = 0.0) -> None:
        super().__init__()
        self.shift, self.domain = float(shift), f"above {0 - shift:g}"

    def forward(self, y: Tensor) -> Tensor:
        return _plus(y, self.shift).log()

    def inverse(self, z: Tensor) -> Tensor:
        return _plus(z.exp(), -self.shift)

    def log_slope(self, y: Tensor) -> Tensor:
        return -_plus(y, self.shift).log()

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        level = (mean + variance / 2).exp()
        return _plus(level, -self.shift), level.square() * variance.expm1()


class Logit(Warp):
    r"""$z = \log \frac{y - \text{lower}}{\text{upper} - y}$, for shares and other targets with two bounds.

    Args:
        lower, upper: Fixed bounds, which no target may reach.
    """

    def __init__(self, lower: float = 0.0, upper: float = 1.0) -> None:
        if not -math.inf < lower < upper < math.inf:
            raise ValueError(f"The bounds must be finite with lower < upper, not {lower} and {upper}.")
        super().__init__()
        self.lower, self.upper, self.domain = float(lower), float(upper), f"strictly between {lower:g} and {upper:g}"

    def forward(self, y: Tensor) -> Tensor:
        return _plus(y, -self.lower).log() - _plus(-y, self.upper).log()

    def inverse(self, z: Tensor) -> Tensor:
        return _plus(z.sigmoid() * exact_constant(self.upper - self.lower, z), self.lower)

    def log_slope(self, y: Tensor) -> Tensor:
        return (_plus(y, -self.lower).reciprocal() + _plus(-y, self.upper).reciprocal()).log()


class _ScaledWarp(Warp):
    """A warp of ``y / scale``, so that its parameters have no units. Its tensors broadcast against the targets."""

    scale: Tensor

    def __init__(self, batch_shape: Sequence[int], num_tasks: int | None, **constants: Tensor | float | None) -> None:
        super().__init__()
        self.batch_shape, self.num_tasks = torch.Size(batch_shape), num_tasks
        shape = (*batch_shape, 1) if num_tasks is None else (*batch_shape, 1, num_tasks)
        self._covary_unset = {name: float(name == "scale") for name, value in constants.items() if value is None}
        for name, value in (constants | self._covary_unset).items():
            given = value.detach() if isinstance(value, Tensor) else torch.tensor(float(value or 0))
            self.register_buffer(name, (given * 1.0).expand(shape).clone())
        if not ((self.scale > 0) & self.scale.isfinite()).all():
            raise ValueError(f"A warp's scale must be positive and finite, not {constants['scale']}.")

    def _covary_adapt(self, name: str, values: Tensor, average: Callable[[Tensor], Tensor]) -> None:
        """Set an unset buffer to the average of the finite ``values``, separately for each batch member and task."""
        buffer = self.get_buffer(name)
        if name not in self._covary_unset or (buffer != self._covary_unset[name]).any():
            return
        values, _ = torch.broadcast_tensors(values.detach().cpu().double(), buffer.cpu())
        own = [axis for axis in range(-buffer.dim(), 0) if buffer.shape[axis] > 1]
        rows = values.movedim(own, list(range(len(own)))).reshape(buffer.numel(), -1)
        found = average(rows.where(rows.isfinite(), math.nan)).view_as(buffer)
        is_valid = found.isfinite() & ((found > 0) | (name != "scale"))
        buffer.copy_(found.where(is_valid, self._covary_unset[name]))


def _mean(rows: Tensor) -> Tensor:
    return rows.nanmean(-1)


def _median(rows: Tensor) -> Tensor:
    return (rows.nanmedian(-1).values - (-rows).nanmedian(-1).values) / 2


def _nonzero(values: Tensor) -> Tensor:
    return values.abs().masked_fill(values == 0, math.nan)


class Affine(_ScaledWarp):
    r"""$z = (y - \text{center}) / \text{scale}$, which standardizes the targets. Its moments are exact.

    Args:
        center, scale: Fixed. By default `adapt` takes the targets' mean and standard deviation.
        batch_shape: The shape of a batch of independent warps.
        num_tasks: t, for targets ``[..., n, t]``. Each task has a warp of its own.
    """

    center: Tensor

    def __init__(
        self,
        center: Tensor | float | None = None,
        scale: Tensor | float | None = None,
        batch_shape: Sequence[int] = (),
        num_tasks: int | None = None,
    ) -> None:
        super().__init__(batch_shape, num_tasks, center=center, scale=scale)

    def forward(self, y: Tensor) -> Tensor:
        return (y - self.center) / self.scale

    def inverse(self, z: Tensor) -> Tensor:
        return self.center + self.scale * z

    def log_slope(self, y: Tensor) -> Tensor:
        return torch.zeros_like(y) - self.scale.log()

    def adapt(self, y: Tensor) -> None:
        self._covary_adapt("center", y, _mean)
        self._covary_adapt("scale", y - self.center, lambda rows: _mean(rows.square()).sqrt())

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        return self.inverse(mean), self.scale.square() * variance


class Arcsinh(_ScaledWarp):
    r"""$z = \operatorname{arcsinh}(y / \text{scale})$: linear near zero, and logarithmic far from it on either side.

    Its moments are exact.

    Args:
        scale: Fixed. By default `adapt` takes the median size of the targets that are not zero.
        batch_shape: The shape of a batch of independent warps.
        num_tasks: t, for targets ``[..., n, t]``. Each task has a warp of its own.
    """

    def __init__(
        self, scale: Tensor | float | None = None, batch_shape: Sequence[int] = (), num_tasks: int | None = None
    ) -> None:
        super().__init__(batch_shape, num_tasks, scale=scale)

    def forward(self, y: Tensor) -> Tensor:
        return torch.asinh(y / self.scale)

    def inverse(self, z: Tensor) -> Tensor:
        return self.scale * torch.sinh(z)

    def log_slope(self, y: Tensor) -> Tensor:
        return -(y / self.scale).square().log1p() / 2 - self.scale.log()

    def adapt(self, y: Tensor) -> None:
        self._covary_adapt("scale", _nonzero(y), _median)

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        level = torch.sinh(mean) * (variance / 2).exp()
        return self.scale * level, self.scale.square() * variance.expm1() * (level.square() + (variance.exp() + 1) / 2)


class BoxCox(_ScaledWarp):
    r"""A learned power $\lambda$ of positive targets, from nearly the logarithm (0.01) through linear (1) to 2.

    $$z = \frac{u^\lambda - 1}{\lambda} + \frac{1 - u^{-\lambda}}{1000 \lambda},
    \qquad u = \frac{y + \text{shift}}{\text{scale}}$$

    The first term is Box and Cox's, which has no inverse below $-1 / \lambda$. The second matters only next to zero.
    It takes z down to minus infinity, so that every prediction is above ``-shift``.

    Args:
        power: Its first value. By default `covary.fit` starts from the one that makes the targets most nearly normal.
        shift: A fixed number, which lets in targets down to ``-shift``.
        scale: Fixed. By default `adapt` takes the geometric mean.
        power_prior: A prior on ``power``.
        batch_shape: The shape of a batch of independent warps.
        num_tasks: t, for targets ``[..., n, t]``. Each task has a warp of its own.

    Examples:
        >>> warp = BoxCox(power=0.5)
        >>> z = warp(torch.tensor([1.0, 4.0]))
        >>> [round(each, 2) for each in z.tolist()], [round(each, 2) for each in warp.inverse(z).tolist()]
        ([0.0, 2.0], [1.0, 4.0])
    """

    power = Constrained()

    def __init__(
        self,
        power: Tensor | float | None = None,
        shift: float = 0.0,
        scale: Tensor | float | None = None,
        power_prior: Prior | None = None,
        batch_shape: Sequence[int] = (),
        num_tasks: int | None = None,
    ) -> None:
        super().__init__(batch_shape, num_tasks, scale=scale)
        self.shift, self.domain = float(shift), f"above {0 - shift:g}"
        self.register_constrained_parameter("power", self.scale.shape, power_prior, Interval(0.01, 2.0))
        if power is not None:
            self.power = power

    def _covary_log_ratio(self, y: Tensor) -> Tensor:
        return (_plus(y, self.shift) / self.scale).log()

    def forward(self, y: Tensor) -> Tensor:
        exponent = (power := self.power) * self._covary_log_ratio(y)
        return (exponent.expm1() - exact_constant(_TAIL_WEIGHT, y) * (-exponent).expm1()) / power

    def inverse(self, z: Tensor) -> Tensor:
        # w = u^power solves the quadratic w - weight / w = 2 half. Each branch gives its root without cancellation.
        half, weight = _plus((power := self.power) * z, 1 - _TAIL_WEIGHT) / 2, exact_constant(_TAIL_WEIGHT, z)
        larger = torch.where(half < 0, -half, half) + (half.square() + weight).sqrt()
        root = torch.where(half < 0, weight / larger, larger)
        return _plus(self.scale * (root.log() / power).exp(), -self.shift)

    def log_slope(self, y: Tensor) -> Tensor:
        exponent = self.power * (log_ratio := self._covary_log_ratio(y))
        return torch.logaddexp(exponent, _plus(-exponent, math.log(_TAIL_WEIGHT))) - log_ratio - self.scale.log()

    def adapt(self, y: Tensor) -> None:
        self._covary_adapt("scale", _plus(y, self.shift).log(), lambda rows: _mean(rows).exp())


class SinhArcsinh(_ScaledWarp):
    r"""A learned skew $\epsilon$ and tail weight $\delta$, for any real targets (Jones and Pewsey 2009).

    $$z = \frac{\sinh(\delta \operatorname{arcsinh} u - \epsilon) + \sinh \epsilon}{\delta \cosh \epsilon},
    \qquad u = \frac{y - \text{center}}{\text{scale}}$$

    It is linear at ``skew = 0`` and ``tail = 1``. A positive ``skew``, up to 3, gives y a long right tail. A smaller
    ``tail``, from 3 down to 0.1, makes both tails heavier.

    Args:
        center, scale: Fixed. By default `adapt` takes the targets' median, and their median distance from it.
        skew_prior, tail_prior: Priors on ``skew`` and ``tail``.
        batch_shape: The shape of a batch of independent warps.
        num_tasks: t, for targets ``[..., n, t]``. Each task has a warp of its own.
    """

    center: Tensor
    skew = Constrained()
    tail = Constrained()

    def __init__(
        self,
        center: Tensor | float | None = None,
        scale: Tensor | float | None = None,
        skew_prior: Prior | None = None,
        tail_prior: Prior | None = None,
        batch_shape: Sequence[int] = (),
        num_tasks: int | None = None,
    ) -> None:
        super().__init__(batch_shape, num_tasks, center=center, scale=scale)
        self.register_constrained_parameter("skew", self.scale.shape, skew_prior, Interval(-3.0, 3.0))
        self.register_constrained_parameter("tail", self.scale.shape, tail_prior, Interval(0.1, 3.0))
        self.register_default_parameter("raw_tail", torch.full(self.scale.shape, math.log(0.9 / 2)))  # a tail of 1

    def forward(self, y: Tensor) -> Tensor:
        skew, tail = self.skew, self.tail
        return (torch.sinh(tail * torch.asinh((y - self.center) / self.scale) - skew) + torch.sinh(skew)) / (
            tail * torch.cosh(skew)
        )

    def inverse(self, z: Tensor) -> Tensor:
        skew, tail = self.skew, self.tail
        return self.center + self.scale * torch.sinh(
            (torch.asinh(z * tail * torch.cosh(skew) - torch.sinh(skew)) + skew) / tail
        )

    def log_slope(self, y: Tensor) -> Tensor:
        skew, u = self.skew, (y - self.center) / self.scale
        return (
            torch.cosh(self.tail * torch.asinh(u) - skew) / (torch.cosh(skew) * self.scale)
        ).log() - u.square().log1p() / 2

    def adapt(self, y: Tensor) -> None:
        self._covary_adapt("center", y, _median)
        self._covary_adapt("scale", _nonzero(y - self.center), _median)


class Chain(Warp):
    """Several warps, one after another.

    Args:
        *warps: The first is applied to the targets. They are kept as ``warps``.
    """

    def __init__(self, *warps: Warp) -> None:
        if not warps or not all(isinstance(warp, Warp) for warp in warps):
            raise TypeError("Chain takes one warp or more, as in Chain(Log(), SinhArcsinh()).")
        super().__init__()
        self.warps: Any = torch.nn.ModuleList(warps)
        if any(warp.domain != Warp.domain for warp in warps[1:]):
            raise ValueError("Only a chain's first warp may have bounds, or part of the line would have no inverse.")
        self.domain = warps[0].domain

    def forward(self, y: Tensor) -> Tensor:
        for warp in self.warps:
            y = warp(y)
        return y

    def inverse(self, z: Tensor) -> Tensor:
        for warp in reversed(self.warps):
            z = warp.inverse(z)
        return z

    def log_slope(self, y: Tensor) -> Tensor:
        total = torch.zeros_like(y)
        for warp in self.warps:
            total, y = total + warp.log_slope(y), warp(y)
        return total

    def adapt(self, y: Tensor) -> None:
        for warp in self.warps:
            warp.adapt(y)
            y = warp(y)

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        first, *others = self.warps
        if not all(type(warp) is Affine for warp in others):
            return super().moments(mean, variance)
        for warp in reversed(others):  # an affine map of a normal is normal
            mean, variance = warp.moments(mean, variance)
        return first.moments(mean, variance)


def _plus(values: Tensor, number: float) -> Tensor:
    return values + exact_constant(number, values) if number else values
