"""Watching a prediction: which tensors it reads, and whether it takes input values into Python, as no graph can."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from covary.deploy.user_code import is_library_module
from covary.errors import ExportError

_TO_PYTHON = {"__bool__", "__float__", "__int__", "__index__", "__array__", "item", "tolist", "numpy"}
_EXTREME, _MOST_TRIALS = 1e9, 16


class _Watcher(TorchFunctionMode):
    """Tracks which tensors derive from the inputs, and where the user's code converts one to a Python value.

    The ``altered``-th such conversion is answered with ``value``, to see whether the result depends on it.
    """

    def __init__(self, inputs: Sequence[Tensor], altered: int = -1, value: float = 0.0) -> None:
        super().__init__()
        self.following, self.altered, self.value = {id(x): x for x in inputs}, altered, value
        self.operands: dict[int, Tensor] = {}
        self.numbers: set[tuple[float, ...]] = set()
        self.reads: list[str] = []
        self.steps = 0

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        follows, name = any(id(tensor) in self.following for tensor in tensors), getattr(func, "__name__", "")
        if follows and name in _TO_PYTHON:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_code.co_name in ("handle_torch_function", "__array__", "__torch_function__"):
                frame = frame.f_back
            if not is_library_module(frame.f_globals.get("__name__", "")):
                if len(self.reads) == self.altered:
                    other = args[0] == 0 if name == "__bool__" else torch.full_like(args[0], self.value)
                    args = (other, *args[1:])
                self.reads.append(f"{frame.f_code.co_name}, line {frame.f_lineno}")
        result = func(*args, **kwargs or {})
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if made:
            plain = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, float | np.ndarray)]
            self.numbers.update(tuple(np.ravel(each).tolist()) for each in _grouped(plain))
            self.operands |= {id(tensor): tensor for tensor in tensors}
        if follows:
            changed = [*made, *(tensors[:1] if name == "__setitem__" else ())]
            self.following |= {id(tensor): tensor for tensor in changed}
            self.steps += any(tensor.numel() > 1 for tensor in changed)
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


def require_one_path(predict: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
    """Refuse code that takes a value of its inputs into Python, and then computes something that depends on it.

    Each such read is tried with other answers. One that changes nothing, or that raises, only logs or checks.
    """

    def run(altered: int = -1, value: float = 0.0) -> tuple[_Watcher, list[Tensor]]:
        points = [x.clone() for x in inputs]
        with _Watcher(points, altered, value) as watcher:
            return watcher, tree_leaves(predict(*points))

    if not run()[0].reads:
        return
    usual, expected = run()  # after anything that only a first call does
    for position, place in enumerate(usual.reads[:_MOST_TRIALS]):
        for value in (_EXTREME, -_EXTREME):
            try:
                watcher, found = run(position, value)
            except Exception:
                continue
            if watcher.steps != usual.steps or not all(map(torch.equal, found, expected)):
                raise ExportError(
                    f"The model takes values of its inputs out of torch, in {place}: to branch on them, or into "
                    "NumPy or a Python number. A file would keep the values of one example.\n"
                    "Use torch.where for a branch, and torch's own operations for a scaler. covary.freeze serves "
                    "the model as it is."
                )
