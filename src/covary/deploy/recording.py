"""A recording of a predictor, to replay for a few points, where Python would take longer than the arithmetic."""

import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from covary import settings
from covary._capture import plain_autograd

Moments = tuple[Tensor, ...]

_MAX_POINTS = 64
_filters = threading.RLock()


@contextmanager
def own_warning_filters() -> Iterator[None]:
    """``catch_warnings``, one thread at a time: two that overlap would leave each other's filters in place."""
    with _filters, warnings.catch_warnings():
        yield


class _Probed(torch.nn.Module):
    """Adds an output that is finite only if the inputs and the mean are."""

    def __init__(self, function: Callable[..., Moments]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Moments:
        moments = self.function(*inputs)
        return sum((x.sum() for x in inputs), moments[0].sum()), *moments


class Recording:
    """The traced operations of ``function``, with everything that does not depend on its inputs worked out already.

    It declines whatever it is not sure of, and then the caller runs the function itself.
    """

    def __init__(self, function: Callable[..., Moments] | None = None, rows: Sequence[Tensor] = ()) -> None:
        self.graph: Callable[..., Moments] | None = None
        self.kind = _kind(rows)
        if function is None or rows[0].dim() != 2 or plain_autograd():
            return
        try:
            with own_warning_filters(), torch.no_grad():
                warnings.simplefilter("ignore")
                warnings.simplefilter("error", torch.jit.TracerWarning)  # a branch on a value or a size
                traced = torch.jit.trace(_Probed(function).eval(), tuple(x[:2] for x in rows), check_trace=False)
                graph = torch.jit.freeze(traced, optimize_numerics=False).forward
                for sample in ([x[-count:] for x in rows] for count in (1, 3)):
                    with torch.jit.optimized_execution(False):
                        torch.testing.assert_close(graph(*sample)[1:], function(*sample))
        except Exception:  # a user's forward can fail to trace in any number of ways, and still works without
            return
        self.graph = graph

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Recording, ()

    def replay(self, inputs: Sequence[Tensor]) -> Moments | None:
        if self.graph is None or plain_autograd() or _kind(inputs) != self.kind:
            return None
        count = inputs[0].shape[0]
        if not 0 < count <= _MAX_POINTS or any(x.requires_grad or x.shape[0] != count for x in inputs):
            return None
        # TorchScript's optimiser would compile during the first calls, and change the rounding after them.
        with torch.jit.optimized_execution(False):
            try:
                probe, *moments = self.graph(*inputs)
            except (RuntimeError, IndexError):
                return None
        return tuple(moments) if math.isfinite(probe.item()) else None


def _kind(inputs: Sequence[Tensor]) -> list[object]:
    return [(type(x), x.dtype, x.device, x.shape[1:], settings.min_variance.value(x.dtype)) for x in inputs]
