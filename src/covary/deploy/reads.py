"""Watching a prediction, to see which tensors and numbers it reads."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class _Watcher(TorchFunctionMode):
    """Collects the operands of each operation, and tracks which tensors derive from the inputs."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.following = {id(x): x for x in inputs}
        self.operands: dict[int, Tensor] = {}
        self.numbers: set[tuple[float, ...]] = set()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        result = func(*args, **kwargs or {})
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if made:
            plain = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, float | np.ndarray)]
            self.numbers.update(tuple(np.ravel(each).tolist()) for each in _grouped(plain))
            self.operands |= {id(tensor): tensor for tensor in tensors}
        if any(id(tensor) in self.following for tensor in tensors):
            changed = [*made, *(tensors[:1] if getattr(func, "__name__", "") == "__setitem__" else ())]
            self.following |= {id(tensor): tensor for tensor in changed}
        return result


def _grouped(plain: Sequence[Any]) -> list[Any]:
    """An operation's NumPy arrays, and its Python floats as one more, since those may be the entries of a row."""
    return [*(each for each in plain if isinstance(each, np.ndarray)), [each for each in plain if np.isscalar(each)]]


def operands_of(predict: Callable[..., Any], inputs: Sequence[Tensor], ignored: Sequence[Tensor]) -> list[Tensor]:
    """The tensors and plain numbers that a call computes with, but for what derives from ``inputs`` or ``ignored``."""
    with _Watcher([*inputs, *ignored]) as watcher:
        predict(*inputs)
    tensors = [tensor for key, tensor in watcher.operands.items() if key not in watcher.following]
    return [*tensors, *(torch.tensor(numbers, dtype=torch.float64, device="cpu") for numbers in watcher.numbers)]
