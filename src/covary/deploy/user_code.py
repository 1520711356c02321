"""What the user's own code in a model may do: change what a call returns, and read attributes."""

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch

from covary._overrides import has_hooks, is_overridden
from covary.conversion.names import package_of
from covary.conversion.reach import names_in, referred_to
from covary.likelihoods import Likelihood
from covary.models import GP
from covary.variational import _VariationalStrategy

_LIBRARIES = {"covary", "torch", "numpy", "scipy", *sys.stdlib_module_names} - {"__main__"}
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
            fresh = (names_in(item) | {*item.__code__.co_names}) - names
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


def names_in_library(module: torch.nn.Module) -> set[str]:
    """Every name in the library classes that a module derives from."""
    members = [member for kind in type(module).__mro__ if is_library(kind) for member in vars(kind).values()]
    members += [part for member in members if isinstance(member, property) for part in referred_to(member)]
    return {name for member in members if isinstance(member, FunctionType) for name in names_in(member)}
