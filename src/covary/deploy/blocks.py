"""How a file splits its inputs into blocks, so that its memory does not grow with them. Each format writes the loop."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from covary._runtime import sizes
from covary._runtime.exclusion import exclusively
from covary.deploy.inputs import Shape
from covary.deploy.pipeline import Pipeline
from covary.posterior.pairing import FORWARD_ERRORS

Predict = Callable[..., Sequence[Tensor]]

_PROBED = 12
_FAR = 1e9


class Axis(NamedTuple):
    """One free size of a file, such as the number of points."""

    inputs: list[int]
    """Its dimension in each input."""
    outputs: list[list[int]]
    """The dimensions of each output that grow with it. A covariance has two."""
    independent: bool
    """Whether it can be split: no slice along it influences another, and each output has it once."""


class Blocks(NamedTuple):
    """The free sizes, innermost first, and the most ``points`` that are predicted at once.

    A block of an axis has ``points`` slices, divided by the sizes of the axes before it, and at least one.
    """

    axes: Sequence[Axis] = ()
    points: int = 1


def plan_blocks(pipeline: Pipeline, points: Callable[[int], Sequence[Tensor]], shapes: Sequence[Shape]) -> Blocks:
    """Find out by experiment along which free sizes a prediction can be split, and what each point costs.

    Args:
        pipeline: In float64.
        points: Gives test inputs with a number of points, and with more than one of any free batch.
        shapes: The `Shape` of each input.
    """
    inputs = points(_PROBED)
    # Gradients cannot be traced, and follow the moments.
    graph = _as_graph(lambda *xs: pipeline.moments(xs)[0], inputs, _resized(inputs, shapes, {"n": 3}))
    names, axes = [size for size in reversed(shapes[0]) if isinstance(size, str)], []
    for name in names:
        dims = [shape.index(name) for shape in shapes]
        few, more = (pipeline.results(*_resized(inputs, shapes, {name: count})) for count in (3, 4))
        grown = [[i for i in range(a.dim()) if a.shape[i] != b.shape[i]] for a, b in zip(few, more, strict=True)]
        once = all([a.shape[i] for i in own] == [3] for a, own in zip(few, grown, strict=True))
        axes.append(Axis(dims, grown, once and _is_independent(graph, inputs, dims, [own[0] for own in grown])))
    costs = (_entries(graph, _resized(inputs, shapes, {"n": count})) for count in (3, 4))
    growing = [(a, b - a) for a, b in zip(*costs, strict=False) if b > a] or [(1, 1)]
    width = max(max(growth for _, growth in growing) // 2 ** (len(names) - 1), 1)
    # Where `forward` must see the training points too, each block pays for their whole matrix.
    joined = max(entries - 3 * growth for entries, growth in growing)
    efficient = min(sizes.EXPORT_MIN_BLOCK_POINTS, sizes.EXPORT_MAX_BLOCK_ENTRIES // width)
    return Blocks(axes, max(max(sizes.EXPORT_BLOCK_ENTRIES, joined) // width, efficient, 1))


def _resized(inputs: Sequence[Tensor], shapes: Sequence[Shape], counts: dict[str, int]) -> list[Tensor]:
    """The first slices of the inputs: as many as ``counts`` has for a free size, or else two."""
    return [
        x[tuple(slice(counts.get(size, 2) if isinstance(size, str) else None) for size in shape)].contiguous()
        for x, shape in zip(inputs, shapes, strict=True)
    ]


def _as_graph(function: Predict, inputs: Sequence[Tensor], fewer: Sequence[Tensor]) -> Predict:
    """The function as a file computes it: with no checks, and with no shortcut that depends on values or sizes.

    It is the function itself if the trace does not take ``fewer`` points too, as after ``len(x)``.
    """
    with suppress(Exception), exclusively():  # the format's own exporter says what is wrong
        warnings.simplefilter("ignore")
        traced = torch.jit.trace(lambda *xs: tuple(function(*xs)), tuple(inputs), check_trace=False)

        def run(*xs: Tensor) -> Any:
            with torch.jit.optimized_execution(False):
                return traced(*xs)

        if [y.shape for y in run(*fewer)] == [y.shape for y in function(*fewer)]:
            return run
    return function


def _is_independent(graph: Predict, inputs: Sequence[Tensor], dims: list[int], output_dims: list[int]) -> bool:
    """Whether slices give alone what they give among others, even if the first of those is extreme or NaN."""

    def agree(whole: Sequence[Tensor], start: int, length: int) -> bool:
        alone = graph(*(x.narrow(dim, start, length).contiguous() for x, dim in zip(inputs, dims, strict=True)))
        pairs = ((a, b.narrow(dim, start, length)) for a, b, dim in zip(alone, whole, output_dims, strict=False))
        return all(
            a.shape == b.shape and bool(((a - b).abs() <= limit).all())
            for (a, b), limit in zip(pairs, allowed, strict=True)
        )

    count = inputs[0].shape[dims[0]]
    try:
        whole = graph(*inputs)
        # Products of other sizes round differently. A change in the inputs' last digits shows how much that matters.
        nudged = graph(*(x.where(x == x.round(), x * (1 + 1e-15)) if x.is_floating_point() else x for x in inputs))
        allowed = [
            1e-7 * (y.max() - y.min()) + 1e-12 * y.abs().max() + 100 * (y - other).abs().max()
            for y, other in zip(whole, nudged, strict=True)
        ]
        if not all(agree(whole, *span) for span in ((0, 2), (2, count - 2), (count - 1, 1))):
            return False
    except FORWARD_ERRORS:
        return False
    for value in (_FAR, -_FAR, math.nan):
        first = torch.zeros(1, dtype=torch.long, device="cpu")
        spoiled = [x.index_fill(d, first, value) if x.is_floating_point() else x for x, d in zip(inputs, dims)]  # noqa: B905
        with suppress(*FORWARD_ERRORS):  # a column may be an index
            if not agree(graph(*spoiled), 1, count - 1):
                return False
    return True


class _Entries(TorchDispatchMode):
    """Notes the number of entries in the result of each operation."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.found.append(sum(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)))
        return result


def _entries(graph: Predict, inputs: Sequence[Tensor]) -> list[int]:
    with _Entries() as entries:
        graph(*inputs)
    return entries.found


def in_calls_of(rows: int, run: Predict, axis: Axis) -> Predict:
    """For checking a file that takes exactly ``rows`` points: a function of any number, which calls it repeatedly."""

    def joined(parts: Sequence[Tensor], dims: list[int], count: int) -> Tensor:
        if len(dims) == 2:  # the covariances within each call, on the diagonal
            size = parts[0].shape[-1]
            parts = [
                torch.nn.functional.pad(part, (i * size, (len(parts) - 1 - i) * size)) for i, part in enumerate(parts)
            ]
        whole = torch.cat(list(parts), dims[0]) if dims else parts[0]
        for dim in dims:
            whole = whole.narrow(dim, 0, whole.shape[dim] // (len(parts) * rows) * count)
        return whole

    def repeatedly(*inputs: Tensor) -> list[Tensor]:
        count, found = inputs[0].shape[axis.inputs[0]], []
        for start in range(0, count, rows):
            index = torch.arange(start, start + rows, device="cpu") % count
            result = run(*(x.index_select(dim, index) for x, dim in zip(inputs, axis.inputs, strict=True)))
            found.append([result] if isinstance(result, Tensor) else result)
        return [joined(parts, dims, count) for parts, dims in zip(zip(*found, strict=True), axis.outputs, strict=True)]

    return repeatedly
