"""Static analysis of the user's code in a model: whether it changes a call's result, and what attributes it reads."""

import dis
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from types import FunctionType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from covary._runtime.copying.origins import package_of
from covary._runtime.copying.reach import codes_in, referred_to
from covary._runtime.overrides import has_hooks, is_overridden
from covary._runtime.registries import forward_hooks, own_buffers
from covary.likelihoods import Likelihood
from covary.models import GP
from covary.module import Module
from covary.variational import _VariationalStrategy

_LIBRARIES = {"covary", "torch", "numpy", "scipy", *sys.stdlib_module_names} - {"__main__"}
_BY_COMPUTED_NAME = {"getattr", "attrgetter", "vars", "__dict__", "_buffers", "buffers", "named_buffers", "state_dict"}
_BY_COMPUTED_NAME |= {"asdict", "astuple", "hasattr", "methodcaller", "get_buffer", "__getattr__", "__getattribute__"}
_NOT_PREDICTING = {"__init__", "__repr__", "__getstate__", "__setstate__", "extra_repr", "set_train_data"}


def overrides_call(part: torch.nn.Module) -> bool:
    """Whether it has a hook, or is a GP, likelihood or strategy whose call or marginal the user has overridden."""
    if has_hooks(part):
        return True
    if not isinstance(part, GP | Likelihood | _VariationalStrategy):
        return False
    own_call = type(part).__call__ is not torch.nn.Module.__call__ and is_overridden(part, "__call__")
    return own_call or any(is_overridden(part, name) for name in ("marginal", "_draw_likelihood_samples"))


def any_overrides_call(*roots: torch.nn.Module | None) -> bool:
    """Whether any code of the user's may stand between the caller and a posterior."""
    everywhere = torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks
    return any(everywhere) or any(overrides_call(m) for root in roots if root is not None for m in root.modules())


def is_library(thing: Any) -> bool:
    """Whether it comes from covary, torch, NumPy, SciPy or the standard library."""
    return package_of(thing) in _LIBRARIES


def is_library_module(name: str) -> bool:
    """`is_library`, for a module's dotted name."""
    return name.partition(".")[0] in _LIBRARIES


def names_read(root: torch.nn.Module) -> set[str]:
    """Every name in the user's code that a call can reach, on any branch.

    The search starts at hooks and at overrides of library methods, and follows the members and globals that they name.
    """
    members: dict[str, list[Any]] = {}
    pending: list[Any] = []
    for module in root.modules():
        pending += forward_hooks(module)
        kinds = type(module).__mro__
        inherited = {name for kind in kinds if is_library(kind) for name in vars(kind)} - _NOT_PREDICTING
        for name, member in (pair for kind in kinds if not is_library(kind) for pair in vars(kind).items()):
            (pending if name in inherited else members.setdefault(name, [])).append(member)
        pending += [value for value in vars(module).values() if callable(value)]
        for name, value in vars(module).items():
            members.setdefault(name, []).append(value)
    names: set[str] = set()
    seen: dict[int, Any] = {}
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, FunctionType) and not is_library(item):
            fresh = _loaded_by(item) - names
            names |= fresh
            pending += [member for name in fresh for member in members.get(name, ())]
        pending += _leads_to(item, root)
    return names


def _leads_to(item: Any, root: torch.nn.Module) -> Iterator[Any]:
    """What it refers to, but for the model's own modules and classes, whose members count only once they are named."""
    if isinstance(item, torch.nn.Module | type):
        own = any(item is part or (isinstance(item, type) and isinstance(part, item)) for part in root.modules())
        if own:
            return
    idle = [vars(item).get(name) for name in (*_NOT_PREDICTING, "__eq__", "__hash__")] if isinstance(item, type) else []
    yield from (part for part in referred_to(item) if not any(part is each for each in idle))
    yield getattr(item, "__wrapped__", None) if callable(item) and is_library(item) else None


def _loaded_by(function: FunctionType) -> set[str]:
    """The names that it reads, and its strings, which may be names too. Not those that it only assigns to."""
    steps = (step for code in codes_in(function.__code__) for step in dis.get_instructions(code))
    loaded = {step.argval for step in steps if step.opcode in dis.hasname and step.opname != "STORE_ATTR"}
    return loaded | _strings_in(function)


def _strings_in(function: FunctionType) -> set[str]:
    constants = tree_leaves([code.co_consts for code in codes_in(function.__code__)])
    words = (word for each in constants for word in (each if isinstance(each, frozenset) else [each]))
    return {word for word in words if isinstance(word, str)}


def _of_self(function: FunctionType) -> set[str]:
    """The attributes of ``self`` that it reads or sets."""
    steps = [step for code in codes_in(function.__code__) for step in dis.get_instructions(code)]
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    return {
        step.argval
        for before, step in pairwise(steps)
        if step.opcode in dis.hasname and "self" in tree_leaves(before.argval)
    }


def computes_names(read: set[str]) -> bool:
    """Whether the code may reach attributes by computed names, so that none can be proved unread."""
    return bool(read & _BY_COMPUTED_NAME)


@cache
def _used_by_library(kind: type) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes that a library class declares or uses, and the strings in its code."""
    members = list(vars(kind).values())
    members += [part for member in members if isinstance(member, property) for part in referred_to(member)]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    functions = [function for function in functions if isinstance(function, FunctionType)]
    strings = frozenset(word for function in functions for word in _strings_in(function) if word.isidentifier())
    declared = (*vars(kind), *vars(kind).get("__annotations__", ()))
    return strings.union(declared, *map(_of_self, functions)), strings


def unread_attributes(module: torch.nn.Module, read: set[str]) -> list[str]:
    """The attributes and buffers that the user has added, and that nothing is seen to read."""
    hooks = forward_hooks(module)
    # Names may be computed, as torch's own hooks for pruning and for normalizing weights compute them.
    if computes_names(read) or any(map(is_library, hooks)):
        return []
    used = [_used_by_library(kind) for kind in type(module).__mro__ if is_library(kind)]
    known = read.union(vars(Module()), *(names for names, _ in used))
    if is_library(type(module)):  # other parts of the library give it buffers and private attributes
        if not isinstance(module, Module | torch.nn.Sequential | torch.nn.ModuleList):
            return []
        known |= {*own_buffers(module), *(name for name in vars(module) if name.startswith("_"))}
    # The library builds some names from a stem, such as grid_0 and raw_noise_folded.
    stems = [word for _, strings in used for word in strings if len(word) > 2]
    starts, ends = tuple(w for w in stems if w.endswith("_")), tuple(w for w in stems if w.startswith("_"))
    names = (vars(module).keys() | own_buffers(module).keys()) - known
    return [name for name in names if not (name.startswith(starts) or name.endswith(ends))]
