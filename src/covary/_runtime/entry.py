"""The state that is set up whenever control enters the library, from a caller or from autograd."""

from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from types import TracebackType
from typing import Any, TypeVar

import torch

from covary import settings
from covary._runtime.memory import DeviceFullError, explain_device_full, is_device_full

F = TypeVar("F", bound=type[torch.autograd.Function])


def entry_point() -> AbstractContextManager[None]:
    """The block around a public call. It turns autocast off, and shortens a GPU's out-of-memory error to one line.

    Matrix products need full precision, since a posterior variance is a small difference of large numbers.
    """
    return nullcontext() if torch.compiler.is_dynamo_compiling() else _EntryPoint()


class _EntryPoint:
    def __enter__(self) -> None:
        self.autocast = torch._C._DisableAutocast()
        self.autocast.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.autocast.__exit__(kind, error, traceback)
        if error is not None and is_device_full(error) and not isinstance(error, DeviceFullError):
            raise explain_device_full(error).with_traceback(traceback) from None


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
        with settings.restored(ctx.settings), entry_point():
            return backward(ctx, *upstream)

    function.forward = staticmethod(saving)  # type: ignore[method-assign]
    function.backward = staticmethod(restoring)  # type: ignore[method-assign]
    return function
