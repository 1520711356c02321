"""Backward passes that see the settings of their forward pass."""

from functools import wraps
from typing import Any, TypeVar

import torch

from covary import settings
from covary._memory import explaining_full_device

F = TypeVar("F", bound=type[torch.autograd.Function])


def keeps_settings(function: F) -> F:
    """Decorate a ``Function`` whose backward pass factorizes again, or runs a kernel or a model again.

    By then the caller's ``with`` blocks may have ended, and other settings would give another function's gradient.
    """
    forward, backward = function.forward, function.backward

    @wraps(forward)
    def saving(ctx: Any, *args: Any) -> Any:
        ctx.settings = settings.snapshot()
        return forward(ctx, *args)

    @wraps(backward)
    def restoring(ctx: Any, *upstream: Any) -> Any:
        with settings.restored(ctx.settings), explaining_full_device():
            return backward(ctx, *upstream)

    function.forward = staticmethod(saving)  # type: ignore[method-assign]
    function.backward = staticmethod(restoring)  # type: ignore[method-assign]
    return function
