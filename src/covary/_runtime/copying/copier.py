"""A deep copy that works on any live model. It drops caches and autograd graphs, and closures refer to the copies."""

import copy
from collections import OrderedDict, defaultdict
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from covary._runtime.copying.origins import derives_from


def contents(cell: CellType) -> list[Any]:
    """The value in a closure's cell as a list of one, or an empty list if the cell is not filled yet."""
    with suppress(ValueError):
        return [cell.cell_contents]
    return []


def is_cache(module: Any, name: str) -> bool:
    """Whether a module's attribute is one of GPyTorch's caches, which a copy leaves out."""
    return name == "_memoize_cache" or (
        name in ("_cached_kernel_mat", "_cached_kernel_inv_root") and derives_from(module, "gpytorch", "Kernel")
    )


class Copier:
    """``Copier()(value)`` is a deep copy in which shared objects are still shared.

    Subclasses override `made`, or the method for one kind of value.

    Args:
        dtype: What to cast floating-point tensors to. By default they keep their dtype.
    """

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self.dtype = dtype
        self.memo: dict[int, tuple[Any, Any]] = {}  # the original is kept, so that its id is not reused

    def __call__(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str, bytes, torch.Size, torch.dtype, torch.device):
            return value
        if id(value) not in self.memo:
            self.keep(value, self.made(value))
        return self.memo[id(value)][1]

    def keep(self, value: Any, result: Any) -> Any:
        """Record ``result`` as the copy of ``value``. Do so before filling it: its parts may refer back to it."""
        return self.memo.setdefault(id(value), (value, result))[1]

    def made(self, value: Any) -> Any:
        """Copy a value that has not been seen yet, by dispatching on its type."""
        if isinstance(value, Tensor):
            return self.tensor(value)
        if isinstance(value, torch.jit.ScriptModule):
            return copy.deepcopy(value).to(dtype=self.dtype)
        if isinstance(value, torch.nn.Module):
            return self.module(value)
        if isinstance(value, type | ModuleType):
            return value
        if isinstance(value, FunctionType):
            return self.function(value, value.__globals__) if value.__closure__ else value
        if isinstance(value, MethodType):
            return MethodType(self(value.__func__), self(value.__self__))
        if isinstance(value, partial):
            return partial(self(value.func), *self(value.args), **self(value.keywords))
        if type(value) in (tuple, set, frozenset):
            return type(value)(self(item) for item in value)
        if type(value) is list:
            items = self.keep(value, [])
            items.extend(self(item) for item in value)
            return items
        if type(value) in (dict, OrderedDict, defaultdict):
            entries = self.keep(value, copy.copy(value))
            entries.clear()
            entries.update((self(key), self(item)) for key, item in list(value.items()))
            return entries
        return self.other(value)

    def tensor(self, value: Tensor) -> Tensor:
        result = value.detach().to(self.dtype if value.is_floating_point() else None, copy=True)
        if isinstance(value, torch.nn.Parameter):
            return torch.nn.Parameter(result, value.requires_grad)
        return result.requires_grad_(value.requires_grad and value.is_leaf)

    def module(self, value: torch.nn.Module) -> torch.nn.Module:
        result = self.keep(value, object.__new__(self(type(value))))
        state = {name: item for name, item in vars(value).items() if not is_cache(value, name)}
        if derives_from(value, "gpytorch", "ExactGP"):
            state["prediction_strategy"] = None
        vars(result).update({name: self(item) for name, item in state.items()})
        return result

    def function(self, value: FunctionType, scope: dict[str, Any]) -> FunctionType:
        """A function with the same code, the globals ``scope``, and copies of its closure and defaults."""
        cells = tuple(self.cell(cell) for cell in value.__closure__ or ())
        result = self.keep(value, FunctionType(value.__code__, scope, value.__name__, None, cells))
        for name in ("__module__", "__qualname__", "__doc__", "__annotations__"):
            setattr(result, name, getattr(value, name))
        for old, new in zip(value.__closure__ or (), cells, strict=True):
            for item in contents(old):
                new.cell_contents = self.named(item, value)
        result.__defaults__ = value.__defaults__ and tuple(self.named(item, value) for item in value.__defaults__)
        result.__kwdefaults__ = {name: self.named(item, value) for name, item in (value.__kwdefaults__ or {}).items()}
        vars(result).update({name: self.named(item, value) for name, item in vars(value).items()})
        return result

    def cell(self, cell: CellType) -> CellType:
        return self.keep(cell, CellType())

    def named(self, value: Any, function: FunctionType) -> Any:
        """The copy of something that a function refers to."""
        return self(value)

    def other(self, value: Any) -> Any:
        """Any other object, by the protocol that pickle uses. A lock or an open file has none, and is shared."""
        try:
            recipe: Any = value.__reduce_ex__(4)
        except Exception:
            return value
        if isinstance(recipe, str) or (callable(value) and type(value).__module__ == "builtins"):
            return value
        make, arguments, state, items, entries = [*recipe, None, None, None][:5]
        result = self.keep(value, self(make)(*self(arguments)))
        if state is not None and hasattr(result, "__setstate__"):
            result.__setstate__(self(state))
        elif state is not None:
            for part in self(state) if isinstance(state, tuple) else (self(state),):
                for name, item in (part or {}).items():
                    object.__setattr__(result, name, item)
        for item in items or ():
            result.append(self(item))
        for key, item in entries or ():
            result[self(key)] = self(item)
        return result
