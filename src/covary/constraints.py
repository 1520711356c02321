"""Constraints map an unconstrained raw parameter into the range that its hyperparameter may take."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from covary._runtime.capture import capturing, in_fake_mode
from covary._runtime.tensors import as_tensor, log1p

__all__ = ["GreaterThan", "Interval", "LessThan", "Positive"]

Transform = Callable[[Tensor], Tensor]
Bound = float | Tensor


def softplus(raw: Tensor) -> Tensor:
    """``log(1 + exp(raw))``, in a form that every exporter translates."""
    if not capturing():
        return torch.nn.functional.softplus(raw)
    # ONNX Runtime has no float64 Softplus, and torch 2.11's ONNX exporter fails on a clamped parameter.
    large = raw > 20
    return torch.where(large, raw, log1p(torch.exp(raw.masked_fill(large, 0))))


def inv_softplus(x: Tensor) -> Tensor:
    """``log(exp(x) - 1)``."""
    # Past 20, torch's softplus is the identity.
    return torch.where(x > 20, x, x + torch.log(-torch.expm1(-x)))


def inv_sigmoid(x: Tensor) -> Tensor:
    """``log(x / (1 - x))``."""
    return torch.log(x) - torch.log1p(-x)


_INVERSES: dict[Any, Transform] = {
    softplus: inv_softplus,
    torch.nn.functional.softplus: inv_softplus,
    torch.sigmoid: inv_sigmoid,
    torch.exp: torch.log,
}


class Interval(torch.nn.Module):
    """A value between two finite bounds: ``lower_bound + (upper_bound - lower_bound) * transform(raw)``.

    It is also the base of the other constraints.

    Args:
        lower_bound: A number, or a tensor that broadcasts against the parameter.
        upper_bound: Likewise.
        transform: From the real line to (0, 1). None stores the value itself and leaves the bounds to the optimizer.
        inv_transform: Its inverse. It need not be given for a sigmoid, a softplus or ``torch.exp``.
        initial_value: What a parameter is set to when it receives this constraint.

    Examples:
        >>> import torch
        >>> from covary.constraints import Interval
        >>> Interval(1.0, 3.0).transform(torch.zeros(())).item()
        2.0
    """

    lower_bound: Tensor
    upper_bound: Tensor
    _covary_default_floors: tuple[float, ...] = ()  # the lower bounds that covary chose, as opposed to the user

    def __init__(
        self,
        lower_bound: Bound,
        upper_bound: Bound,
        transform: Transform | None = torch.sigmoid,
        inv_transform: Transform | None = inv_sigmoid,
        initial_value: Bound | None = None,
    ) -> None:
        super().__init__()
        lower, upper = (torch.as_tensor(b, dtype=torch.get_default_dtype()).clone() for b in (lower_bound, upper_bound))
        if not (lower < upper).all():
            raise ValueError(f"The interval from {lower_bound} to {upper_bound} is empty.")
        if type(self) is Interval and not (upper - lower).isfinite().all():
            raise ValueError("An Interval needs finite bounds. Use GreaterThan or LessThan for an open end.")
        self.register_buffer("lower_bound", lower)
        self.register_buffer("upper_bound", upper)
        self._transform = transform
        left_at_default = inv_transform in (None, inv_sigmoid, inv_softplus)
        self._inv_transform = _INVERSES.get(transform, inv_transform) if left_at_default else inv_transform
        self._initial_value = initial_value

    @property
    def enforced(self) -> bool:
        """Whether a transform keeps the value within the bounds."""
        return self._transform is not None

    @property
    def initial_value(self) -> Tensor | None:
        """The constrained value that a parameter starts at, or None to leave it as it is."""
        value = self._initial_value
        return None if value is None else as_tensor(value).to(self.lower_bound)

    def transform(self, tensor: Tensor) -> Tensor:
        """The constrained value of the raw ``tensor``, entry by entry."""
        return tensor if self._transform is None else self._covary_forward(self._transform, tensor)

    def inverse_transform(self, transformed_tensor: Tensor) -> Tensor:
        """The raw value of the constrained ``transformed_tensor``, entry by entry."""
        if self._transform is None:
            return transformed_tensor
        if self._inv_transform is None:
            raise ValueError(f"{self!r} has a transform of its own, so it needs an inv_transform too.")
        return self._covary_inverse(self._inv_transform, as_tensor(transformed_tensor))

    def _covary_forward(self, transform: Transform, raw: Tensor) -> Tensor:
        return transform(raw) * (self.upper_bound - self.lower_bound) + self.lower_bound

    def _covary_inverse(self, inverse: Transform, value: Tensor) -> Tensor:
        lower, upper = self.lower_bound.to(value.device), self.upper_bound.to(value.device)
        return inverse((value - lower) / (upper - lower))

    def check(self, tensor: Tensor) -> bool:
        """Whether every entry of the constrained ``tensor`` is within the bounds."""
        return bool(((tensor >= self.lower_bound) & (tensor <= self.upper_bound)).all())

    def check_raw(self, tensor: Tensor) -> bool:
        """Whether every entry of the raw ``tensor`` is within the bounds once transformed."""
        return self.check(self.transform(tensor))

    def intersect(self, other: Interval) -> Interval:
        """The constraint that allows what both this one and ``other`` do, with the default transform."""
        lower, upper = self.lower_bound.maximum(other.lower_bound), self.upper_bound.minimum(other.upper_bound)
        options: dict[str, Any] = {} if self.enforced or other.enforced else {"transform": None}
        if upper.isinf().all():
            return GreaterThan(lower, **options)
        return LessThan(upper, **options) if lower.isinf().all() else Interval(lower, upper, **options)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.lower_bound, self.upper_bound))

    def __repr__(self) -> str:
        if in_fake_mode():  # torch 2.11 prints modules while it exports them, when the bounds have no values
            return f"{type(self).__name__}(...)"
        bounds = [f"{b.item():.3E}" if b.numel() == 1 else str(b.tolist()) for b in self._covary_shown_bounds()]
        return f"{type(self).__name__}({', '.join(bounds)})"

    def _covary_shown_bounds(self) -> list[Tensor]:
        return [bound.cpu() for bound in self if bound.isfinite().any()]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}lower_bound" in state_dict:
            self._covary_default_floors = ()
        # Files from before bounds were saved keep the bounds that the model was built with.
        for name, bound in self._buffers.items():
            state_dict.setdefault(prefix + name, bound)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class GreaterThan(Interval):
    """A value above a bound: ``lower_bound + transform(raw)``.

    Args:
        lower_bound: A number, or a tensor that broadcasts against the parameter.
        transform: From the real line to the positive numbers. None leaves the bound to the optimizer.
        inv_transform: Its inverse. It need not be given for a softplus or ``torch.exp``.
        initial_value: What a parameter is set to when it receives this constraint.
    """

    def __init__(
        self,
        lower_bound: Bound,
        transform: Transform | None = softplus,
        inv_transform: Transform | None = inv_softplus,
        initial_value: Bound | None = None,
    ) -> None:
        super().__init__(lower_bound, math.inf, transform, inv_transform, initial_value)

    def _covary_forward(self, transform: Transform, raw: Tensor) -> Tensor:
        return transform(raw) + self.lower_bound

    def _covary_inverse(self, inverse: Transform, value: Tensor) -> Tensor:
        return inverse(value - self.lower_bound.to(value.device))


class Positive(GreaterThan):
    """A value above zero: ``transform(raw)``. Most hyperparameters have this constraint by default.

    Args:
        transform: From the real line to the positive numbers. None leaves the bound to the optimizer.
        inv_transform: Its inverse. It need not be given for a softplus or ``torch.exp``.
        initial_value: What a parameter is set to when it receives this constraint.
    """

    def __init__(
        self,
        transform: Transform | None = softplus,
        inv_transform: Transform | None = inv_softplus,
        initial_value: Bound | None = None,
    ) -> None:
        super().__init__(0.0, transform, inv_transform, initial_value)

    def _covary_forward(self, transform: Transform, raw: Tensor) -> Tensor:
        return transform(raw)

    def _covary_inverse(self, inverse: Transform, value: Tensor) -> Tensor:
        return inverse(value)

    def _covary_shown_bounds(self) -> list[Tensor]:
        return [bound for bound in super()._covary_shown_bounds() if bound.any()]


class LessThan(Interval):
    """A value below a bound: ``upper_bound - transform(-raw)``.

    Args:
        upper_bound: A number, or a tensor that broadcasts against the parameter.
        transform: From the real line to the positive numbers. None leaves the bound to the optimizer.
        inv_transform: Its inverse. It need not be given for a softplus or ``torch.exp``.
        initial_value: What a parameter is set to when it receives this constraint.
    """

    def __init__(
        self,
        upper_bound: Bound,
        transform: Transform | None = softplus,
        inv_transform: Transform | None = inv_softplus,
        initial_value: Bound | None = None,
    ) -> None:
        super().__init__(-math.inf, upper_bound, transform, inv_transform, initial_value)

    def _covary_forward(self, transform: Transform, raw: Tensor) -> Tensor:
        return self.upper_bound - transform(-raw)

    def _covary_inverse(self, inverse: Transform, value: Tensor) -> Tensor:
        return -inverse(self.upper_bound.to(value.device) - value)


def default_noise_floor() -> GreaterThan:
    """``GreaterThan(1e-4)``, marked as a bound that `covary.fit` may move to the units of the targets."""
    constraint = GreaterThan(1e-4)
    constraint._covary_default_floors = (torch.tensor(1e-4, device="cpu").item(),)  # rounded as the bound is
    return constraint


def is_default_floor(constraint: Interval) -> bool:
    """Whether this is a `default_noise_floor` whose bound the user has neither assigned nor loaded."""
    chosen, bound = constraint._covary_default_floors, constraint.lower_bound
    return bound.numel() == 1 and any(math.isclose(bound.item(), floor, rel_tol=1e-6) for floor in chosen)


def move_default_floor(constraint: Interval, floor: float) -> None:
    """Change the bound of a `default_noise_floor`, which stays one. So it does if an abandoned fit undoes this."""
    constraint._covary_default_floors = constraint._covary_default_floors[0], constraint.lower_bound.item(), floor
    constraint.lower_bound.data.fill_(floor)


def buffers_as_built(constraint: Interval) -> list[Tensor]:
    """The constraint's buffers, with a default floor as it was before any fit moved it."""
    if not is_default_floor(constraint):
        return [*constraint.buffers()]
    return [torch.full_like(constraint.lower_bound, constraint._covary_default_floors[0]), constraint.upper_bound]
