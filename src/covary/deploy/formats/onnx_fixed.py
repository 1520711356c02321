"""An ONNX graph of fixed shapes, with everything folded that does not depend on the values of its inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import RemoveUnusedNodesPass

from covary.deploy.formats.matrices import Matrices, Operand, Variable
from covary.deploy.formats.onnx_lowering import lowered
from covary.errors import ExportError

_SHAPED_BY_VALUES = {"If", "Loop", "Scan", "NonZero", "Compress", "Unique"}


def folded(model: ir.Model, example: Sequence[np.ndarray]) -> ir.Model:
    """The model for inputs shaped as the ``example`` is, as operations on matrices. ``model`` is used up."""
    RemoveUnusedNodesPass()(model)
    graph, matrices = model.graph, Matrices()
    nodes, inputs, outputs = list(graph), list(graph.inputs), list(graph.outputs)
    varying = set(inputs)
    for node in nodes:
        bodies = [each.value for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]
        inner = [x for body in bodies for each in ir.traversal.RecursiveGraphIterator(body) for x in each.inputs]
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint([*node.inputs, *inner]):
            if node.op_type in _SHAPED_BY_VALUES:
                raise ExportError(f"This model has no fixed shape: its {node.op_type} depends on the inputs' values.")
            varying.update(node.outputs)
    nodes = [node for node in nodes if node.outputs[0] in varying]
    read = dict.fromkeys(x for x in (*(x for node in nodes for x in node.inputs), *outputs) if x is not None)
    made = [y for node in nodes for y in node.outputs if y.name]
    constants, layouts = _evaluated(model, example, [x for x in read if x not in varying], made)

    known: dict[Any, Operand | None] = {None: None, **constants}
    new_inputs = [ir.val(x.name, x.dtype, given.shape) for x, given in zip(inputs, example, strict=True)]
    for old, new, given in zip(inputs, new_inputs, example, strict=True):
        known[old] = Variable(new, given.shape, given.dtype)
    for node in nodes:
        named = [y for y in node.outputs if y.name]
        results = lowered(matrices, node, [known[x] for x in node.inputs], [layouts[y] for y in named])
        known |= zip(named, results, strict=True)
    new_outputs = [matrices.output(known[y], str(y.name)) for y in outputs]  # type: ignore[arg-type]
    graph = ir.Graph(
        new_inputs,
        new_outputs,
        nodes=matrices.nodes,
        initializers=list(matrices.constants.values()),
        opset_imports={"": graph.opset_imports[""]},
        name=graph.name,
    )
    return RemoveUnusedNodesPass()(ir.Model(graph, ir_version=model.ir_version)).model


def _evaluated(
    model: ir.Model, example: Sequence[np.ndarray], constant: Sequence[ir.Value], varying: Sequence[ir.Value]
) -> tuple[dict[ir.Value, np.ndarray], dict[ir.Value, np.ndarray]]:
    """Run the graph once, for each ``constant`` value, and for zeros with the shape and dtype of each other."""
    graph, tape = model.graph, ir.tape.Tape()
    feed = {x.name: given for x, given in zip(graph.inputs, example, strict=True)}
    constants = {x: x.const_value.numpy() for x in graph.initializers.values() if x.const_value is not None}
    for x, array in constants.items():  # as inputs, which unlike a serialized graph may exceed 2 GiB
        feed[x.name], x.const_value = array, None
        x.dtype, x.shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
    graph.initializers.clear()
    graph.inputs.extend(constants)
    computed = [x for x in constant if x not in constants]
    if not computed and not varying:  # the outputs are constants, and ONNX Runtime refuses to compute nothing
        return constants, {}
    zero = tape.op("Constant", [], {"value_float": 0.0})
    asked = [tape.op("Identity", [x]) for x in computed]
    asked += [tape.op("Shape", [y]) for y in varying] + [tape.op("CastLike", [zero, y]) for y in varying]
    for i, value in enumerate(y for node in tape.nodes for y in node.outputs):
        value.name = f"asked.{i}"
    graph.extend(tape.nodes)
    graph.outputs.clear()
    graph.outputs.extend(asked)

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    serialized = ir.to_proto(model).SerializeToString()
    found = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"]).run(None, feed)
    shapes, zeros = found[len(computed) :][: len(varying)], found[len(computed) + len(varying) :]
    layouts = {y: np.broadcast_to(zero, shape) for y, shape, zero in zip(varying, shapes, zeros, strict=True)}
    return constants | dict(zip(computed, found, strict=False)), layouts
