"""An ONNX graph inside loops over blocks of its inputs."""

import re
from typing import Any

import numpy as np
import onnx_ir as ir

from covary.deploy.blocks import Axis, Blocks

_INT64_MAX = 2**63 - 1


def in_blocks(graph: ir.Graph, blocks: Blocks) -> ir.Graph:
    """A graph with the same interface and tensors, which takes over the nodes of ``graph``."""
    for position, axis in enumerate(blocks.axes):
        graph = _along(graph, axis, [inner.inputs[0] for inner in blocks.axes[:position]], blocks.points)
    return graph


class _Nodes(ir.tape.Tape):
    """New nodes, whose results are named after ``label``, since a name may not come twice in nested graphs."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self.label = label

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a node. A list among its inputs becomes a constant."""
        values = [self.constant(np.array(x, np.int64)) if isinstance(x, list) else x for x in inputs]
        return self.op(op, values, attributes, output=ir.Value(name=f"{self.label}_{len(self.nodes)}"))

    def constant(self, array: np.ndarray) -> ir.Value:
        return self("Constant", value=ir.tensor(array))

    def size(self, value: ir.Value, dim: int) -> ir.Value:
        return self("Shape", value, start=dim, end=dim + 1)


def _along(graph: ir.Graph, axis: Axis, inner_dims: list[int], points: int) -> ir.Graph:
    """Pad the axis, predict, and cut the padding off. So ``graph`` never sees zero rows, which runtimes mishandle."""
    inputs, outputs = (
        [ir.Value(name=value.name, type=value.type, shape=value.shape and value.shape.copy()) for value in values]
        for values in (graph.inputs, graph.outputs)
    )
    nodes, stored, old_inputs, results = (
        list(graph),
        list(graph.initializers.values()),
        [*graph.inputs],
        [*graph.outputs],
    )
    _rename_size(graph, label := str(graph.inputs[0].shape[axis.inputs[0]]))  # type: ignore[index]
    for values in (graph.outputs, graph.inputs, graph.initializers):
        values.clear()
    for value in results:
        value.name = f"{value.name}_{label}_block"

    outer = _Nodes(f"{label}_outer")
    count = outer.size(inputs[0], axis.inputs[0])
    total = outer("Max", count, [1])
    if axis.independent:  # blocks of one size, as a loop's outputs must be, with less than one spare row for each
        step: Any = [points]
        for dim in inner_dims:
            step = outer("Max", outer("Div", step, outer("Max", outer.size(inputs[0], dim), [1])), [1])
        last = outer("Sub", total, [1])
        trips = outer("Add", outer("Div", last, step), [1])
        size = outer("Add", outer("Div", last, trips), [1])
        total = outer("Mul", trips, size)
    padding = outer("Concat", [0], outer("Sub", total, count), axis=0)
    fed = [outer("Pad", x, padding, None, [dim]) for x, dim in zip(inputs, axis.inputs, strict=True)]

    body = _Nodes(f"{label}_inner") if axis.independent else outer
    if axis.independent:
        trip, going = ir.val(f"{label}_trip", ir.DataType.INT64, []), ir.val(f"{label}_going", ir.DataType.BOOL, [])
        start = body("Mul", trip, size)
        end = body("Add", start, size)
        fed = [body("Slice", x, start, end, [dim]) for x, dim in zip(fed, axis.inputs, strict=True)]
    for old, new in zip(old_inputs, fed, strict=True):
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new)
    before = len(body.nodes)
    results = [fed[old_inputs.index(value)] if value in old_inputs else value for value in results]
    for node in nodes:
        graph.remove(node)

    if axis.independent:
        orders = [[dim, *(i for i in range(len(y.shape)) if i != dim)] for y, (dim,) in zip(outputs, axis.outputs)]  # type: ignore[arg-type]  # noqa: B905
        stacked = [_transposed(body, y, order) for y, order in zip(results, orders, strict=True)]
        for value, like in zip([*stacked, still := body("Identity", going)], [*outputs, going], strict=True):
            value.type = like.type
        still.shape = going.shape
        inside = [*body.nodes[:before], *nodes, *body.nodes[before:]]
        loop = ir.Graph([trip, going], [still, *stacked], nodes=inside, name="block")
        limits = [outer("Squeeze", trips), outer.constant(np.array(True))]
        stacked = [ir.Value(name=f"{y.name}_{label}_blocks") for y in outputs]
        outer.op_multi_out("Loop", limits, {"body": loop}, outputs=stacked)
        results, nodes = [], []
        for y, order in zip(stacked, orders, strict=True):
            shape = outer("Concat", total, outer("Shape", y, start=2), axis=0) if len(order) > 1 else total
            rows = outer("Slice", outer("Reshape", y, shape, allowzero=1), [0], count, [0])
            results.append(rows if order[0] == 0 else _transposed(outer, rows, np.argsort(order).tolist()))
    else:
        end = outer("Mul", outer("Min", count, [1]), [_INT64_MAX])
        for i, dims in enumerate(axis.outputs):
            for dim in dims:
                results[i] = outer("Slice", results[i], [0], end, [dim])
    for value, like in zip(results, outputs, strict=True):
        value.name, value.type, value.shape = like.name, like.type, like.shape
    everything = [*outer.nodes[:before], *nodes, *outer.nodes[before:]]
    return ir.Graph(
        inputs, results, nodes=everything, initializers=stored, opset_imports=graph.opset_imports, name=graph.name
    )


def _transposed(nodes: _Nodes, value: ir.Value, order: list[int]) -> ir.Value:
    return nodes("Identity", value) if order[0] == 0 else nodes("Transpose", value, perm=order)


def _rename_size(graph: ir.Graph, name: str) -> None:
    """Inside, the free size is that of a block. A runtime takes sizes of one name to be equal."""
    made = (value for node in ir.traversal.RecursiveGraphIterator(graph) for value in node.outputs)
    for value in (*graph.inputs, *made):
        if value.shape is not None and not value.shape.is_static():
            sizes = [size if isinstance(size, int) else size.value for size in value.shape]
            renamed = (re.sub(rf"\b{name}\b", f"{name}_block", s) if isinstance(s, str) else s for s in sizes)
            value.shape = ir.Shape(list(renamed))
