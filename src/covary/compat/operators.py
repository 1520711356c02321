"""linear_operator's names for building a covariance by hand. Each makes one of covary's own nodes."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from covary._runtime.capture import capturing
from covary.covariance import Covariance, Dense, Diagonal, Formula, Pairs, Root, Triangular, Zero, as_covariance
from covary.covariance.tasks import Kronecker, TaskBlock
from covary.errors import ShapeError

__all__ = [
    "AddedDiagLinearOperator",
    "BatchRepeatLinearOperator",
    "BlockDiagLinearOperator",
    "BlockInterleavedLinearOperator",
    "CatLinearOperator",
    "CholLinearOperator",
    "ConstantDiagLinearOperator",
    "ConstantMulLinearOperator",
    "DenseLinearOperator",
    "DiagLinearOperator",
    "IdentityLinearOperator",
    "KroneckerProductAddedDiagLinearOperator",
    "KroneckerProductDiagLinearOperator",
    "KroneckerProductLinearOperator",
    "LinearOperator",
    "LowRankRootAddedDiagLinearOperator",
    "LowRankRootLinearOperator",
    "MaskedLinearOperator",
    "MatmulLinearOperator",
    "MulLinearOperator",
    "PsdSumLinearOperator",
    "RootLinearOperator",
    "SumBatchLinearOperator",
    "SumKroneckerLinearOperator",
    "SumLinearOperator",
    "ToeplitzLinearOperator",
    "TriangularLinearOperator",
    "ZeroLinearOperator",
    "cat",
    "to_dense",
    "to_linear_operator",
]

LinearOperator = Covariance
DenseLinearOperator = Dense
DiagLinearOperator = Diagonal
RootLinearOperator = LowRankRootLinearOperator = Root
to_linear_operator = as_covariance


def to_dense(obj: Any) -> Tensor:
    """The tensor that a lazy matrix stands for. A tensor is returned as it is."""
    return obj.to_dense()


def KroneckerProductLinearOperator(first: Any, *others: Any) -> Covariance:
    """``first ⊗ others[0] ⊗ ...``. The first factor stays lazy; the others are evaluated, and must be square."""
    product = as_covariance(first)
    for other in map(as_covariance, others):
        other.require_square("Each factor after the first")
        product = Kronecker(product, TaskBlock(other.to_dense()))
    return product


def _blocks(base_linear_op: Any, block_dim: int) -> Covariance:
    blocks = as_covariance(base_linear_op)
    if blocks.dim() < 3:
        raise ShapeError(f"Blocks need a batch dimension, but these have shape {tuple(blocks.shape)}.")
    order = list(range(blocks.dim()))
    order.insert(len(order) - 3, order.pop(block_dim))
    return blocks.permute(order)


def BlockInterleavedLinearOperator(base_linear_op: Any, block_dim: int = -3) -> Covariance:
    """The t matrices along one batch dimension as one, in which row i of block a is row ``i * t + a``."""
    blocks = _blocks(base_linear_op, block_dim)
    return Kronecker.independent(blocks, blocks.zero_scalar().expand(blocks.shape[-3]))


def BlockDiagLinearOperator(base_linear_op: Any, block_dim: int = -3) -> Covariance:
    """The matrices along one batch dimension, as the diagonal blocks of one."""
    blocks = _blocks(base_linear_op, block_dim)
    count, *sizes = blocks.shape[-3:]
    rows, columns = (torch.arange(size * count, device=blocks.device).view(size, count).T.flatten() for size in sizes)
    return BlockInterleavedLinearOperator(blocks).submatrix(rows, columns)


def SumBatchLinearOperator(base_linear_op: Any, block_dim: int = -3) -> Covariance:
    """The sum of the matrices along one batch dimension."""
    return _blocks(base_linear_op, block_dim).sum(-3)


def BatchRepeatLinearOperator(base_linear_op: Any, batch_repeat: Sequence[int] = (1,)) -> Covariance:
    """The batch, repeated as by ``Tensor.repeat``."""
    return as_covariance(base_linear_op).repeat(*batch_repeat, 1, 1)


def ConstantDiagLinearOperator(diag_values: Tensor, diag_shape: int) -> Covariance:
    """``diag_values [..., 1]`` times the identity."""
    return Diagonal(diag_values.expand(*diag_values.shape[:-1], diag_shape))


def IdentityLinearOperator(
    diag_shape: int, batch_shape: Sequence[int] = (), dtype: torch.dtype | None = torch.float32, device: Any = None
) -> Covariance:
    """The identity, ``[*batch_shape, diag_shape, diag_shape]``."""
    return Diagonal(torch.ones((*batch_shape, diag_shape), dtype=dtype, device=device))


def ZeroLinearOperator(*sizes: int, dtype: torch.dtype | None = None, device: Any = None) -> Covariance:
    """Zeros of shape ``sizes``."""
    *batch, rows, columns = sizes
    return Zero(*(torch.zeros((*batch, size, 1), dtype=dtype, device=device) for size in (rows, columns)))


def TriangularLinearOperator(tensor: Any, upper: bool = False) -> Covariance:
    """A matrix that is known to be triangular."""
    return Triangular(tensor.to_dense(), upper)


def CholLinearOperator(chol: Any, upper: bool = False) -> Covariance:
    """``L L^T`` for a lower factor, or ``U^T U`` for an upper one."""
    return Root(chol.transpose(-1, -2) if upper else chol)


def ToeplitzLinearOperator(column: Tensor) -> Covariance:
    """The symmetric matrix with entries ``column[..., |i - j|]``. It is evaluated."""
    position = torch.arange(column.shape[-1], device=column.device)
    return Dense(column[..., (position.unsqueeze(-1) - position).abs()])


def MatmulLinearOperator(left_linear_op: Any, right_linear_op: Any) -> Covariance:
    """``A B``. The factors are evaluated, and their product is not."""
    left, right = left_linear_op.to_dense(), right_linear_op.to_dense()
    if not capturing() and left.shape[-1] != right.shape[-2]:
        raise ShapeError(f"Matrices of shapes {tuple(left.shape)} and {tuple(right.shape)} cannot be multiplied.")
    return Formula(Pairs.inner, left, right.transpose(-1, -2))


def MulLinearOperator(left_linear_op: Any, right_linear_op: Any) -> Covariance:
    """The product, entry by entry."""
    return as_covariance(left_linear_op) * right_linear_op


def ConstantMulLinearOperator(base_linear_op: Any, constant: Tensor | float) -> Covariance:
    """Each member of the batch times its entry of ``constant [...]``."""
    return as_covariance(base_linear_op) * (constant[..., None, None] if getattr(constant, "ndim", 0) else constant)  # type: ignore[index]


def SumLinearOperator(*linear_ops: Any, **kwargs: Any) -> Covariance:
    """The sum. The solver finds out for itself whether it is a diagonal plus a Kronecker product or a low rank."""
    return reduce(Covariance.add, map(as_covariance, linear_ops))


AddedDiagLinearOperator = KroneckerProductAddedDiagLinearOperator = SumLinearOperator
LowRankRootAddedDiagLinearOperator = PsdSumLinearOperator = SumKroneckerLinearOperator = SumLinearOperator
KroneckerProductDiagLinearOperator = KroneckerProductLinearOperator


def MaskedLinearOperator(base: Any, row_mask: Tensor, col_mask: Tensor) -> Covariance:
    """The rows and columns at which the masks are true."""
    return as_covariance(base).submatrix(row_mask.nonzero().squeeze(-1), col_mask.nonzero().squeeze(-1))


def cat(inputs: Sequence[Any], dim: int = 0, output_device: Any = None) -> Any:
    """``torch.cat`` of the evaluated matrices: a lazy matrix, unless all were tensors."""
    joined = torch.cat([part.to_dense() for part in inputs], dim)
    joined = joined if output_device is None else joined.to(output_device)
    return joined if all(isinstance(part, Tensor) for part in inputs) else Dense(joined)


def CatLinearOperator(*linear_ops: Any, dim: int = 0, output_device: Any = None) -> Covariance:
    """`cat`, always as a lazy matrix."""
    return as_covariance(cat(linear_ops, dim, output_device))
