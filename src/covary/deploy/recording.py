"""Traces of a predictor, replayed for a few points, where Python's overhead would exceed the arithmetic."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from covary import settings
from covary._runtime import sizes
from covary._runtime.capture import needs_plain_autograd
from covary._runtime.exclusion import exclusively
from covary._runtime.tensors import rounds_products
from covary.deploy.branches import depends_on_reads
from covary.deploy.tracing import Moments, Traced, traced


class Recording:
    """Constant-folded traces of ``function``, made at some input ``rows``. Empty if it cannot be traced safely."""

    def __init__(self, function: Callable[..., Moments] | None = None, rows: Sequence[Tensor] = ()) -> None:
        self.graphs: list[Traced] = []
        """For exactly one point, and for any number."""
        self.kinds = [_kind(x.detach()) for x in rows]
        if function is None or rows[0].dim() != 2 or needs_plain_autograd():
            return
        # A user's forward can fail to trace in any number of ways, and still works without.
        with suppress(Exception), exclusively(), torch.no_grad():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", torch.jit.TracerWarning)  # a branch on a value or a size
            if depends_on_reads(function, [x[:2] for x in rows]):  # the tracer says nothing of torch.equal
                return
            self.graphs = [traced(function, rows, 1, checked_at=[1]), traced(function, rows, 2, checked_at=[3, 4])]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A graph cannot be pickled, and a copy must not share its constants. The predictor records again."""
        return Recording, ()

    def replay(self, inputs: Sequence[Tensor]) -> Moments | None:
        """The outputs, or None if the caller must run the function itself."""
        if not self.graphs or len(inputs) != len(self.kinds) or needs_plain_autograd():
            return None
        # Plain loops: the graph's product flushes the CPU's caches, after which each Python call costs a microsecond.
        count = inputs[0].shape[0] if inputs[0].dim() else 0
        for x, kind in zip(inputs, self.kinds):  # noqa: B905
            if _kind(x) != kind or x.shape[0] != count:
                return None
        if not 0 < count <= sizes.REPLAY_MAX_POINTS or rounds_products(inputs[0]):
            return None
        try:
            moments = self.graphs[count > 1].run(inputs)
        except (RuntimeError, IndexError):
            return None
        total = 0.0
        for tensor in (*inputs, moments[0]):
            rank = tensor.dim()
            if not 0 < rank <= 2 or tensor.numel() > sizes.REPLAY_MAX_POINTS:
                total += tensor.sum().item()
            else:  # quicker for a few numbers
                total += sum(tensor.tolist() if rank == 1 else map(sum, tensor.tolist()))
        # A graph has no checks. The function itself says what is wrong.
        return moments if math.isfinite(total) else None


def _kind(x: Tensor) -> tuple[object, ...]:
    """All that a trace assumes about an input."""
    dtype = x.dtype
    return type(x), dtype, x.device, x.shape[1:], x.requires_grad, settings.explicit(settings.min_variance, dtype)
