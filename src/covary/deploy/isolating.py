"""A copy of a model that no later change to the original, or to what its code reads, can reach."""

import copy
import dis
import weakref
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary._runtime.copying.copier import Copier, contents
from covary._runtime.copying.origins import is_gpytorch, package_of
from covary._runtime.copying.reach import attributes_of, codes_in, is_plain_library, names_in, referred_to
from covary._runtime.copying.rebuilder import Rebuilder

_CONTAINERS = dict | list | tuple | set | weakref.WeakKeyDictionary | SimpleNamespace | Namespace
_DATA = Tensor | np.ndarray | np.generic | torch.nn.Module | int | float | complex | str | _CONTAINERS
_WRAPPERS = property | cached_property | staticmethod | classmethod | MethodType | partial


class Isolator(Rebuilder):
    """``Isolator()(model)`` also copies the closures, globals and class attributes that the user's code reads.

    A class or function that reads any is rebuilt around the copies. `copy.deepcopy` would share them, so that a hook
    such as ``lambda *_: model.scale`` would go on reading the original.
    """

    def affects(self, thing: Any) -> bool:
        """Whether it is mutable data, or code that leads to any."""
        seen, pending = {id(thing): thing}, [thing]
        while pending:
            item = pending.pop()
            if isinstance(item, type | FunctionType | ModuleType | _WRAPPERS):
                fresh = {id(part): part for part in _read_by(item) if id(part) not in seen}
                seen |= fresh
                pending += [part for key, part in fresh.items() if key not in self.unaffected]
            elif _is_data(item):
                return True
        self.unaffected |= seen
        return False

    def made(self, value: Any) -> Any:
        if isinstance(value, _Rebuilt):
            return _Rebuilt(self(value.__wrapped__), value.source)
        if isinstance(value, weakref.WeakKeyDictionary):
            return weakref.WeakKeyDictionary({self(key): self(item) for key, item in value.items()})
        if isinstance(value, torch.fx.GraphModule):  # its class is generated from its graph
            return copy.deepcopy(value)
        return super().made(value)

    def tensor(self, value: Tensor) -> Tensor:
        return super().tensor(value).requires_grad_(False)

    def module(self, value: torch.nn.Module) -> torch.nn.Module:
        # Torch's classes rebuild what they derive from their state. A user's __getstate__ may leave out anything.
        if package_of(type(value).__getstate__) == "torch" and not torch.nn.utils.parametrize.is_parametrized(value):
            result = self.keep(value, object.__new__(self(type(value))))
            state = {name: item for name, item in value.__getstate__().items() if name != "_memoize_cache"}
            owner = next(k for k in type(value).__mro__ if "__setstate__" in vars(k) and is_plain_library(k))
            owner.__setstate__(result, {name: self(item) for name, item in state.items()})  # type: ignore[attr-defined]
        else:
            result = Copier.module(self, value)
            vars(result).pop("_compiled_call_impl", None)
        for store in ("_forward_hooks", "_forward_pre_hooks", "__dict__"):
            old, new = getattr(value, store), getattr(result, store)
            new.update({key: _picklable(new[key], old[key]) for key in new.keys() & old.keys()})
        return result

    def rebuilt_function(self, value: FunctionType) -> FunctionType:
        if is_plain_library(value):  # a decorator's wrapper
            return self.function(value, value.__globals__)
        scope = {name: item for name, item in value.__globals__.items() if name.startswith("__")}
        result = self.function(value, scope)
        scope.update({name: self.named(item, value) for name, item in _globals_of(value).items()})
        return result

    def rebuilt_class(self, value: type) -> Any:
        try:
            result = super().rebuilt_class(value)
        except Exception:  # its metaclass does not let it be made twice, so the copy shares it
            self.memo.pop(id(value), None)
            return value
        if "<locals>" not in value.__qualname__ and value.__reduce_ex__ in (object.__reduce_ex__, _reduced):
            result._rebuilt_from, result.__reduce_ex__ = _Rebuilt(result, value), _reduced
        return result

    def member(self, name: str, value: Any) -> Any:
        if name != "__init__":
            return self.named(value)
        # The constructor often names the whole data set, so nothing that it reads is copied. A call may still make an
        # instance, for which super() must find the rebuilt class.
        if not (isinstance(value, FunctionType) and "__class__" in value.__code__.co_freevars):
            return value
        named = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        cells = tuple(CellType(self(cell.cell_contents)) if key == "__class__" else cell for key, cell in named)
        result = FunctionType(value.__code__, value.__globals__, name, value.__defaults__, cells)
        result.__kwdefaults__ = value.__kwdefaults__
        return result


