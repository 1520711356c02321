"""``torch.export`` files, whose graph is JSON."""

import ast
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from covary.inspection.files.archive import Archive
from covary.inspection.flow import Flow
from covary.inspection.records import Operation, Source, Value
from covary.inspection.report import Report
from covary.inspection.sources import recorded

_NAMES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool bfloat16"
_DTYPES = dict(enumerate(_NAMES.split(), 1)) | {28: "uint16", 29: "float8_e4m3fn", 30: "float8_e5m2"}
_HELD = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}


def programs_in(archive: Archive) -> list[str]:
    found = [name for name in archive if name.startswith("models/") and name.endswith(".json")]
    return found or [name for name in archive if name == "serialized_exported_program.json"]  # before torch 2.8


def read_program(archive: Archive) -> Report:
    first, *others = programs_in(archive)
    program, flow = json.loads(archive.read(first)), Flow()
    graph, signature = program["graph_module"]["graph"], program["graph_module"]["signature"]
    flow.notes += [f"The file also holds {name}, which is not shown." for name in others]
    first_use = {name: node for node in reversed(graph["nodes"]) for name in _names(node["inputs"])}
    titles = {}
    for kind, spec in (item for entry in signature["input_specs"] for item in entry.items()):
        if kind in _HELD:
            name = spec["arg"]["name"]
            titles[name] = spec[_HELD[kind]]
            value = _value(graph, name, _source(first_use[name]) if name in first_use else None)
            flow.add_constant(replace(value, name=titles[name]), moves=kind != "tensor_constant")
        elif kind == "user_input":
            flow.inputs += [_value(graph, name) for name in _names(spec)]
    _add_nodes(graph, flow, titles)
    returned = [name for spec in signature["output_specs"] for name in _names(spec.get("user_output"))]
    outputs = [replace(_value(graph, name), name=titles.get(name, name)) for name in returned]
    version = f", torch {program['torch_version']}" if "torch_version" in program else ""
    return replace(flow.report(outputs), format=f"torch.export{version}")


def _add_nodes(graph: dict[str, Any], flow: Flow, titles: dict[str, str]) -> None:
    for node in graph["nodes"]:
        given = [argument["arg"] for argument in node["inputs"]]
        for argument in given:
            if "as_graph" in argument:
                _add_nodes(argument["as_graph"]["graph"], flow, titles)
        parts = node["target"].split(".")  # torch.ops.aten.add.Tensor, or _operator.mul
        operator = parts[3] if parts[:2] == ["torch", "ops"] else parts[-1]
        if operator.startswith(("_assert_", "sym_constrain_range")):
            continue
        device = next((_device(argument["as_device"]) for argument in given if "as_device" in argument), None)
        value = _value(graph, next(_names(node["outputs"]), node.get("name") or operator), _source(node))
        arguments = tuple(dict.fromkeys(titles.get(name, name) for name in _names(given)))
        flow.add(Operation(**vars(value), operator=operator, arguments=arguments), device)


def _names(argument: Any) -> Iterator[str]:
    """The values that an argument refers to, however it wraps them."""
    if isinstance(argument, list):
        for part in argument:
            yield from _names(part)
    elif isinstance(argument, dict) and "as_graph" not in argument:
        if argument.keys() in ({"name"}, {"as_name"}):
            yield from map(str, argument.values())
        else:
            yield from _names(list(argument.values()))


def _source(node: dict[str, Any]) -> Source | None:
    return recorded(node["metadata"].get("stack_trace"), read=False)


def _device(device: dict[str, Any]) -> str:
    return str(device["type"]) + ("" if device.get("index") is None else f":{device['index']}")


def _value(graph: dict[str, Any], name: str, source: Source | None = None) -> Value:
    tensor = graph["tensor_values"].get(name)
    if tensor is None:
        return Value(name, source=source)
    shape = tuple(
        size["as_int"] if "as_int" in size else _formula(ast.parse(size["as_expr"]["expr_str"], mode="eval").body)
        for size in tensor["sizes"]
    )
    return Value(name, shape, _DTYPES.get(tensor["dtype"]), _device(tensor["device"]), source)


def _formula(node: ast.expr, nested: bool = False) -> str:
    """``Mul(Integer(2), Symbol('s0', integer=True))`` as ``2*s0``."""
    match node:
        case ast.Call(ast.Name("Symbol" | "Integer"), [inner, *_]):
            return ast.unparse(inner).strip("'")
        case ast.Call(ast.Name(name), arguments) if sign := {"Add": "+", "Mul": "*", "FloorDiv": "//"}.get(name):
            text = sign.join(_formula(argument, nested=True) for argument in arguments).replace("+-", "-")
            return f"({text})" if nested and name != "Mul" else text
        case ast.Call(ast.Name(name), arguments):
            return f"{name}({', '.join(map(_formula, arguments))})"
    return ast.unparse(node)
