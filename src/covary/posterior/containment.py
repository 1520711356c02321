"""Proving that a model's code reads nothing but the model, so that comparing its state is enough.

The proof is conservative. A model that fails it loses only time: its ``forward`` is run to check each prediction.
"""

import dis
import enum
import numbers
from collections.abc import Iterator
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform

from covary._runtime.binding import descendants, user_classes
from covary.posterior.state import State

_LIBRARIES = {"covary", "torch", "math"}
_VALUES = (Tensor, numbers.Number, str, type(None), enum.Enum, torch.dtype, torch.device)
_PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "enumerate", "float", "int", "isinstance", "len"),
    *("list", "max", "min", "range", "sum", "super", "tuple", "zip"),
}


def is_self_contained(model: torch.nn.Module, state: State) -> bool:
    """Whether the model's code provably reads nothing but its ``state``, its arguments, torch, math and covary."""
    modules = descendants(model)
    if any(module._forward_hooks or module._forward_pre_hooks for module in modules):
        return False
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        return False
    # The classes of modules are in the state too, and so is all that a user's class defines.
    known = {id(item) for module in modules for item in (module, *user_classes(type(module)))}
    return all(id(value) in known or _is_inert(value, known) for value in state.values())


def _is_inert(value: Any, known: set[int]) -> bool:
    """Whether a value's meaning can change only if it is replaced, or in a way that comparing it shows."""
    if isinstance(value, _VALUES) or _is_from_library(value):
        return True
    if isinstance(value, property):
        return _is_inert(value.fget, known)
    if isinstance(value, FunctionType):
        return _reads_only_its_arguments(value, known)
    if isinstance(value, Transform):  # as a prior holds
        return _is_from_library(type(value)) and all(isinstance(v, int | None) for v in vars(value).values())
    frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    return frozen and _is_from_library(type(value))


def _reads_only_its_arguments(function: FunctionType, known: set[int]) -> bool:
    """Whether all else that it names is a library's module or class, or a class of the model's."""
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    names = _globals_read(function.__code__) - (_PURE_BUILTINS - function.__globals__.keys())
    try:
        named = [
            *(function.__globals__[name] for name in names),
            *(c.cell_contents for c in function.__closure__ or ()),
        ]
    except (KeyError, ValueError):  # another built-in function, or a variable without a value
        return False
    return all(isinstance(default, numbers.Number | str | None) for default in defaults) and all(
        isinstance(value, ModuleType | type) and (id(value) in known or _is_from_library(value)) for value in named
    )


def _is_from_library(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    if isinstance(value, FunctionType):  # not by __module__, which functools.wraps copies
        return not value.__closure__ and value.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES
    return isinstance(value, type | BuiltinFunctionType) and (value.__module__ or "").partition(".")[0] in _LIBRARIES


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
