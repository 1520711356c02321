"""A module's tensors as a list, and the module as it would be with other tensors in their place."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

M = TypeVar("M", bound=torch.nn.Module)


def walk(root: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """``named_modules`` with a dot after each name, at a fraction of its cost: every step and prediction needs it."""
    found, seen, pending = [], set(), [("", root)]
    while pending:
        prefix, module = pending.pop()
        # Where a module is shared, torch.export makes a new proxy at each visit, around the same attributes.
        if id(module.__dict__) not in seen:
            seen.add(id(module.__dict__))
            found.append((prefix, module))
            if module._modules:
                pending += [(f"{prefix}{name}.", m) for name, m in module._modules.items() if m is not None][::-1]
    return found


def descendants(root: torch.nn.Module) -> list[torch.nn.Module]:
    """Every module at or below the root, in no order and perhaps repeated: quicker still than `walk`."""
    found = [root]
    for module in found:
        if module._modules:
            found += [child for child in module._modules.values() if child is not None]
    return found


def _slots(root: torch.nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    for _, module in walk(root):
        if not isinstance(module, torch.jit.ScriptModule):
            for store in (module._parameters, module._buffers, vars(module)):
                yield from ((store, name) for name, value in store.items() if isinstance(value, Tensor))


def held_tensors(root: torch.nn.Module) -> list[Tensor]:
    """The parameters, buffers and tensor attributes of a module and all below it."""
    return [store[name] for store, name in _slots(root)]


def holding(root: M, tensors: Sequence[Tensor]) -> M:
    """The module with these for its `held_tensors`. Unlike ``functional_call``, it is safe among threads."""
    own = held_tensors(root)
    if len(own) != len(tensors) or all(old is new for old, new in zip(own, tensors, strict=True)):
        return root  # the count changes only if forward has since cached a tensor on the module
    modules = [module for _, module in walk(root) if not isinstance(module, torch.jit.ScriptModule)]
    twins = {id(module): object.__new__(type(module)) for module in modules}
    for module in modules:
        children = {name: twins.get(id(child), child) for name, child in module._modules.items()}
        stores = {"_parameters": dict(module._parameters), "_buffers": dict(module._buffers), "_modules": children}
        # A variational strategy refers back to its model by a plain attribute.
        attributes = {name: twins.get(id(value), value) for name, value in vars(module).items()}
        vars(twins[id(module)]).update(attributes, **stores)
    twin: Any = twins[id(root)]
    for (store, name), tensor in zip(list(_slots(twin)), tensors, strict=True):
        store[name] = tensor
    return twin
