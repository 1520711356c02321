"""Whether two kernels read the same input column by construction. Equal values prove nothing about other points."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from covary._runtime.capture import needs_plain_autograd

_SOURCES = WeakTensorKeyDictionary()


def select_columns(points: Tensor, columns: Tensor) -> Tensor:
    """``points[..., columns]``. A single column is remembered as a copy of its source."""
    selected = points[..., columns]
    if not (torch.compiler.is_compiling() or needs_plain_autograd()) and len(columns) == 1:
        _SOURCES[selected] = points, columns
    return selected


def is_same_feature(first: Tensor, second: Tensor) -> bool:
    """Whether two ``[..., n, 1]`` tensors are, or were selected from, the same memory."""
    return first is second or _location(first) == _location(second)


def _location(feature: Tensor) -> tuple[int, torch.Size, tuple[int, ...]]:
    while feature in _SOURCES:
        feature, column = _SOURCES[feature]
        if feature.shape[-1] > 1:
            feature = feature.narrow(-1, int(column), 1)
    return feature.data_ptr(), feature.shape, feature.stride()[:-1]
