"""Putting modules back exactly as they were, after a trial or a refused checkpoint."""

from typing import Any

import torch

from covary.training.state import digest


class Undo:
    """Records the attributes, modes, tensors and gradients of these module trees. A call restores them."""

    def __init__(self, *roots: Any) -> None:
        modules = torch.nn.ModuleList([root for root in roots if isinstance(root, torch.nn.Module)]).modules()
        # Modules keep their parameters, buffers and much else in dictionaries, which change in place.
        self.attributes = [
            (own, dict(own), [(value, dict(value)) for value in own.values() if isinstance(value, dict)])
            for own in map(vars, modules)
        ]
        stores = [own[name] for own, *_ in self.attributes for name in ("_parameters", "_buffers") if name in own]
        tensors = {tensor for store in stores for _, tensor in store.items() if tensor is not None}
        self.tensors = [(t, t.data, t.detach().clone(), t.grad if t.is_leaf else None) for t in tensors]

    def __call__(self) -> None:
        for own, attributes, dictionaries in self.attributes:
            for dictionary, entries in ((own, attributes), *dictionaries):
                dictionary.clear()
                dictionary.update(entries)
        for tensor, storage, value, gradient in self.tensors:
            if tensor.is_inference():  # which a fit replaces, and never writes to
                continue
            if digest([storage]) != digest([value]):
                storage.copy_(value)
            tensor.data = storage
            if tensor.is_leaf:
                tensor.grad = gradient
