"""The exponential and the square root as kernels need them: without underflow, and differentiable at zero."""

from collections.abc import Callable

import torch
from torch import Tensor

from covary._runtime.capture import may_be_differentiated


def decay_limit(like: Tensor) -> float:
    """The x beyond which ``exp(-x)`` is held constant, far below the dtype's precision.

    An exponential that underflows takes forty times as long, and its results slow every matrix product after it.
    """
    return 150.0 if like.dtype == torch.float64 else 40.0


def decay(exponent: Tensor) -> Tensor:
    """``exp(exponent)``, with the exponent clamped at ``-decay_limit``."""
    return torch.exp(exponent.clamp_min(-decay_limit(exponent)))


def of_distance(
    function: Callable[[Tensor], Tensor], r2: Tensor, curvature: tuple[int, int] | None, limit: float | None = None
) -> Tensor:
    """``function(min(sqrt(r2), limit))``, with derivatives that are right at zero, where the root's are not.

    ``curvature`` is the derivative with respect to ``r2`` there, as a fraction, or None if there is a kink.
    """
    floor = 1e-36 if curvature is None else torch.finfo(r2.dtype).eps
    value = function(r2.clamp(floor, None if limit is None else limit**2).sqrt())
    if curvature is None:
        return value
    # Below the floor, extrapolate linearly. That changes a value by no more than rounding does.
    if r2.requires_grad or may_be_differentiated():
        return value + (r2.clamp_max(floor) - floor) * curvature[0] / curvature[1]
    return value
