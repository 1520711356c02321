"""linear_operator's names for building a covariance by hand. Each makes one of covary's own nodes."""

from typing import Any

import torch
from torch import Tensor

from covary.covariance import Covariance, Dense, Diagonal, Root, as_covariance
from covary.covariance.tasks import Kronecker, TaskBlock
from covary.errors import ShapeError

__all__ = [
    "BlockDiagLinearOperator",
    "DenseLinearOperator",
    "DiagLinearOperator",
    "KroneckerProductLinearOperator",
    "LinearOperator",
    "RootLinearOperator",
    "to_dense",
    "to_linear_operator",
]

LinearOperator = Covariance
DenseLinearOperator = Dense
DiagLinearOperator = Diagonal
RootLinearOperator = Root
to_linear_operator = as_covariance


def to_dense(obj: Any) -> Tensor:
    """The tensor that a lazy matrix stands for. A tensor is returned as it is."""
    return obj.to_dense()


def KroneckerProductLinearOperator(first: Any, *others: Any) -> Covariance:
    """``first ⊗ others[0] ⊗ ...``. The first factor stays lazy; the others are evaluated, and must be square."""
    product = as_covariance(first)
    for other in map(as_covariance, others):
        other._require_square("Each factor after the first")
        product = Kronecker(product, TaskBlock(other.to_dense()))
    return product


def BlockDiagLinearOperator(base_linear_op: Any, block_dim: int = -3) -> Covariance:
    """The matrices along one batch dimension, as the diagonal blocks of one."""
    blocks = as_covariance(base_linear_op)
    if blocks.dim() < 3:
        raise ShapeError(f"Blocks need a batch dimension, but these have shape {tuple(blocks.shape)}.")
    order = list(range(blocks.dim()))
    order.insert(-2, order.pop(block_dim))
    blocks = blocks.permute(order)
    count, *sizes = blocks.shape[-3:]
    rows, columns = (torch.arange(size * count, device=blocks.device).view(size, count).T.flatten() for size in sizes)
    return Kronecker.independent(blocks, blocks._like().expand(count))._take(rows, columns)
