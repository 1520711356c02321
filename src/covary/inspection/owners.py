"""Which of the tensors that exist before a call would move with their module."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from covary._binding import walk


class Owners:
    """Every living module and optimiser, since a function may reach them in any way."""

    def __init__(self, subject: Any) -> None:
        objects = gc.get_objects()
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, torch.nn.Module | torch.optim.Optimizer)}
        living = [o for o in objects if type(o) in kinds]
        self.modules = [o for o in living if isinstance(o, torch.nn.Module) and "_modules" in vars(o)]
        self.moving: dict[int, Tensor] = {}
        self.names: dict[int, str] = {}
        self.holders: dict[int, torch.nn.Module] = {}
        for module in self.modules:
            for store in _stores(module):
                for name, value in store.items():
                    for tensor in _tensors(value) if name not in ("_parameters", "_buffers") else ():
                        self.names[id(tensor)] = f"{type(module).__name__}.{name}"
                        if store is vars(module):
                            self.holders[id(tensor)] = module
                        else:
                            self._moves(tensor)
        for optimiser in (o for o in living if isinstance(o, torch.optim.Optimizer)):
            for tensor in tree_leaves(list(getattr(optimiser, "state", {}).values())):
                self._moves(tensor)
        root = getattr(subject, "__self__", subject)
        if isinstance(root, torch.nn.Module):
            self._ask(root)
            for prefix, module in walk(root):
                self.names |= {id(t): prefix + name for store in _stores(module)[:2] for name, t in store.items()}

    def _moves(self, tensor: Tensor) -> Tensor:
        self.moving[id(tensor)] = tensor
        return tensor

    def _ask(self, module: torch.nn.Module) -> None:
        """A module may move its plain attributes too. This is a ``.to()`` that leaves everything where it is."""
        module._apply(self._moves)

    def moves(self, tensor: Tensor) -> bool:
        holder = self.holders.pop(id(tensor), None)
        if holder is not None and type(holder)._apply is not torch.nn.Module._apply:
            self._ask(holder)
        return tensor.requires_grad or id(tensor) in self.moving

    @contextmanager
    def shielded(self, is_stand_in: Any) -> Iterator[None]:
        """Put back what a call on stand-ins has overwritten with its results."""
        before = [(store, dict(store.items())) for module in self.modules for store in _stores(module)]
        try:
            yield
        finally:
            for store, old in before:
                for name, value in old.items():
                    if name in store and store[name] is not value and any(map(is_stand_in, _tensors(store[name]))):
                        store[name] = value


def _stores(module: torch.nn.Module) -> list[Any]:
    return [module._parameters, module._buffers, vars(module)]


def _tensors(value: Any) -> list[Tensor]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, Tensor)]
