"""Proving what a model's code can read: its own state, and a known set of variables outside it.

Comparing those is then enough. The proof is conservative, and a model that fails it loses only time: its ``forward``
is run to check each prediction.
"""

import dis
import enum
import numbers
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Transform

from covary._runtime import sizes
from covary._runtime.binding import descendants, user_classes
from covary._runtime.overrides import has_hooks, is_built_in
from covary.posterior.plain import is_covary_module
from covary.posterior.state import State, copy_of, same

_LIBRARIES = {"covary", "torch", "math"}
_FORWARD = attrgetter("forward")
_VALUES = (numbers.Number, str, type(None), enum.Enum, torch.dtype, torch.device)
_SCALARS = {bool, int, float, str, type(None), np.float64, np.float32, np.int64, torch.dtype, torch.device}
_PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "enumerate", "float", "int", "isinstance", "len"),
    *("list", "max", "min", "range", "sum", "super", "tuple", "zip"),
}


class Containment:
    """What the code of a model in this ``state`` reads besides that state, its arguments, torch, math and covary.

    Attributes:
        is_proven: Whether that is only globals, closures and namespaces whose values `is_unchanged` compares.
        is_closed: Whether it is nothing at all, so that a copy of the model computes the same at any later time.
        tensors: The tensors among those values, by id.
    """

    def __init__(self, model: torch.nn.Module, state: State) -> None:
        modules = descendants(model)
        # The classes of modules are in the state too, and so is all that a user's class defines.
        self._known = {id(item) for module in modules for item in (module, *user_classes(type(module)))}
        self._watched: list[tuple[Callable[[], Sequence[Any]], list[Any]]] = []
        self._visited: set[int] = set()
        self.tensors: dict[int, Tensor] = {}
        self.is_closed = True
        # The state leaves out the built-in classes, whose forward may yet be patched.
        self._kinds = [*{type(module) for module in modules if is_built_in(type(module))}]
        self._forwards = [*map(_FORWARD, self._kinds)]
        is_opaque = any(has_hooks(module) or isinstance(module, torch.jit.ScriptModule) for module in modules)
        is_opaque = is_opaque or not all(map(_is_written_in_library, self._forwards))
        self.is_proven = not is_opaque and all(map(self._covers_attribute, state.values()))
        self.is_closed = self.is_closed and self.is_proven
        if not self.is_proven:
            self._watched, self.tensors = [], {}

    def is_unchanged(self) -> bool:
        """Whether the proof holds, and every variable that the code names has the value that it had."""
        try:
            for read, copies in self._watched:
                values = read()
                if len(values) != len(copies) or not all(map(same, values, copies)):
                    return False
        except (KeyError, ValueError):  # a variable has been deleted
            return False
        return self.is_proven and [*map(_FORWARD, self._kinds)] == self._forwards

    def _covers_attribute(self, value: Any) -> bool:
        """Whether an entry of the state can change its meaning only in ways that are compared."""
        if id(value) in self._known or isinstance(value, (Tensor, *_VALUES)) or _is_from_library(value):
            return True
        if isinstance(value, property):
            return self._covers_attribute(value.fget)
        if isinstance(value, FunctionType):
            return self._covers_function(value)
        if isinstance(value, Transform):  # as a prior holds
            return _is_from_library(type(value)) and all(isinstance(v, int | None) for v in vars(value).values())
        frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
        return (frozen and _is_from_library(type(value))) or self._covers_variable(value)

    def _covers_variable(self, value: Any) -> bool:
        """The same for a value that is not in the state, whose contents are therefore watched here."""
        if isinstance(value, ModuleType | type):
            return id(value) in self._known or _is_from_library(value)
        self.is_closed, kind = False, type(value)
        if id(value) in self._known or kind in _SCALARS or _is_from_library(value):
            return True
        if id(value) in self._visited:
            return True
        self._visited.add(id(value))
        if kind in (Tensor, torch.nn.Parameter):
            self.tensors[id(value)] = value
            return not vars(value) and self._watch(lambda: (value.requires_grad, len(vars(value))))
        if kind is FunctionType:
            return self._covers_function(value)
        if kind in (SimpleNamespace, Namespace):
            return self._watch(lambda: _entries(vars(value)))
        if kind in (list, tuple, torch.Size, dict):
            return len(value) <= sizes.WATCHED_CONTAINER_ENTRIES and self._watch(partial(_entries, value))
        return kind is np.ndarray and value.dtype.kind in "biuf"

    def _covers_function(self, function: FunctionType) -> bool:
        code, scope = function.__code__, function.__globals__
        read = _globals_read(code)
        builtins = (read & _PURE_BUILTINS) - scope.keys()
        names, cells = sorted(read - builtins), function.__closure__ or ()
        defaults = _defaults(function)
        if not all(isinstance(default, numbers.Number | str | None) for default in defaults):
            return False

        def variables() -> list[Any]:
            is_same_code = function.__code__ is code and scope.keys().isdisjoint(builtins)
            outer = *[scope[name] for name in names], *[cell.cell_contents for cell in cells]
            return [is_same_code, *_defaults(function), *outer, *_entries(vars(function))]

        try:
            return self._watch(variables, skip=1 + len(defaults))
        except (KeyError, ValueError):  # another built-in function, or a variable without a value
            return False

    def _watch(self, read: Callable[[], Sequence[Any]], skip: int = 0) -> bool:
        """Compare ``read()`` from now on, and say whether its values after the first ``skip`` are covered."""
        values = read()
        self._watched.append((read, [*map(copy_of, values)]))
        if any(isinstance(value, Tensor) for value in values):  # an equal tensor would still need its own gradient
            self._watched.append((lambda: _tensor_ids(read()), _tensor_ids(values)))
        return all(map(self._covers_variable, values[skip:]))


def _defaults(function: FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _tensor_ids(values: Sequence[Any]) -> list[int]:
    return [id(value) for value in values if isinstance(value, Tensor)]


def _entries(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else [*container]


def _is_from_library(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES or is_covary_module(value)
    if isinstance(value, FunctionType):
        return not value.__closure__ and _is_written_in_library(value)
    return isinstance(value, type | BuiltinFunctionType) and (value.__module__ or "").partition(".")[0] in _LIBRARIES


def _is_written_in_library(function: Any) -> bool:
    # Not by __module__, which functools.wraps copies.
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] in _LIBRARIES


@lru_cache(maxsize=256)
def _globals_read(code: CodeType) -> frozenset[str]:
    return frozenset(_names(code))


def _names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif instruction.opname == "IMPORT_NAME":
            yield "__import__"
        elif isinstance(instruction.argval, CodeType):
            yield from _names(instruction.argval)
