"""Methods that a user has monkey-patched onto one module. In a copy of the module they must act on the copy."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch


def rebind_modules(value: Any, counterpart: Callable[[torch.nn.Module], Any], _depth: int = 3) -> Any:
    """A method or function that refers to ``counterpart(module)`` wherever this one refers to a module.

    A patch usually calls the method that it replaced, through a closure, a default or a global. Any value that refers
    to no module with a counterpart of its own is returned as it is.
    """
    if isinstance(value, torch.nn.Module):
        return counterpart(value)
    if not _depth or not isinstance(value, MethodType | partial | FunctionType):
        return value
    changes = []

    def follow(item: Any) -> Any:
        result = rebind_modules(item, counterpart, _depth - 1)
        changes.append(result is not item)
        return result

    other: Any
    if isinstance(value, MethodType):
        other = MethodType(follow(value.__func__), follow(value.__self__))
    elif isinstance(value, partial):
        other = partial(
            follow(value.func), *map(follow, value.args), **{k: follow(v) for k, v in value.keywords.items()}
        )
    else:
        other = _with_references(value, follow)
    return other if any(changes) else value


def _with_references(function: FunctionType, follow: Callable[[Any], Any]) -> FunctionType:
    cells = list(function.__closure__ or ())
    for i, cell in enumerate(cells):
        with suppress(ValueError):  # an empty cell
            if (found := follow(cell.cell_contents)) is not cell.cell_contents:
                cells[i] = CellType(found)
    names = function.__globals__
    used = {name: follow(names[name]) for name in function.__code__.co_names if name in names}
    if any(found is not names[name] for name, found in used.items()):
        names = names | used
    defaults = tuple(map(follow, function.__defaults__ or ()))
    other = FunctionType(function.__code__, names, function.__name__, defaults, tuple(cells))
    other.__kwdefaults__ = {name: follow(found) for name, found in (function.__kwdefaults__ or {}).items()}
    vars(other).update(vars(function))
    return other


class Patch:
    """A patch in a module's state. ``copy.deepcopy`` shares functions, and this has it rebind one instead."""

    def __init__(self, function: Callable[..., Any], owner: torch.nn.Module) -> None:
        self.__wrapped__, self.owner = function, owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        own = {id(module) for module in self.owner.modules()}

        def counterpart(module: torch.nn.Module) -> Any:
            return copy.deepcopy(module, memo) if id(module) in own else memo.get(id(module), module)

        return rebind_modules(self.__wrapped__, counterpart)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.__wrapped__,)


def with_copyable_patches(state: dict[str, Any], owner: torch.nn.Module) -> dict[str, Any]:
    """A module's state, with each function that replaces one of its methods as a `Patch`."""
    return {
        name: Patch(value, owner)
        if isinstance(value, FunctionType | MethodType) and hasattr(type(owner), name)
        else value
        for name, value in state.items()
    }
