"""Traces of a predictor, replayed for a few points, where Python's overhead would exceed the arithmetic."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from covary import settings
from covary._runtime import sizes
from covary._runtime.capture import needs_plain_autograd
from covary._runtime.exclusion import exclusively
from covary._runtime.tensors import rounds_products
from covary.deploy.tracing import Moments, Traced, traced


class Recording:
    """Constant-folded traces of ``function``, made at some input ``rows``. Empty if it cannot be traced safely."""

    def __init__(self, function: Callable[..., Moments] | None = None, rows: Sequence[Tensor] = ()) -> None:
        self.graphs: list[Traced] = []
        """For exactly one point, and for any number."""
        self.kind = _call_signature([x.detach() for x in rows])
        if function is None or rows[0].dim() != 2 or needs_plain_autograd():
            return
        # A user's forward can fail to trace in any number of ways, and still works without.
        with suppress(Exception), exclusively(), torch.no_grad():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", torch.jit.TracerWarning)  # a branch on a value or a size
            self.graphs = [traced(function, rows, 1, checked_at=[1]), traced(function, rows, 2, checked_at=[3, 4])]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A graph cannot be pickled, and a copy must not share its constants. The predictor records again."""
        return Recording, ()

    def replay(self, inputs: Sequence[Tensor]) -> Moments | None:
        """The outputs, or None if the caller must run the function itself."""
        if (
            not self.graphs
            or needs_plain_autograd()
            or _call_signature(inputs) != self.kind
            or rounds_products(inputs[0])
        ):
            return None
        count = inputs[0].shape[0]
        if not 0 < count <= sizes.REPLAY_MAX_POINTS or any(x.shape[0] != count for x in inputs[1:]):
            return None
        try:
            moments = self.graphs[count > 1].run(inputs)
        except (RuntimeError, IndexError):
            return None
        # A graph has no checks. The function itself says what is wrong.
        return moments if math.isfinite(sum(map(_total, inputs), _total(moments[0]))) else None


def _total(tensor: Tensor) -> float:
    if not 0 < tensor.dim() <= 2 or tensor.numel() > sizes.REPLAY_MAX_POINTS:
        return tensor.sum().item()
    return sum(tensor.tolist() if tensor.dim() == 1 else map(sum, tensor.tolist()))  # quicker for a few numbers


def _call_signature(inputs: Sequence[Tensor]) -> list[object]:
    """All that a trace assumes about a call."""
    floor = partial(settings.explicit, settings.min_variance)
    return [(type(x), x.dtype, x.device, x.shape[1:], x.requires_grad, floor(x.dtype)) for x in inputs]
