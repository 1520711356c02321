"""A pipeline as the exporters see it: one module, with a flat list of tensors."""

import math
import re
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from covary._runtime.binding import prefixed_modules
from covary._runtime.registries import tensor_stores
from covary.deploy.branches import Answers, answering

# Operations that take a tensor wherever they take a number, and those that fill a tensor with their last argument.
_ARITHMETIC = {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "rdiv", "truediv", "rtruediv", "pow", "where"}
_ARITHMETIC |= {"clamp", "clip", "clamp_min", "clamp_max", "lt", "le", "gt", "ge", "eq", "ne"}
_ARITHMETIC |= {"rpow", "mod", "remainder", "fmod", "lerp", "masked_fill", "fill", "iadd", "isub", "imul", "itruediv"}
_FILLS = {"new_full", "full_like"}


class Flat(torch.nn.Module):
    """Owns the pipeline's tensors and none of its modules.

    So a file names no class of the user's, its unread tensors can be left out, and an exporter does not mind
    modules that are shared or that call their parents.

    Args:
        pipeline: Conditioned and trimmed.
        answers: Those of the reads in the user's code, which an exporter's tensors cannot give.
        rounds_numbers: Whether the exporter rounds Python floats to float32, so that they must become tensors.
    """

    def __init__(self, pipeline: torch.nn.Module, answers: Answers, rounds_numbers: bool) -> None:
        super().__init__()

        def predict(inputs: Sequence[Tensor]) -> Any:
            with _NumbersAsTensors() if rounds_numbers else nullcontext(), answering(answers, inputs):
                return pipeline(*inputs)

        self.predict = predict
        slots: list[tuple[dict[str, Any], str, str]] = []
        names: dict[int, str] = {}
        for path, module in prefixed_modules(pipeline):
            label = re.sub(r"\W+", "_", re.sub(r"^members\.(0\.)?", "", path), flags=re.ASCII)
            if isinstance(module, torch.jit.ScriptModule):  # a trace can call only those that it owns
                self.add_module(f"script_{label}", module)
                continue
            for store in tensor_stores(module):
                for key, tensor in [(key, value) for key, value in store.items() if isinstance(value, Tensor)]:
                    if id(tensor) not in names:
                        name = re.sub(r"\W+", "_", f"gp_{label}{key}", flags=re.ASCII)
                        names[id(tensor)] = name + f"_{len(names)}" * hasattr(self, name)
                        self.register_buffer(names[id(tensor)], tensor.detach())
                    slots.append((store, key, names[id(tensor)]))
        self.slots = lambda: slots  # in a closure, where the exporters do not look
        self.train(False)

    def forward(self, x: Tensor, second: Tensor | None = None, third: Tensor | None = None, *others: Tensor) -> Any:
        inputs = [tensor for tensor in (x, second, third, *others) if tensor is not None]
        before = [(store, key, store[key]) for store, key, _ in self.slots()]
        try:
            for store, key, name in self.slots():
                if name in self._buffers:
                    store[key] = getattr(self, name)
            return self.predict(inputs)
        finally:
            for store, key, tensor in before:
                store[key] = tensor


class _NumbersAsTensors(TorchFunctionMode):
    """Turns a Python float such as 273.15 into a tensor where it meets a float64 one, to keep its precision."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        like = next((x for x in args if isinstance(x, Tensor) and x.dtype == torch.float64), None)
        if like is None or not any(map(_is_rounded, (*args, *kwargs.values()))):
            return func(*args, **kwargs)
        if name in _FILLS and not kwargs:
            return func(*args[:-1], 1.0) * like.new_tensor(args[-1])
        if name in _ARITHMETIC and "alpha" not in kwargs:

            def exact(value: Any) -> Any:
                return like.new_tensor(value) if isinstance(value, int | float) else value

            args, kwargs = [exact(value) for value in args], {key: exact(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)


def _is_rounded(value: Any) -> bool:
    with np.errstate(over="ignore"):
        return isinstance(value, int | float) and math.isfinite(value) and float(np.float32(value)) != value