class CopiedTensors:
    """The tensors that isolators made, for a predictor to cast and move. Torch reaches only registered ones."""

    def __init__(self, *isolators: Isolator) -> None:
        copies = [made for isolator in isolators for _, made in isolator.memo.values() if isinstance(made, Tensor)]
        # Training data must be free to go. Torch cannot move a parameter that has a weak reference.
        self.parameters = [made for made in copies if isinstance(made, torch.nn.Parameter)]
        self.others = [weakref.ref(made) for made in copies if not isinstance(made, torch.nn.Parameter)]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return CopiedTensors, ()

    def apply(self, fn: Callable[[Tensor], Tensor]) -> None:
        """Replace each tensor's data by ``fn`` of it, as ``Module._apply`` does."""
        for tensor in (*self.parameters, *(reference() for reference in self.others)):
            if tensor is not None and (result := fn(tensor)) is not tensor and type(result) is type(tensor.data):
                with suppress(RuntimeError):  # not every device's data fits into another's tensor
                    tensor.data = result


def _is_data(thing: Any) -> bool:
    """Whether an object must be copied.

    Another library's object must be if it holds arrays, as a fitted scaler does. A logger or a lock is shared.
    """
    if (
        isinstance(thing, _DATA)
        or not (is_plain_library(thing) or is_gpytorch(thing))
        or hasattr(type(thing), "__array__")
    ):
        return True
    return any(isinstance(value, Tensor | np.ndarray) for value in getattr(thing, "__dict__", {}).values())


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """The globals that a function's bytecode loads, with their values."""
    steps = (step for code in codes_in(function.__code__) for step in dis.get_instructions(code))
    names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return {name: function.__globals__[name] for name in names & function.__globals__.keys()}


def _read_by(code: Any) -> Iterable[Any]:
    """What a class, a function or a wrapper of one may read when the model is called."""
    if is_gpytorch(code) or isinstance(code, ModuleType):
        return ()
    if isinstance(code, type):
        members = {} if is_plain_library(code) else vars(code)
        # Of the dunder members, only the methods that run after construction count.
        special = {name for name in members if name.startswith("__") and not callable(members[name])}
        special |= {"__init__", "_abc_impl", "_converted_with", "_rebuilt_from", "_covary_uncalled"}
        return [*code.__bases__, *(members[name] for name in members.keys() - special)]
    if not isinstance(code, FunctionType):
        return [part for part in referred_to(code) if part is not None]
    found = [item for cell in code.__closure__ or () for item in contents(cell)]
    if is_plain_library(code):
        return [item for item in found if callable(item)]
    found += _globals_of(code).values()
    modules = [item for item in found if isinstance(item, ModuleType) and not is_gpytorch(item)]
    found += [item for module in modules for item in attributes_of(module, names_in(code)).values()]
    defaults = (*(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).values())
    return [*found, *(item for item in defaults if not isinstance(item, int | float | str | tuple))]


def _picklable(made: Any, source: Any) -> Any:
    """Wrap a rebuilt function in `_Rebuilt`. Pickle saves functions by name, and this name leads to the source."""
    if isinstance(made, partial) and isinstance(source, partial):
        return partial(_picklable(made.func, source.func), *made.args, **made.keywords)
    named = isinstance(made, FunctionType) and made is not source and "<" not in made.__qualname__
    return _Rebuilt(made, source) if named else made


class _Rebuilt:
    """A rebuilt function or class. It is pickled as its source, so that no copy of a global goes along."""

    def __init__(self, made: Any, source: Any) -> None:
        self.__wrapped__, self.source = made, source

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.source,)

    def __deepcopy__(self, memo: object) -> "_Rebuilt":
        return self


def _reduced(instance: Any, protocol: int) -> Any:
    """``__reduce_ex__`` for the instances of a rebuilt class."""
    recipe: Any = object.__reduce_ex__(instance, max(protocol, 2))
    make, arguments, *rest = recipe
    kind = vars(type(instance)).get("_rebuilt_from")
    plain = getattr(make, "__name__", "") == "__newobj__"
    return (_blank, (kind, *arguments[1:]), *rest) if plain and kind is not None else recipe


def _blank(kind: Any, *arguments: Any) -> Any:
    kind = kind.__wrapped__ if isinstance(kind, _Rebuilt) else kind
    return kind.__new__(kind, *arguments)
