"""Indexing a lazy matrix as a dense tensor would be indexed."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from covary.covariance.base import Covariance, Span

_ALL = slice(None)


def expand_index(key: Any, rank: int) -> list[Any]:
    """An index with its ellipsis and trailing dimensions written as slices, and lists and arrays as tensors."""
    parts = [_normalized(part) for part in (key if isinstance(key, tuple) else (key,))]
    unindexed = rank - sum(_dimensions_used(part) for part in parts)
    if unindexed < 0:
        raise IndexError(f"Too many indices for {rank} dimensions.")
    at = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    return [*parts[:at], *[_ALL] * unindexed, *parts[at + 1 :]]


def _normalized(part: Any) -> Any:
    if isinstance(part, np.integer):
        return int(part)
    if isinstance(part, Sequence | np.ndarray):
        return torch.as_tensor(part, dtype=None if len(part) else torch.long, device="cpu")
    return part


def _dimensions_used(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    return part.dim() if isinstance(part, Tensor) and part.dtype == torch.bool else 1


def index(matrix: Covariance, key: Any) -> Covariance | Tensor:
    """``matrix[key]``: lazy while rows and columns stay the last two dimensions, and a tensor otherwise."""
    parts = expand_index(key, matrix.dim())
    *batch, rows, columns = parts
    spans = _span(rows, matrix, -2), _span(columns, matrix, -1)
    # Several tensor indices are zipped together, which is no longer a choice of rows and columns.
    zipped = sum(isinstance(part, Tensor | bool) for part in parts) > 1
    if spans[0] is None or spans[1] is None or (zipped and any(isinstance(p, Tensor) for p in (rows, columns))):
        return matrix.to_dense()[key]
    block = matrix.submatrix(spans[0], spans[1])
    rest = (*batch, *(0 if isinstance(part, int) else _ALL for part in (rows, columns)))
    if isinstance(rows, int) or isinstance(columns, int):
        return block.to_dense()[rest]
    return (
        block
        if all(isinstance(part, slice) and part == _ALL for part in batch)
        else block.with_batch_op(itemgetter(rest))
    )


def _span(part: Any, matrix: Covariance, dim: int) -> Span | None:
    if isinstance(part, int) and not isinstance(part, bool):
        if not -matrix.shape[dim] <= part < matrix.shape[dim]:
            raise IndexError(f"Index {part} is out of range for a dimension of size {matrix.shape[dim]}.")
        return slice(part, part + 1 or None)
    return part if isinstance(part, slice) or (isinstance(part, Tensor) and part.dim() == 1) else None
