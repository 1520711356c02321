"""Tracing a function into a TorchScript graph that does as little as it can at each call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import for_values_only

Moments = tuple[Tensor, ...]

_FILLS = {"aten::zeros_like": 0, "aten::ones_like": 1}
_VIEWS = {"aten::detach", "aten::expand", "aten::expand_as", "aten::reshape"}
_ARITHMETIC = {"aten::add", "aten::sub", "aten::mul", "aten::div"}


class Traced:
    """A graph, ready to run. Dynamo refuses a model in which it meets a bare TorchScript function."""

    def __init__(self, graph: Any) -> None:
        self._function = torch._C._create_function_from_graph("recording", graph)

    def run(self, inputs: Sequence[Tensor]) -> Moments:
        # TorchScript's optimizer would compile during the first calls, and change the rounding after them.
        before = torch._C._get_graph_executor_optimize(False)  # which sets it too, for this thread
        try:
            # Nothing here needs a gradient, and autograd's two layers of dispatch are an eighth of the time.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return self._function(*inputs)
        finally:
            torch._C._set_graph_executor_optimize(before)


def traced(function: Callable[..., Moments], rows: Sequence[Tensor], count: int, checked_at: list[int]) -> Traced:
    """The graph of ``function`` at ``count`` of the ``rows``. One traced at a single point takes only single points.

    It raises unless the graph agrees with the function at each number of points in ``checked_at``.
    """

    def sample(start: int, size: int) -> tuple[Tensor, ...]:
        return tuple(x[torch.arange(start, start + size, device=x.device) % len(x)] for x in rows)

    # Not torch.jit.trace and torch.jit.freeze: torch keeps a traced module's graph for good, and so every constant.
    with for_values_only():
        graph, _ = torch._C._create_graph_by_tracing(function, sample(0, count), lambda tensor: "", True, False)
    if sum(1 for _ in graph.nodes()) > sizes.REPLAY_MAX_OPERATIONS:
        raise ValueError("Differences in many features make a graph that takes longer to fold than it could save.")
    _specialize(graph, fixed_sizes=count == 1)
    _fold(graph)
    if count == 1:
        _drop_redundant_floors(graph)
    result = Traced(graph)
    for points in (sample(-size, size) for size in checked_at):
        found, again = result.run(points), result.run(points)
        torch.testing.assert_close([found, again], [function(*points)] * 2)
        if any(a.data_ptr() == b.data_ptr() for a, b in zip(found, again, strict=True)):
            raise ValueError("An output is one of the graph's constants, which a caller could overwrite.")
    return result


def _specialize(graph: Any, fixed_sizes: bool) -> None:
    """Drop views that changed nothing, and cast scalars to tensors. With ``fixed_sizes``, fills become constants."""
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


def _fold(graph: Any) -> None:
    """Fold constants, and eliminate common subexpressions and dead code."""
    passes: Any = torch._C
    passes._jit_pass_dce(graph)
    passes._jit_pass_erase_shape_information(graph)  # they are those of the sample
    for _ in range(2):  # each opens the way for the others
        passes._jit_pass_peephole(graph, True)  # which leaves sizes alone
        passes._jit_pass_constant_propagation(graph)
        passes._jit_pass_constant_pooling(graph)
        passes._jit_pass_cse(graph)
    passes._jit_pass_dce(graph)


def _drop_redundant_floors(graph: Any) -> None:
    """At one point a stationary prior's variance is a constant, so all but one of the variance floors are redundant."""
    for node in graph.findAllNodes("aten::where"):
        condition = node.inputsAt(0).toIValue()
        is_floor = isinstance(condition, Tensor) and node.inputsAt(1).node().kind() == "aten::maximum"
        if is_floor and condition.shape == (1,) and condition.item():
            node.output().replaceAllUsesWith(node.inputsAt(1))
    for node in graph.findAllNodes("aten::clamp_min"):
        earlier, lower = node.inputsAt(0).node(), node.inputsAt(1).toIValue()
        higher = earlier.inputsAt(1).toIValue() if earlier.kind() == "aten::maximum" else None
        if isinstance(higher, Tensor) and isinstance(lower, float) and (higher >= lower).all():
            node.output().replaceAllUsesWith(earlier.output())
    torch._C._jit_pass_dce(graph)
