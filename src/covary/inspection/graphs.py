"""Inspecting TorchScript and ``torch.export`` graphs that are in memory, without running them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from covary.inspection.report import Leak, Operation, Report, Value, baked_constant, baked_device, unique
from covary.inspection.sources import recorded

# A constant that only these use may stay on the CPU: they copy it over, or take it as an index.
_CARRIERS = {"type_as", "index", "index_put", "index_put_", "copy_"}
_PASSING = {"ListConstruct", "lift_fresh_copy", "detach_", "detach"}
_FACTORIES = {"arange", "empty", "eye", "full", "linspace", "logspace", "ones", "rand", "randint", "randn", "randperm"}
_FACTORIES |= {"tensor", "zeros"}
_PLUMBING = {"Constant", "GetAttr", "ListConstruct", "TupleConstruct", "NumToTensor", "Int"}


def read_graph(subject: Any) -> Report | None:
    """The report, if the subject is a graph."""
    if isinstance(subject, torch.export.ExportedProgram):
        return _read_program(subject)
    if isinstance(subject, torch.jit.ScriptModule | torch.jit.ScriptFunction | torch.ScriptMethod):
        return _Script(subject).report()
    return None


def _name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def _value(name: str, tensor: Any, source: Any = None) -> Value:
    if not isinstance(tensor, Tensor):
        return Value(name, source=source)
    shape = tuple(size if isinstance(size, int) else str(size) for size in tensor.shape)
    return Value(name, shape, _name(tensor.dtype), str(tensor.device), source)


def _read_program(program: torch.export.ExportedProgram) -> Report:
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    report = Report([], [], [], [], [])

    def operator(node: torch.fx.Node) -> str:
        return getattr(node.target, "__name__", str(node.target)).partition(".")[0]

    def carried(node: torch.fx.Node) -> bool:
        return all(
            operator(user) in {*_CARRIERS, "to", "_assert_tensor_metadata"}
            or (operator(user) in _PASSING and carried(user))
            for user in node.users
        )

    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        located = next(iter(node.users), node) if node.op == "placeholder" else node
        result = next(iter(tree_leaves(node.meta.get("val"))), None)
        value = _value(node.name, result, recorded(located.meta.get("stack_trace")))
        if node.op == "placeholder" and node.graph is program.graph:
            kind = specs[node.name].kind.name
            (report.inputs if kind == "USER_INPUT" else report.constants).append(value)
            if kind == "CONSTANT_TENSOR" and value.shape and not carried(node):
                report.leaks.append(baked_constant(value))
        elif node.op == "call_function" and operator(node) != "_assert_tensor_metadata":
            arguments = tuple(argument.name for argument in node.all_input_nodes)
            report.operations.append(Operation(**vars(value), operator=operator(node), arguments=arguments))
            named = [leaf for leaf in tree_leaves((node.args, node.kwargs)) if isinstance(leaf, torch.device)]
            if named and (value.shape or len(arguments) == 0 or operator(node) != "to"):
                report.leaks.append(baked_device(report.operations[-1], str(named[0])))
        elif node.op == "output" and node.graph is program.graph:
            report.outputs.extend(_value(out.name, out.meta.get("val")) for out in node.all_input_nodes)
    report.leaks[:] = unique(report.leaks)
    return report


class _Script:
    def __init__(self, subject: Any) -> None:
        self.graph = subject.inlined_graph
        inputs = list(self.graph.inputs())
        bound = not isinstance(subject, torch.jit.ScriptFunction)
        self.inputs = [self._value(value) for value in inputs[bound:]]
        self.objects: dict[str, tuple[str, Any]] = {}
        if bound:
            self.objects[inputs[0].debugName()] = "", getattr(subject, "owner", subject)
        self.operations: list[Operation] = []
        self.constants: dict[str, Value] = {}
        self.leaks: list[Leak] = []

    def report(self) -> Report:
        for node in _nodes(self.graph):
            self._read(node)
        outputs = [self._value(value) for result in self.graph.outputs() for value in _unpacked(result)]
        return Report(self.inputs, outputs, self.operations, list(self.constants.values()), unique(self.leaks))

    def _label(self, value: Any) -> str:
        name = value.debugName()
        return self.objects[name][0] if name in getattr(self, "objects", ()) else f"%{name}"

    def _value(self, value: Any, source: Any = None) -> Value:
        kind = value.type()
        if not isinstance(kind, torch.TensorType):
            return Value(self._label(value), source=source)
        sizes, device = kind.sizes(), kind.device()
        shape = None if sizes is None else tuple(sizes)
        return Value(self._label(value), shape, _name(kind.dtype()), device and str(device), source)

    def _read(self, node: Any) -> None:
        operator, source = _operator(node), recorded(node.sourceRange())
        if operator == "GetAttr" and node.input().debugName() in self.objects:
            path, owner = self.objects[node.input().debugName()]
            path, found = f"{path}.{node.s('name')}".removeprefix("."), getattr(owner, node.s("name"), None)
            self.objects[node.output().debugName()] = path, found
            if isinstance(found, Tensor):
                self.constants[path] = _value(path, found, _first_use(node.output()))
        elif operator == "Constant" and isinstance(tensor := node.output().toIValue(), Tensor):
            value = _value(self._label(node.output()), tensor, source or _first_use(node.output()))
            self.constants[value.name] = value
            if tensor.dim() and not _carried(node.output()):
                self.leaks.append(baked_constant(value))
        elif operator not in _PLUMBING and node.outputsSize():
            given = [value for argument in node.inputs() for value in _unpacked(argument)]
            arguments = tuple(self._label(value) for value in given if isinstance(value.type(), torch.TensorType))
            operation = Operation(
                **vars(self._value(node.outputsAt(0), source)), operator=operator, arguments=arguments
            )
            self.operations.append(operation)
            devices = [value for value in given if value.type().kind() == "DeviceObjType"]
            baked = [str(value.toIValue()) for value in devices if _operator(value.node()) == "Constant"]
            if baked or (operator in _FACTORIES and not devices):
                self.leaks.append(baked_device(operation, baked[0] if baked else "the default device"))


def _operator(node: Any) -> str:
    return node.kind().partition("::")[2]


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _unpacked(value: Any) -> list[Any]:
    if _operator(value.node()) in ("ListConstruct", "TupleConstruct"):
        return [inner for part in value.node().inputs() for inner in _unpacked(part)]
    return [value]


def _first_use(value: Any) -> Any:
    return next(filter(None, (recorded(use.user.sourceRange()) for use in value.uses())), None)


def _carried(value: Any) -> bool:
    users = [use.user for use in value.uses()]
    return all(
        _operator(user) in _CARRIERS or (_operator(user) in _PASSING and _carried(user.output())) for user in users
    )
