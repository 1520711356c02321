"""A predictor as the exporters see it: one module, with a flat list of tensors."""

import re
from typing import Any

import torch
from torch import Tensor

from covary._binding import walk


class Flat(torch.nn.Module):
    """Owns the predictor's tensors and none of its modules.

    So a file names no class of the user's, its unread tensors can be left out, and an exporter does not mind
    modules that are shared or that call their parents.

    Args:
        widened: Whether to take and return float32, around a predictor in float64.
    """

    def __init__(self, predictor: torch.nn.Module, widened: bool) -> None:
        super().__init__()
        self.predict, self.widened = lambda inputs: predictor(*inputs), widened
        slots: list[tuple[dict[str, Any], str, str]] = []
        names: dict[int, str] = {}
        for path, module in walk(predictor):
            label = re.sub(r"\W+", "_", re.sub(r"^_members\.(0\.)?", "", path), flags=re.ASCII)
            if isinstance(module, torch.jit.ScriptModule):  # a trace can call only those that it owns
                self.add_module(f"script_{label}", module)
                continue
            for store in (module._parameters, module._buffers, vars(module)):
                for key, tensor in [item for item in store.items() if isinstance(item[1], Tensor)]:
                    if id(tensor) not in names:
                        name = re.sub(r"\W+", "_", f"gp_{label}{key}", flags=re.ASCII)
                        names[id(tensor)] = name + f"_{len(names)}" * hasattr(self, name)
                        self.register_buffer(names[id(tensor)], tensor.detach())
                    slots.append((store, key, names[id(tensor)]))
        self.slots = lambda: slots  # out of the exporters' sight
        self.train(False)

    def forward(self, x: Tensor, second: Tensor | None = None, third: Tensor | None = None, *others: Tensor) -> Any:
        inputs = [tensor for tensor in (x, second, third, *others) if tensor is not None]
        if self.widened:
            inputs = [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]
        before = [(store, key, store[key]) for store, key, _ in self.slots()]
        try:
            for store, key, name in self.slots():
                if name in self._buffers:
                    store[key] = getattr(self, name)
            result = self.predict(inputs)
        finally:
            for store, key, tensor in before:
                store[key] = tensor
        if not self.widened:
            return result
        return result.float() if isinstance(result, Tensor) else tuple(output.float() for output in result)
