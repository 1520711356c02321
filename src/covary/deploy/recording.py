"""A recording of a predictor, to replay for a few points, where Python would take longer than the arithmetic."""

import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from covary import settings
from covary._capture import for_values_only, plain_autograd

Moments = tuple[Tensor, ...]

_MAX_POINTS, _MAX_NODES = 64, 5000
_FILLS = {"aten::zeros_like": 0, "aten::ones_like": 1}
_VIEWS = {"aten::expand", "aten::expand_as", "aten::reshape"}
_ARITHMETIC = {"aten::add", "aten::sub", "aten::mul", "aten::div"}
_filters = threading.RLock()


@contextmanager
def own_warning_filters() -> Iterator[None]:
    """``catch_warnings``, one thread at a time: two that overlap would leave each other's filters in place."""
    with _filters, warnings.catch_warnings():
        yield


class _Plain(torch.nn.Module):
    def __init__(self, function: Callable[..., Moments]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Moments:
        return self.function(*inputs)


class Recording:
    """The traced operations of ``function``, with everything that does not depend on its inputs worked out already.

    It declines whatever it is not sure of, and then the caller runs the function itself.
    """

    def __init__(self, function: Callable[..., Moments] | None = None, rows: Sequence[Tensor] = ()) -> None:
        self.graphs: list[Callable[..., Moments]] = []
        """For exactly one point, and for any number."""
        self.kind = _kind([x.detach() for x in rows])
        if function is None or rows[0].dim() != 2 or plain_autograd():
            return
        # A user's forward can fail to trace in any number of ways, and still works without.
        with suppress(Exception), own_warning_filters(), torch.no_grad():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", torch.jit.TracerWarning)  # a branch on a value or a size
            self.graphs = [_traced(function, rows, 1, checked_at=[1]), _traced(function, rows, 2, checked_at=[3, 4])]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Recording, ()

    def replay(self, inputs: Sequence[Tensor]) -> Moments | None:
        if not self.graphs or plain_autograd() or _kind(inputs) != self.kind:
            return None
        count = inputs[0].shape[0]
        if not 0 < count <= _MAX_POINTS or any(x.shape[0] != count for x in inputs[1:]):
            return None
        try:
            moments = _run_as_it_is(self.graphs[count > 1], inputs)
        except (RuntimeError, IndexError):
            return None
        return moments if math.isfinite(sum(map(_total, inputs), _total(moments[0]))) else None


def _total(tensor: Tensor) -> float:
    if not 0 < tensor.dim() <= 2 or tensor.numel() > _MAX_POINTS:
        return tensor.sum().item()
    return sum(tensor.tolist() if tensor.dim() == 1 else map(sum, tensor.tolist()))  # quicker for a few numbers


def _traced(function: Callable[..., Moments], rows: Sequence[Tensor], count: int, checked_at: list[int]) -> Any:
    def sample(start: int, size: int) -> tuple[Tensor, ...]:
        return tuple(x[torch.arange(start, start + size, device=x.device) % len(x)] for x in rows)

    with for_values_only():
        traced = torch.jit.trace(_Plain(function).eval(), sample(0, count), check_trace=False)
    if sum(1 for _ in traced.graph.nodes()) > _MAX_NODES:
        raise ValueError("Differences in many features make a graph that takes longer to fold than it could save.")
    _specialise(traced.graph, fixed_sizes=count == 1)
    graph = torch.jit.freeze(traced, optimize_numerics=False).forward
    for points in (sample(-size, size) for size in checked_at):
        found, again = (_run_as_it_is(graph, points) for _ in range(2))
        torch.testing.assert_close([found, again], [function(*points)] * 2)
        if any(a.data_ptr() == b.data_ptr() for a, b in zip(found, again, strict=True)):
            raise ValueError("An output is one of the graph's constants, which a caller could overwrite.")
    return graph


def _specialise(graph: Any, fixed_sizes: bool) -> None:
    """Drop what changed nothing in a trace, and cast its numbers. With ``fixed_sizes``, fills become constants."""
    views = {*_VIEWS, "aten::slice"} if fixed_sizes else _VIEWS
    kinds, aliases = {*views, *_FILLS, *_ARITHMETIC}, graph.alias_db()
    # A constant that is changed in place would carry one call's values into the next.
    for node in [node for node in graph.nodes() if node.kind() in kinds and not aliases.has_writers(node.output())]:
        kind, before, made = node.kind(), node.inputsAt(0), node.output().type()
        if made.kind() != "TensorType" or made.sizes() is None:
            continue
        with graph.insert_point_guard(node):
            if kind in views and before.type().sizes() == made.sizes():
                node.output().replaceAllUsesWith(before)
            elif kind in _FILLS and fixed_sizes:
                filled = torch.full(made.sizes(), _FILLS[kind], dtype=made.dtype(), device=made.device())
                node.output().replaceAllUsesWith(graph.insertConstant(filled))
            elif kind in _ARITHMETIC and before.type().dtype() == made.dtype() in (torch.float32, torch.float64):
                number = node.inputsAt(1).toIValue()
                if isinstance(number, int | float):
                    node.replaceInput(1, graph.insertConstant(torch.tensor(number, dtype=made.dtype(), device="cpu")))
    torch._C._jit_pass_dce(graph)


def _run_as_it_is(graph: Any, inputs: Any) -> Any:
    """TorchScript's optimiser would compile during the first calls, and change the rounding after them."""
    before = torch._C._get_graph_executor_optimize(False)  # which sets it too, for this thread
    try:
        return graph(*inputs)
    finally:
        torch._C._set_graph_executor_optimize(before)


def _kind(inputs: Sequence[Tensor]) -> list[object]:
    floor = settings.min_variance.value
    return [(type(x), x.dtype, x.device, x.shape[1:], x.requires_grad, floor(x.dtype)) for x in inputs]
