"""Inspecting TorchScript and ``torch.export`` graphs that are in memory, without running them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from covary._runtime.registries import script_methods, script_state
from covary.inspection.contents import described, dtype_name
from covary.inspection.flow import RNN_WEIGHTS, Flow
from covary.inspection.records import Operation, Value
from covary.inspection.report import Report
from covary.inspection.sources import recorded

_PLUMBING = {"Constant", "GetAttr", "ListConstruct", "TupleConstruct", "NumToTensor", "Int"}


def read_graph(subject: Any) -> Report | None:
    """The report, if the subject is a graph."""
    if isinstance(subject, torch.export.ExportedProgram):
        specs = subject.graph_signature.input_specs
        held = {spec.arg.name: spec.kind.name != "CONSTANT_TENSOR" for spec in specs if spec.kind.name != "USER_INPUT"}
        return _read_program(subject.graph_module, held)
    if isinstance(subject, torch.fx.GraphModule) and hasattr(subject, "range_constraints"):  # a program's .module()
        moving = dict(subject.named_parameters(remove_duplicate=False)) | dict(subject.named_buffers("", True, False))
        nodes = [node for node in subject.graph.find_nodes(op="get_attr") if isinstance(node.meta.get("val"), Tensor)]
        return _read_program(subject, {node.name: node.target in moving for node in nodes})
    if isinstance(subject, torch.jit.ScriptModule) and "forward" not in (methods := script_methods(subject)):
        names = sorted(methods, key=lambda name: not name.startswith("forward"))
        return _Script(methods[names[0]]).report() if names else None
    if isinstance(subject, torch.jit.ScriptModule | torch.jit.ScriptFunction | torch.ScriptMethod):
        return _Script(subject).report()
    return None


def _read_program(program: torch.fx.GraphModule, held: dict[str, bool]) -> Report:
    """``held`` names the nodes that are constants, and says of each whether it moves with the module."""
    flow, outputs = Flow(), []
    graphs = [module.graph for module in program.modules() if isinstance(module, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        located = next(iter(node.users), node) if node.op in ("placeholder", "get_attr") else node
        result = next(iter(tree_leaves(node.meta.get("val"))), None)
        value = described(node.name, result, recorded(located.meta.get("stack_trace")))
        operator = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
        if node.name in held and node.graph is program.graph:
            flow.add_constant(value, moves=held[node.name])
        elif node.op == "placeholder" and node.graph is program.graph:
            flow.inputs.append(value)
        elif node.op == "call_function" and operator != "_assert_tensor_metadata":
            arguments = tuple(argument.name for argument in node.all_input_nodes)
            named = (str(leaf) for leaf in tree_leaves((node.args, node.kwargs)) if isinstance(leaf, torch.device))
            flow.add(Operation(**vars(value), operator=operator, arguments=arguments), next(named, None))
        elif node.op == "output" and node.graph is program.graph:
            outputs = [described(out.name, out.meta.get("val")) for out in node.all_input_nodes]
    return flow.report(outputs)


class _Script:
    def __init__(self, subject: Any) -> None:
        self.graph, self.flow = subject.inlined_graph, Flow()
        self.objects: dict[str, tuple[str, Any]] = {}
        inputs = list(self.graph.inputs())
        if not isinstance(subject, torch.jit.ScriptFunction):
            module = subject.owner if isinstance(subject, torch.ScriptMethod) else script_state(subject)
            self.objects[inputs.pop(0).debugName()] = "", module
        self.flow.inputs += map(self._value, inputs)

    def report(self) -> Report:
        for node in _nodes(self.graph):
            self._read(node)
        return self.flow.report([self._value(value) for result in self.graph.outputs() for value in _unpacked(result)])

    def _label(self, value: Any) -> str:
        name = value.debugName()
        return self.objects[name][0] if name in self.objects else f"%{name}"

    def _value(self, value: Any, source: Any = None) -> Value:
        kind = value.type()
        if not isinstance(kind, torch.TensorType):
            return Value(self._label(value), source=source)
        sizes, device = kind.sizes(), kind.device()
        shape = None if sizes is None else tuple(sizes)
        return Value(
            self._label(value), shape, dtype_name(kind.dtype()), None if device is None else str(device), source
        )

    def _read(self, node: Any) -> None:
        operator, source = _operator(node), recorded(node.sourceRange())
        if operator == "GetAttr" and node.input().debugName() in self.objects:
            path, owner = self.objects[node.input().debugName()]
            name = node.s("name")
            path, found = f"{path}.{name}".removeprefix("."), getattr(owner, name, None)
            self.objects[node.output().debugName()] = path, found
            if name != RNN_WEIGHTS:
                self._hold(node.output(), found, _first_use(node.output()), _registered(owner, name))
        elif operator == "Constant":
            self._hold(node.output(), node.output().toIValue(), source or _first_use(node.output()), moves=False)
        elif operator == "If":
            for output, *results in zip(node.outputs(), *(block.outputs() for block in node.blocks()), strict=True):
                if _has_tensors(output):
                    self._add(operator, output, results, source)
        elif operator not in _PLUMBING and node.outputsSize():
            first, *others = node.outputs()
            self._add(operator, first, list(node.inputs()), source)
            if operator != "Loop":
                self.objects |= {other.debugName(): (self._label(first), None) for other in others}

    def _hold(self, output: Any, found: Any, source: Any, moves: bool) -> None:
        """A list of tensors is shown by its first."""
        first = next(iter(found), None) if isinstance(found, list) else found
        if isinstance(first, Tensor):
            self.flow.add_constant(described(self._label(output), first, source), moves)

    def _add(self, operator: str, output: Any, inputs: list[Any], source: Any) -> None:
        given = [value for argument in inputs for value in _unpacked(argument)]
        devices = [value for value in given if value.type().kind() == "DeviceObjType"]
        baked = [value for value in devices if _operator(value.node()) == "Constant"]
        placed = [value for value in given if (_has_tensors(value) or value in devices) and value not in baked]
        value, arguments = self._value(output, source), tuple(map(self._label, placed))
        if operator == "tensor" and inputs[0].type().kind() in ("BoolType", "FloatType", "IntType"):
            value = replace(value, shape=())
        operation = Operation(**vars(value), operator=operator, arguments=arguments)
        self.flow.add(operation, str(baked[0].toIValue()) if baked else None)


def _registered(owner: Any, name: str) -> bool:
    kinds: Any = (torch._C.ParameterDict, torch._C.BufferDict)
    return isinstance(owner, torch._C.ScriptModule) and any(kind(owner).contains(name) for kind in kinds)


def _has_tensors(value: Any) -> bool:
    """The tracer also wraps sizes as tensors."""
    return "Tensor" in value.type().annotation_str and _operator(value.node()) != "NumToTensor"


def _operator(node: Any) -> str:
    return node.kind().partition("::")[2]


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        for inner in node.blocks():
            yield from _nodes(inner)
        yield node


def _unpacked(value: Any) -> list[Any]:
    if _operator(value.node()) in ("ListConstruct", "TupleConstruct"):
        return [inner for part in value.node().inputs() for inner in _unpacked(part)]
    return [value]


def _first_use(value: Any) -> Any:
    return next(filter(None, (recorded(use.user.sourceRange()) for use in value.uses())), None)
