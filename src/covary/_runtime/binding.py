"""Listing a module's tensors, and rebuilding the module as it was earlier or with other tensors in their place."""

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from covary._runtime.capture import own_type
from covary._runtime.patches import rebind_modules
from covary._runtime.registries import own_buffers, own_parameters, tensor_stores

M = TypeVar("M", bound=torch.nn.Module)
T = TypeVar("T")


def prefixed_modules(root: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """``named_modules`` with a dot after each name, at a fraction of its cost: every step and prediction needs it."""
    found, seen, pending = [], set(), [("", root)]
    while pending:
        prefix, module = pending.pop()
        # Where a module is shared, torch.export makes a new proxy at each visit, around the same attributes.
        if id(module.__dict__) not in seen:
            seen.add(id(module.__dict__))
            found.append((prefix, module))
            if children := module._modules:
                pending += [(f"{prefix}{name}.", m) for name, m in children.items() if m is not None][::-1]
    return found


def descendants(root: torch.nn.Module) -> list[torch.nn.Module]:
    """Every module at or below the root, in no order and perhaps repeated. Quicker still than `prefixed_modules`."""
    found: list[Any] = [root]
    for module in found:
        if module is not None:
            found += module._modules.values()
    return [module for module in found if module is not None]


def _slots(root: torch.nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    for _, module in prefixed_modules(root):
        if not isinstance(module, torch.jit.ScriptModule):
            for store in tensor_stores(module):
                yield from ((store, name) for name, value in store.items() if isinstance(value, Tensor))


def module_tensors(root: torch.nn.Module) -> list[Tensor]:
    """The parameters, buffers and tensor attributes of a module and all below it."""
    return [store[name] for store, name in _slots(root)]


def with_module_tensors(root: M, tensors: Sequence[Tensor]) -> M:
    """A copy of the module with ``tensors`` as its `module_tensors`, or the module itself if it has those already.

    Unlike ``functional_call`` it leaves the module untouched, so it is safe among threads.
    """
    own = module_tensors(root)
    if len(own) != len(tensors) or all(old is new for old, new in zip(own, tensors, strict=True)):
        return root  # the count changes only if forward has since cached a tensor on the module
    return Snapshot(root).rebuild({id(old): new for old, new in zip(own, tensors, strict=True)})


def leave_inference_mode(root: torch.nn.Module) -> None:
    """Replace parameters and buffers that were made under ``inference_mode``, which would silently get no gradient."""

    @cache  # so that tied tensors stay tied
    def fresh(tensor: Tensor) -> Tensor:
        copy = tensor.detach().clone()
        return torch.nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else copy

    for module in root.modules():
        for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            if tensor is not None and tensor.is_inference():
                setattr(module, name, fresh(tensor))


_LIBRARIES = "covary.", "torch.", "builtins", "abc"
_CONTAINERS = {dict, OrderedDict, list, tuple}
_ATOMS = {Tensor, torch.nn.Parameter, type(None), bool, int, float, str, set, torch.Size}


class Snapshot(Generic[T]):
    """A record of what an object's attributes refer to now, through its modules, containers and configuration objects.

    `rebuild` lets a user's code run later, such as in a backward pass, as it would have run now. Tensors are referred
    to, not copied.
    """

    __slots__ = ("_contents", "_root")

    def __init__(self, root: T) -> None:
        self._root = root
        self._contents: dict[int, tuple[Any, dict[Any, Any]]] = {}
        pending: list[tuple[Any, bool]] = [(root, True)]
        for holder, may_enter in pending:
            if id(holder) in self._contents:
                continue
            items = _items(holder)
            self._contents[id(holder)] = holder, items
            # An arbitrary object, such as a logger, can lead to the whole program. So one inside another is skipped.
            may_enter = _is_record(holder) or (may_enter and type(holder) in _CONTAINERS)
            for value in items.values():
                kind = type(value)
                if kind in _CONTAINERS:
                    if value:
                        pending.append((value, may_enter))
                elif kind not in _ATOMS and (_is_record(value) or (may_enter and _is_plain_object(value))):
                    pending.append((value, may_enter))

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.rebuild({}),)

    def is_current(self) -> bool:
        """Whether every attribute still refers to the same object."""
        return all(_identical(_items(holder), items) for holder, items in self._contents.values())

    def rebuild(self, replacements: Mapping[int, Any]) -> T:
        """A copy of the object as it was, with each value whose ``id`` is a key of ``replacements`` replaced."""
        built = dict(replacements)
        modules = [entry for entry in self._contents.values() if isinstance(entry[0], torch.nn.Module)]
        # Modules first, since they may refer to each other in cycles.
        built |= {id(module): object.__new__(own_type(module)) for module, _ in modules}
        for module, items in modules:
            attributes = vars(built[id(module)])
            for name, item in items.items():
                if isinstance(item, (FunctionType, MethodType, partial)) and hasattr(type(module), name):
                    attributes[name] = rebind_modules(
                        item, lambda other: built.get(id(other), other)
                    )  # a patched method
                else:
                    attributes[name] = self._rebuilt(item, built)
        return self._rebuilt(self._root, built)

    def _rebuilt(self, value: Any, built: dict[int, Any]) -> Any:
        key = id(value)
        kind: Any = type(value)
        if key in built:
            return built[key]
        if kind is MethodType and id(value.__self__) in built:
            return MethodType(value.__func__, built[id(value.__self__)])
        if key not in self._contents:
            return kind() if kind in _CONTAINERS else value  # such a container was empty
        built[key] = value
        items = {name: self._rebuilt(item, built) for name, item in self._contents[key][1].items()}
        if kind in _CONTAINERS:
            built[key] = kind(items.values() if kind in (list, tuple) else items)
        elif not _identical(_items(value), items):  # an unchanged object keeps its identity
            built[key] = kind.__new__(kind)
            vars(built[key]).update(items)
        return built[key]


def user_classes(kind: type) -> list[type]:
    """The class and its bases, without those of covary, torch and Python."""
    if kind.__module__.startswith(_LIBRARIES):
        return []
    return [base for base in kind.__mro__ if not base.__module__.startswith(_LIBRARIES)]


def _items(holder: Any) -> dict[Any, Any]:
    """A container's entries, or an object's attributes with the constants of its user-defined classes."""
    kind = type(holder)
    if kind in _CONTAINERS:
        return dict(enumerate(holder) if kind in (list, tuple) else holder)
    items = dict(vars(holder))
    for owner in user_classes(kind):
        for name, value in vars(owner).items():
            is_constant = not (hasattr(value, "__get__") or name.startswith(("__", "_abc_")))
            if is_constant and inspect.getattr_static(kind, name) is value:
                items.setdefault(name, value)
    return items


def _identical(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    return first.keys() == second.keys() and all(value is second[name] for name, value in first.items())


def _is_record(value: Any) -> bool:
    """Whether it is a module, namespace or dataclass, whose state is all in its attributes."""
    if isinstance(value, torch.nn.Module):
        return not isinstance(value, torch.jit.ScriptModule)
    return type(value) is SimpleNamespace or (hasattr(value, "__dataclass_fields__") and _is_plain_object(value))


def _is_plain_object(value: Any) -> bool:
    """Whether a new instance with the same ``__dict__`` can stand in for it."""
    kind: Any = type(value)
    simple = kind.__new__ is object.__new__ and not getattr(kind, "__slots__", None) and not hasattr(kind, "__del__")
    return simple and hasattr(value, "__dict__") and not isinstance(value, torch.nn.Module)
