"""What the user's own code in a model may do: change what a call returns, and read attributes."""

import dis
import inspect
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from covary._overrides import has_hooks, is_overridden
from covary.conversion.names import package_of
from covary.conversion.reach import codes_in, names_in, referred_to
from covary.likelihoods import Likelihood
from covary.models import GP
from covary.module import Module
from covary.variational import _VariationalStrategy

_LIBRARIES = {"covary", "torch", "numpy", "scipy", *sys.stdlib_module_names} - {"__main__"}
_BY_COMPUTED_NAME = {"getattr", "attrgetter", "vars", "__dict__", "_buffers", "buffers", "named_buffers", "state_dict"}
_NOT_PREDICTING = {"__init__", "__repr__", "__getstate__", "__setstate__", "extra_repr", "set_train_data"}


def changes_own_call(part: torch.nn.Module) -> bool:
    """Whether it has a hook, or is a part that handles posteriors and has a call of the user's."""
    if has_hooks(part):
        return True
    if not isinstance(part, GP | Likelihood | _VariationalStrategy):
        return False
    own_call = type(part).__call__ is not torch.nn.Module.__call__ and is_overridden(part, "__call__")
    return own_call or any(is_overridden(part, name) for name in ("marginal", "_draw_likelihood_samples"))


def changes_the_call(*roots: torch.nn.Module | None) -> bool:
    """Whether any code of the user's may stand between the caller and a posterior."""
    everywhere = torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks
    return any(everywhere) or any(changes_own_call(m) for root in roots if root is not None for m in root.modules())


def is_library(thing: Any) -> bool:
    return package_of(thing) in _LIBRARIES


def names_read(root: torch.nn.Module) -> set[str]:
    """Every name in the user's code that a call can reach, on any branch.

    The search starts at hooks and at overrides of library methods, and follows the members and globals that they name.
    """
    members: dict[str, list[Any]] = {}
    pending: list[Any] = []
    for module in root.modules():
        pending += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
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
    yield from referred_to(item)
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


def unread_attributes(module: torch.nn.Module, read: set[str]) -> list[str]:
    """The attributes and buffers that a class of the user's has added, and that nothing is seen to read."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    # Names may be computed, as torch's own hooks for pruning and for normalizing weights compute them.
    if is_library(type(module)) or read & _BY_COMPUTED_NAME or any(map(is_library, hooks)):
        return []
    members = [member for kind in type(module).__mro__ if is_library(kind) for member in vars(kind).values()]
    members += [part for member in members if isinstance(member, property) for part in referred_to(member)]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    known = read | vars(Module()).keys() | {name for function in functions for name in names_in(function)}
    # The library builds some names from a stem, such as grid_0 and raw_noise_folded.
    stems = [word for function in functions for word in _strings_in(function) if word.isidentifier() and len(word) > 2]
    starts, ends = tuple(w for w in stems if w.endswith("_")), tuple(w for w in stems if w.startswith("_"))
    names = (vars(module).keys() | module._buffers.keys()) - known
    return [name for name in names if not (name.startswith(starts) or name.endswith(ends))]
