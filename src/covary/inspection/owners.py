"""Which of the tensors that exist before a call would move with their module."""

import gc
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from covary._runtime.binding import prefixed_modules
from covary._runtime.registries import apply_to_tensors, overrides_apply, own_buffers, own_parameters


class Owners:
    """Knows which existing tensors belong to a module or optimizer. It scans all, as a function may reach any."""

    def __init__(self, subject: Any) -> None:
        living = _living(torch.nn.Module | torch.optim.Optimizer | Tensor)
        self.existing = weakref.WeakValueDictionary({id(o): o for o in living if isinstance(o, Tensor)})
        self.modules = [o for o in living if isinstance(o, torch.nn.Module) and "_modules" in vars(o)]
        # These four are keyed by a tensor's id.
        self.moving: dict[int, Tensor] = {}
        self.names: dict[int, str] = {}
        self.unregistered: set[int] = set()
        self.holders: dict[int, torch.nn.Module] = {}  # of plain attributes
        for module in self.modules:
            self._note(module)
        self.optimizers = [o for o in living if isinstance(o, torch.optim.Optimizer)]
        for optimizer in self.optimizers:
            for tensor in tree_leaves(list(getattr(optimizer, "state", {}).values())):
                self._moves(tensor)
        root = getattr(subject, "__self__", subject)
        if isinstance(root, torch.nn.Module):
            self._ask(root)
            for prefix, module in prefixed_modules(root):
                self.names |= {id(tensor): prefix + name for name, tensor in _registered(module)}
            self._find_unregistered(root)

    def _note(self, module: torch.nn.Module) -> None:
        for name, tensor in _registered(module):
            self.names[id(tensor)] = f"{type(module).__name__}.{name}"
            self._moves(tensor)
        for name, value in vars(module).items():
            for tensor in _tensors(value) if name not in ("_parameters", "_buffers") else ():
                self.names[id(tensor)] = f"{type(module).__name__}.{name}"
                self.holders[id(tensor)] = module

    def _find_unregistered(self, root: torch.nn.Module) -> None:
        """Layers and parameters in a plain list or dict, where a ModuleList or ParameterList was meant."""
        registered = {id(tensor) for tensor in _state(root)}
        holders = [module for module in root.modules() if not overrides_apply(module)]
        attributes = [pair for holder in holders for pair in vars(holder).items() if not pair[0].startswith("_")]
        for name, value in attributes:
            for tensor in (tensor for item in _items(value) for tensor in _state(item)):
                if id(tensor) not in registered:
                    self.unregistered.add(id(tensor))
                    self.names[id(tensor)] = f"{self.names.get(id(tensor))} in {name}"

    def _moves(self, tensor: Tensor) -> Tensor:
        self.moving[id(tensor)] = tensor
        return tensor

    def _ask(self, module: torch.nn.Module) -> None:
        """Note what the module's ``.to()`` would move, which may include plain attributes. Nothing is moved."""
        apply_to_tensors(module, self._moves)

    def moves(self, tensor: Tensor) -> bool:
        """Whether the tensor would follow the inputs when its owner is moved."""
        holder = self.holders.pop(id(tensor), None)
        if holder is not None and overrides_apply(holder):
            self._ask(holder)
        return (tensor.requires_grad or id(tensor) in self.moving) and id(tensor) not in self.unregistered

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Restore the modules' attributes, and what their lists and dicts hold, after a call on copied tensors."""
        stores = [store for module in self.modules for store in (vars(module), *vars(module).values())]
        # An optimizer may keep its count of steps, or a decaying rate, as a plain number.
        stores += [group for o in self.optimizers for group in getattr(o, "param_groups", ())]
        stores += [state for o in self.optimizers for state in getattr(o, "state", {}).values()]
        before = [(store, store.copy()) for store in stores if isinstance(store, dict | list | deque)]
        try:
            yield
        finally:
            for store, old in before:
                if list(map(id, _items(store))) != list(map(id, _items(old))):
                    store.clear()
                    store.update(old) if isinstance(store, dict) else store.extend(old)


def _living(sought: Any) -> list[Any]:
    """Every live instance of ``sought``. There are millions of objects, so only their few types are tested."""
    objects = gc.get_objects()
    types = list(map(type, objects))
    kinds = {kind for kind in set(types) if issubclass(kind, sought)}
    return list(compress(objects, map(kinds.__contains__, types)))


def _registered(module: torch.nn.Module) -> list[tuple[str, Tensor]]:
    """Its own parameters and buffers, without its children's."""
    pairs = *own_parameters(module).items(), *own_buffers(module).items()
    return [(name, tensor) for name, tensor in pairs if isinstance(tensor, Tensor)]


def _state(item: Any) -> list[Tensor]:
    if isinstance(item, torch.nn.Module):
        return [*item.parameters(), *item.buffers()]
    return [item] if isinstance(item, torch.nn.Parameter) else []


def _items(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | deque) else [value]


def _tensors(value: Any) -> list[Tensor]:
    return [item for item in _items(value) if isinstance(item, Tensor)]
