"""ONNX files. They name no device, so nothing in them can leak."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from covary._runtime.extras import require
from covary.inspection.files.archive import Unreadable
from covary.inspection.flow import Flow
from covary.inspection.records import Operation, Value
from covary.inspection.report import Report
from covary.inspection.sources import recorded


def read_onnx(path: Path) -> tuple[Report, str | None]:
    """The report, whose size is that of the external data, and covary's metadata."""
    onnx = require("onnx", "onnx", "Inspecting an ONNX file")
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except OSError:
        raise
    except Exception as error:
        raise Unreadable("starts as an ONNX file does, but is truncated, damaged or something else") from error
    if not (model.HasField("graph") and model.opset_import):
        raise Unreadable("starts as an ONNX file does, but lacks its graph or operator set: it may be truncated")

    def dtype(number: int) -> str | None:
        name = onnx.TensorProto.DataType.Name(number).lower() if number in onnx.TensorProto.DataType.values() else None
        return {"float": "float32", "double": "float64", "undefined": None, None: None}.get(name, name)

    def described(info: Any) -> Value:
        kind = info.type.tensor_type
        sizes = (size.dim_value if size.HasField("dim_value") else size.dim_param or "?" for size in kind.shape.dim)
        return Value(info.name, tuple(sizes) if kind.HasField("shape") else None, dtype(kind.elem_type))

    flow, graphs = Flow(), list(_graphs(model.graph))
    known = {info.name: described(info) for graph in graphs for info in (*graph.value_info, *graph.output)}
    tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    for node in _nodes(model.graph):
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            tensors[node.output[0]] = node.attribute[0].t
            continue
        name = next(filter(None, node.output), node.name)
        if node.op_type == "Constant":
            flow.add_constant(known.get(name, _literal(name, node.attribute[0])), moves=True)
            continue
        stack = {entry.key: entry.value for entry in node.metadata_props}.get("pkg.torch.onnx.stack_trace")
        value = replace(known.get(name, Value(name)), source=recorded(stack or node.doc_string, read=False))
        flow.operations.append(
            Operation(**vars(value), operator=node.op_type, arguments=tuple(filter(None, node.input)))
        )
    for name, tensor in tensors.items():
        flow.add_constant(Value(name, tuple(tensor.dims), dtype(tensor.data_type)), moves=True)
    flow.inputs += [described(info) for info in model.graph.input if info.name not in tensors]
    places = {entry.value for tensor in tensors.values() for entry in tensor.external_data if entry.key == "location"}
    size = sum(_external_size(path.parent, place, flow.notes) for place in sorted(places))
    opset = next((f", opset {entry.version}" for entry in model.opset_import if entry.domain in ("", "ai.onnx")), "")
    report = replace(flow.report(list(map(described, model.graph.output))), size=size, format=f"ONNX{opset}")
    return report, {entry.key: entry.value for entry in model.metadata_props}.get("covary")


def _literal(name: str, attribute: Any) -> Value:
    """A `Constant` that holds plain numbers, and no tensor."""
    kinds = {
        "value_int": ((), "int64"),
        "value_ints": ((len(attribute.ints),), "int64"),
        "value_float": ((), "float32"),
        "value_floats": ((len(attribute.floats),), "float32"),
    }
    return Value(name, *kinds.get(attribute.name, ()))


def _branches(node: Any) -> list[Any]:
    return [graph for part in node.attribute for graph in ([part.g] if part.HasField("g") else part.graphs)]


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        for branch in _branches(node):
            yield from _nodes(branch)
        yield node


def _graphs(graph: Any) -> list[Any]:
    return [graph, *(branch for node in _nodes(graph) for branch in _branches(node))]


def _external_size(folder: Path, place: str, notes: list[str]) -> int:
    folder = folder.resolve()
    file = Path(os.path.normpath(folder / place))
    # Check the path as text first, because resolving links would already look outside.
    if not (file.is_relative_to(folder) and Path(os.path.realpath(file)).is_relative_to(folder)):
        notes.append(f"The external data {place} lies outside the model's folder, and is not counted in the size.")
    elif not os.path.isfile(file):
        notes.append(f"The external data {place} is missing, so the model will not load.")
    else:
        return file.stat().st_size
    return 0
