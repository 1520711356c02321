"""TorchScript files. Their code is walked as a syntax tree, with descriptions in place of tensors, and never run."""

import ast
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from covary.inspection.files.archive import Archive, Inert, Unreadable
from covary.inspection.files.script_code import Code
from covary.inspection.flow import RNN_WEIGHTS, Flow
from covary.inspection.records import Operation, Source, Value
from covary.inspection.report import Report
from covary.inspection.sources import library_of

_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}
_DTYPES |= {"Short": "int16", "Char": "int8", "Byte": "uint8", "ComplexFloat": "complex64"}
_DTYPES |= {"ComplexDouble": "complex128"}
_TRANSPARENT = {"annotate", "unchecked_cast", "unchecked_unwrap_optional", "NumToTensor", "int", "float", "bool"}
_MOST_CALLS = 1_000_000  # a few functions that each call the next twice would take for ever


@dataclass(frozen=True)
class _Device:
    name: str


@dataclass(frozen=True)
class _Function:
    name: str


@dataclass(frozen=True)
class _Pickled:
    """A module, tensor or list from a pickle. A tensor becomes a constant at its first use, which gives it a line."""

    path: str
    content: Any
    moves: bool = True


@dataclass
class _Frame:
    code: Code
    names: dict[str, Any]
    caller: Source | None
    result: Any = None


def read_torchscript(archive: Archive) -> Report:
    return replace(_Reader(archive).report(), format="TorchScript")


