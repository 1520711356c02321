"""Runtimes that lower a graph's precision without saying so: how to lose less there, and how to measure the loss.

OpenVINO and TensorRT compute a float64 graph in float32. On NVIDIA's GPUs, float32 matrix products by default round
their operands to the 11 bits of TF32.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from covary._runtime import sizes

_DOUBLE, _FLOAT = ir.DataType.DOUBLE, ir.DataType.FLOAT
_SPLITTER = 2.0**13 + 1  # Veltkamp's, which leaves 11 of float32's 24 bits in the high part


def protect_products(graph: Any) -> None:
    """Make the products that lead to a mean as accurate under TF32 as they are in float32.

    A product with one column becomes a sum. One over few terms, such as that for the distances, is taken of operands in
    two parts that TF32 holds exactly. The variance's product stays as it is, since that would triple its cost.
    """
    for node in [node for node in graph if node.op_type == "MatMul"]:
        (left, right), tape = node.inputs, ir.tape.Tape()
        if left.dtype not in (_FLOAT, _DOUBLE) or min(len(left.shape or ()), len(right.shape or ())) < 2:
            continue
        terms, columns = right.shape[-2:]
        if columns == 1 and len(right.shape) == 2:
            weighted = tape.op("Mul", [left, tape.op("Transpose", [right])])
            result = tape.op("ReduceSum", [weighted, tape.op("Constant", [], {"value_ints": [-1]})])
        elif isinstance(terms, int) and terms <= sizes.ONNX_SPLIT_PRODUCT_TERMS:
            (a, a_low), (b, b_low) = (_split(tape, side, left.dtype) for side in (left, right))
            sides = tape.op("Concat", [a_low, a, a], {"axis": -1}), tape.op("Concat", [b, b_low, b], {"axis": -2})
            result = tape.op("MatMul", sides)
        else:
            continue
        ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [result])


def _split(tape: Any, value: Any, dtype: Any) -> tuple[Any, Any]:
    scaled = tape.op("Mul", [value, tape.op("Constant", [], {"value": ir.tensor(_SPLITTER, dtype)})])
    high = tape.op("Sub", [scaled, tape.op("Sub", [scaled, value])])
    return high, tape.op("Sub", [value, high])


def in_float32(path: Path) -> bytes | None:
    """The file with float32 for every float64, as such a runtime reads it. None if it has no float64."""
    model, found = ir.load(path), False

    def narrowed(tensor: Any) -> Any:
        with np.errstate(over="ignore"):
            return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name) if tensor.dtype == _DOUBLE else tensor

    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values(), *(each for node in graph for each in node.outputs)):
            if value.dtype == _DOUBLE:
                value.dtype, found = _FLOAT, True
            if value.const_value is not None:
                value.const_value = narrowed(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, narrowed(attribute.value))
                elif name in ("to", "dtype") and attribute.value == _DOUBLE:
                    node.attributes[name], found = ir.AttrInt64(name, _FLOAT), True
    return ir.to_proto(model).SerializeToString() if found else None
