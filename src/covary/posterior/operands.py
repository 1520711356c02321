"""Finding and replacing the tensors that a user's code reads, wherever it keeps them: a closure, a list, a global."""

import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_CONSTRUCTORS = torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor
_SMALL_TABLE = 4  # fewer numbers are constants that every row reads


class RecordOperands(TorchFunctionMode):
    """Collects the tensors that operations in its block read, other than the results of those operations."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: dict[int, Tensor] = {}
        self._results: dict[int, Tensor] = {}  # kept alive, so that no id is used twice

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        for tensor in _tensors(*args, *(kwargs or {}).values()):
            if id(tensor) in self._results or id(tensor) in self.operands:
                continue
            # Other tensors that the library reads are its own: scratch space, or an inner model's cache.
            if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter) or not _is_library(sys._getframe(1)):
                self.operands[id(tensor)] = tensor
        result = func(*args, **(kwargs or {}))
        is_table = func in _CONSTRUCTORS and result.numel() > _SMALL_TABLE and not _tensors(args[-1:])
        if is_table and not _is_library(sys._getframe(1)):  # the user keeps it as a list, an array or a frame
            self.operands[id(result)] = result
        self._results.update((id(tensor), tensor) for tensor in _tensors(result))
        return result


class ReplaceOperands(TorchFunctionMode):
    """Makes operations in its block read another tensor in the place of each whose ``id`` is a key."""

    def __init__(self, replacements: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if any(id(tensor) in self._replacements for tensor in _tensors(*args, *(kwargs or {}).values())):
            args, kwargs = tree_map_only(Tensor, lambda old: self._replacements.get(id(old), old), (args, kwargs))
        return func(*args, **(kwargs or {}))


def _tensors(*values: Any) -> list[Tensor]:
    nested = [leaf for value in values if isinstance(value, (tuple, list)) for leaf in tree_leaves(list(value))]
    return [value for value in (*values, *nested) if isinstance(value, Tensor)]


def _is_library(frame: FrameType | None) -> bool:
    """Whether the nearest caller outside torch is covary."""
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "torch" and frame.f_code.co_name != "__torch_function__":
            return package == "covary"
        frame = frame.f_back
    return False