class _Reader:
    def __init__(self, archive: Archive) -> None:
        self.archive, self.flow, self.calls = archive, Flow(), 0
        self.code = cache(lambda module: Code(archive, f"code/{module.replace('.', '/')}.py"))
        self.constants = archive.unpickled("constants.pkl")
        self.active: list[ast.FunctionDef] = []

    def report(self) -> Report:
        root = _Pickled("", self.archive.unpickled("data.pkl"))
        if not (isinstance(root.content, Inert) and root.content.origin.startswith("__torch__.")):
            raise Unreadable("is laid out as TorchScript, but its pickle holds no module")
        code, members = self._members(root.content)
        methods = [name for name, node in members.items() if isinstance(node, ast.FunctionDef) and name[:2] != "__"]
        if not methods:
            raise Unreadable("is a TorchScript module without any method")
        entry = min(methods, key=lambda name: (name != "forward", not name.startswith("forward")))
        if others := [name for name in methods if name != entry]:
            self.flow.notes.append(f"This is {entry}, with all that it calls. The file also has {', '.join(others)}.")
        examples = self._examples(entry)
        for i, parameter in enumerate(members[entry].args.args[1:]):
            value = _tensor(parameter.arg, examples[i] if i < len(examples) else None) or Value(parameter.arg)
            self.flow.add_input(
                value, number=getattr(parameter.annotation, "id", "") in ("bool", "float", "int", "str")
            )
        result = self._enter(code, members[entry], [root, *self.flow.inputs], {}, None)
        return self.flow.report([Value(v.name, v.shape, v.dtype, v.device) for v in self._values(result, None)])

    def _examples(self, entry: str) -> list[Any]:
        """A trace keeps the inputs that it saw."""
        if "traced_inputs.pkl" not in self.archive:
            return []
        return _plain(_plain(self.archive.unpickled("traced_inputs.pkl")).get(entry, []))

    def _definition(self, name: str) -> tuple[Code, Any]:
        module, _, last = name.rpartition(".")
        return self.code(module), self.code(module).definitions[last]

    def _members(self, module: Inert) -> tuple[Code, dict[str, Any]]:
        """Its methods, and the lists ``__parameters__`` and ``__buffers__``."""
        code, definition = self._definition(module.origin)
        members: dict[str, Any] = {}
        for node in definition.body:
            match node:
                case ast.FunctionDef(name):
                    members[name] = node
                case ast.Assign([ast.Name(name)], ast.List(items)):
                    members[name] = [item.value for item in items if isinstance(item, ast.Constant)]
        return code, members

    def _enter(
        self, code: Code, function: ast.FunctionDef, args: list[Any], kwargs: dict[str, Any], caller: Source | None
    ) -> Any:
        if function in self.active:
            raise Unreadable(f"is damaged: {function.name} calls itself")
        names = dict(zip((parameter.arg for parameter in function.args.args), args, strict=False))
        frame = _Frame(code, names | kwargs, caller)
        self.active.append(function)
        self._run(function.body, frame)
        self.active.pop()
        return frame.result

    def _run(self, statements: list[ast.stmt], frame: _Frame) -> None:
        """Both sides of a branch, and a loop's body once."""
        for statement in statements:
            match statement:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self._evaluate(value, frame), frame)
                case ast.Return(ast.expr() as value) | ast.Expr(value):
                    result = self._evaluate(value, frame)
                    frame.result = result if isinstance(statement, ast.Return) else frame.result
                case ast.If(test, body, otherwise):
                    self._evaluate(test, frame)
                    other = replace(frame, names=dict(frame.names))
                    self._run(body, frame)
                    self._run(otherwise, other)
                    for name, found in other.names.items():
                        frame.names[name] = self._either(frame.names.get(name), found)
                case ast.For(_, test, body) | ast.While(test, body) | ast.With([ast.withitem(test), *_], body):
                    self._evaluate(test, frame)
                    self._run(body, frame)

    def _either(self, one: Any, other: Any) -> Any:
        if one is other or one is None or other is None:
            return other if one is None else one
        if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
            return list(map(self._either, one, other))
        return self._operate("If", [one, other], None) if self._values([one, other], None) else None

    def _assign(self, target: ast.expr, value: Any, frame: _Frame) -> None:
        if isinstance(target, ast.Name):
            frame.names[target.id] = value
        elif isinstance(target, ast.Tuple):
            whole = isinstance(value, list) and len(value) == len(target.elts)
            for i, part in enumerate(target.elts):
                self._assign(part, value[i] if whole else value, frame)

    def _evaluate(self, node: ast.expr, frame: _Frame) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return frame.names.get(name)
            case ast.Tuple(items) | ast.List(items) | ast.Dict(_, items):
                return [self._evaluate(item, frame) for item in items]
            case ast.Attribute(ast.Name("CONSTANTS"), name):
                return _Pickled(f"CONSTANTS.{name}", self.constants[int(name[1:])], moves=False)
            case ast.Attribute() if _dotted(node).startswith("__torch__."):
                return _Function(_dotted(node))
            case ast.Attribute(owner, name):
                return self._attribute(self._evaluate(owner, frame), name)
            case ast.Subscript(owner, index):
                whole, place = self._evaluate(owner, frame), self._evaluate(index, frame)
                return whole[place] if isinstance(whole, list) and place in range(len(whole)) else whole
            case ast.Call():
                return self._call(node, frame)
        return [self._evaluate(part, frame) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]

    def _attribute(self, owner: Any, name: str) -> Any:
        if not (isinstance(owner, _Pickled) and isinstance(owner.content, Inert)):
            return owner
        state = owner.content.state
        if not isinstance(state, dict):  # a __setstate__ of its own would have to run
            return Value(f"{owner.path}.{name}".removeprefix("."))
        name = name if name in state else name.swapcase()  # see `Code` on keywords
        path = f"{owner.path}.{name}".removeprefix(".")
        members, content = self._members(owner.content)[1], _plain(state.get(name))
        if isinstance(content, list | tuple):
            return [_Pickled(f"{path}[{i}]", item, name == RNN_WEIGHTS) for i, item in enumerate(content)]
        return _Pickled(path, content, name in (*members.get("__parameters__", ()), *members.get("__buffers__", ())))

    def _call(self, call: ast.Call, frame: _Frame) -> Any:
        self.calls += 1
        if self.calls > _MOST_CALLS:
            raise Unreadable(f"is too large to read: it makes more than {_MOST_CALLS:,} calls")
        name = _dotted(call.func)
        if isinstance(alias := frame.names.get(name), _Function):
            name = alias.name
        root, last = name.partition(".")[0], name.rpartition(".")[2]
        is_method = root not in ("torch", "ops", "__torch__") and isinstance(call.func, ast.Attribute)
        owner = self._evaluate(call.func.value, frame) if isinstance(call.func, ast.Attribute) and is_method else None
        args = [self._evaluate(argument, frame) for argument in call.args]
        kwargs = {str(keyword.arg): self._evaluate(keyword.value, frame) for keyword in call.keywords}
        source = frame.code.source(call)
        if frame.caller and (source is None or library_of(source.file)):
            source = frame.caller
        if isinstance(owner, _Pickled) and isinstance(owner.content, Inert) and isinstance(owner.content.state, dict):
            code, members = self._members(owner.content)
            return self._enter(code, members[last], [owner, *args], kwargs, source)
        if root == "__torch__" and not name.startswith("__torch__.torch.classes.") and last != "__new__":
            code, definition = self._definition(name)
            return self._enter(code, definition, args, kwargs, source) if hasattr(definition, "args") else args
        if name == "torch.device" and args and isinstance(args[0], str):
            return _Device(args[0])
        if name == "getattr":
            return self._attribute(*args[:2])
        if name == "torch.append" and isinstance(args[0], list):
            return args[0].extend(self._values(args[1], source))
        if last in _TRANSPARENT and args:
            return args[-1]
        if "." not in name:  # range, uninitialized, isinstance and the like
            return self._values(args, source) if name in ("fork", "wait") else None
        return self._operate(last, [owner, *args, *kwargs.values()], source)

    def _operate(self, operator: str, given: list[Any], source: Source | None) -> Operation:
        arguments = tuple(value.name for value in self._values(given, source))
        shape = () if given[1:2] == [[]] or (operator == "tensor" and isinstance(given[1], int | float)) else None
        operation = Operation(f"%{len(self.flow.operations) + 1}", shape, None, None, source, operator, arguments)
        devices = [part.content if isinstance(part, _Pickled) else part for part in given]
        self.flow.add(operation, next(filter(None, map(_device_name, devices)), None))
        return operation

    def _values(self, given: Any, source: Source | None) -> list[Value]:
        if isinstance(given, list):
            return [value for part in given for value in self._values(part, source)]
        if isinstance(given, _Pickled) and (value := _tensor(given.path, given.content, source)):
            self.flow.add_constant(value, given.moves)
            return [value]
        return [given] if isinstance(given, Value) else []


def _dotted(node: ast.expr) -> str:
    return f"{_dotted(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _device_name(found: Any) -> str | None:
    if isinstance(found, Inert) and found.origin == "torch.device":
        return str(found.arguments[0])
    return found.name if isinstance(found, _Device) else None


def _plain(found: Any) -> Any:
    """A list or dict without the call that tags it with its type."""
    return found.arguments[0] if isinstance(found, Inert) and found.origin.startswith("torch.jit._pickle.") else found


def _tensor(name: str, found: Any, source: Source | None = None) -> Value | None:
    if not (isinstance(found, Inert) and found.origin.startswith("torch._utils._rebuild_")):
        return None
    match found.arguments:
        case [("storage", storage, _, device, _), _, shape, *_]:
            kind = storage.origin.removeprefix("torch.").removesuffix("Storage")
            return Value(name, tuple(map(int, shape)), _DTYPES.get(kind, kind.lower()), str(device), source)
    return Value(name, source=source)  # sparse
