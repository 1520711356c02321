"""linear_operator's names for building a covariance by hand. Each makes one of covary's own lazy matrices.

Every result is a `LinearOperator`. Wherever a matrix is an argument, it may be a tensor or lazy.

Examples:
    >>> import torch
    >>> from covary.operators import DiagLinearOperator, RootLinearOperator
    >>> low_rank_plus_noise = RootLinearOperator(torch.ones(2, 1)) + DiagLinearOperator(torch.ones(2))
    >>> low_rank_plus_noise.to_dense().tolist()
    [[2.0, 1.0], [1.0, 2.0]]
"""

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
    """Evaluate a lazy matrix.

    Args:
        obj: A lazy matrix ``[..., n, m]``, or a tensor, which is returned as it is.

    Returns:
        A tensor ``[..., n, m]``.
    """
    return obj.to_dense()


def KroneckerProductLinearOperator(first: Any, *others: Any) -> Covariance:
    """The Kronecker product ``first ⊗ others[0] ⊗ ...``.

    Args:
        first: ``[..., n, m]``. It stays lazy.
        *others: Square matrices, of sizes whose product is t. They are evaluated.

    Returns:
        A lazy matrix ``[..., n t, m t]``.
    """
    product = as_covariance(first)
    for other in map(as_covariance, others):
        other.require_square("Each factor after the first")
        product = Kronecker(product, TaskBlock(other.to_dense()))
    return product


def _blocks(base_linear_op: Any, block_dim: int) -> Covariance:
    """The matrices, with ``block_dim`` moved to dimension -3."""
    blocks = as_covariance(base_linear_op)
    if blocks.dim() < 3:
        raise ShapeError(f"Blocks need a batch dimension, but these have shape {tuple(blocks.shape)}.")
    order = list(range(blocks.dim()))
    order.insert(len(order) - 3, order.pop(block_dim))
    return blocks.permute(order)


def BlockInterleavedLinearOperator(base_linear_op: Any, block_dim: int = -3) -> Covariance:
    """A block-diagonal matrix, reordered so that row i of block a is row ``i * t + a``.

    Args:
        base_linear_op: The matrices ``[..., t, n, m]``.
        block_dim: The batch dimension that holds the t matrices.

    Returns:
        A lazy matrix ``[..., n t, m t]``.
    """
    blocks = _blocks(base_linear_op, block_dim)
    return Kronecker.independent(blocks, blocks.zero_scalar().expand(blocks.shape[-3]))


def BlockDiagLinearOperator(base_linear_op: Any, block_dim: int = -3) -> Covariance:
    """The block-diagonal matrix of t matrices.

    Args:
        base_linear_op: The matrices ``[..., t, n, m]``.
        block_dim: The batch dimension that holds the t matrices.

    Returns:
        A lazy matrix ``[..., t n, t m]``.
    """
    blocks = _blocks(base_linear_op, block_dim)
    count, *sizes = blocks.shape[-3:]
    rows, columns = (torch.arange(size * count, device=blocks.device).view(size, count).T.flatten() for size in sizes)
    return BlockInterleavedLinearOperator(blocks).submatrix(rows, columns)


def SumBatchLinearOperator(base_linear_op: Any, block_dim: int = -3) -> Covariance:
    """The sum of the matrices along one batch dimension.

    Args:
        base_linear_op: The matrices ``[..., t, n, m]``.
        block_dim: The batch dimension that holds the t matrices.

    Returns:
        A lazy matrix ``[..., n, m]``.
    """
    return _blocks(base_linear_op, block_dim).sum(-3)


def BatchRepeatLinearOperator(base_linear_op: Any, batch_repeat: Sequence[int] = (1,)) -> Covariance:
    """A batch of matrices, repeated as by ``Tensor.repeat``.

    Args:
        base_linear_op: The matrices ``[..., n, m]``.
        batch_repeat: The number of repetitions along each batch dimension.

    Returns:
        A lazy matrix whose batch shape is multiplied by ``batch_repeat``.
    """
    return as_covariance(base_linear_op).repeat(*batch_repeat, 1, 1)


def ConstantDiagLinearOperator(diag_values: Tensor, diag_shape: int) -> Covariance:
    """``c I``.

    Args:
        diag_values: ``c [..., 1]``.
        diag_shape: The size n.

    Returns:
        A lazy matrix ``[..., n, n]``.
    """
    return Diagonal(diag_values.expand(*diag_values.shape[:-1], diag_shape))


def IdentityLinearOperator(
    diag_shape: int, batch_shape: Sequence[int] = (), dtype: torch.dtype | None = torch.float32, device: Any = None
) -> Covariance:
    """The identity matrix.

    Args:
        diag_shape: The size n.
        batch_shape: The leading dimensions.
        dtype: The dtype of the entries.
        device: The device of the entries.

    Returns:
        A lazy matrix ``[*batch_shape, n, n]``.
    """
    return Diagonal(torch.ones((*batch_shape, diag_shape), dtype=dtype, device=device))


def ZeroLinearOperator(*sizes: int, dtype: torch.dtype | None = None, device: Any = None) -> Covariance:
    """A matrix of zeros.

    Args:
        *sizes: Its shape ``[..., n, m]``.
        dtype: The dtype of the entries.
        device: The device of the entries.

    Returns:
        A lazy matrix of that shape.
    """
    *batch, rows, columns = sizes
    return Zero(*(torch.zeros((*batch, size, 1), dtype=dtype, device=device) for size in (rows, columns)))


def TriangularLinearOperator(tensor: Any, upper: bool = False) -> Covariance:
    """A matrix that is known to be triangular, so that ``solve`` substitutes and does not factorize.

    Args:
        tensor: ``[..., n, n]``.
        upper: Whether it is upper triangular.

    Returns:
        A lazy matrix ``[..., n, n]``.
    """
    return Triangular(tensor.to_dense(), upper)


def CholLinearOperator(chol: Any, upper: bool = False) -> Covariance:
    """A matrix given by its Cholesky factor: ``L L^T``, or ``U^T U``.

    Args:
        chol: The factor ``[..., n, n]``.
        upper: Whether it is the upper factor U.

    Returns:
        A lazy matrix ``[..., n, n]``.
    """
    return Root(chol.transpose(-1, -2) if upper else chol)


def ToeplitzLinearOperator(column: Tensor) -> Covariance:
    """The symmetric Toeplitz matrix with entries ``column[..., |i - j|]``.

    Args:
        column: Its first column ``[..., n]``.

    Returns:
        A lazy matrix ``[..., n, n]``, which stores all its entries.
    """
    position = torch.arange(column.shape[-1], device=column.device)
    return Dense(column[..., (position.unsqueeze(-1) - position).abs()])


def MatmulLinearOperator(left_linear_op: Any, right_linear_op: Any) -> Covariance:
    """The matrix product ``A B``. The factors are evaluated, and their product is not.

    Args:
        left_linear_op: ``A [..., n, k]``.
        right_linear_op: ``B [..., k, m]``.

    Returns:
        A lazy matrix ``[..., n, m]``.
    """
    left, right = left_linear_op.to_dense(), right_linear_op.to_dense()
    if not capturing() and left.shape[-1] != right.shape[-2]:
        raise ShapeError(f"Matrices of shapes {tuple(left.shape)} and {tuple(right.shape)} cannot be multiplied.")
    return Formula(Pairs.inner, left, right.transpose(-1, -2))


def MulLinearOperator(left_linear_op: Any, right_linear_op: Any) -> Covariance:
    """The elementwise product of two matrices.

    Args:
        left_linear_op: ``[..., n, m]``.
        right_linear_op: ``[..., n, m]``.

    Returns:
        A lazy matrix ``[..., n, m]``.
    """
    return as_covariance(left_linear_op) * right_linear_op


def ConstantMulLinearOperator(base_linear_op: Any, constant: Tensor | float) -> Covariance:
    """``c A``.

    Args:
        base_linear_op: ``A [..., n, m]``.
        constant: A number, or ``c [...]`` with one for each matrix of the batch.

    Returns:
        A lazy matrix ``[..., n, m]``.
    """
    return as_covariance(base_linear_op) * (constant[..., None, None] if getattr(constant, "ndim", 0) else constant)  # type: ignore[index]


def SumLinearOperator(*linear_ops: Any, **kwargs: Any) -> Covariance:
    """The sum of matrices. Solvers recognize a Kronecker product or a low-rank matrix plus a diagonal by themselves.

    Args:
        *linear_ops: The terms ``[..., n, m]``.
        **kwargs: Unused.

    Returns:
        A lazy matrix ``[..., n, m]``.
    """
    return reduce(Covariance.add, map(as_covariance, linear_ops))


AddedDiagLinearOperator = KroneckerProductAddedDiagLinearOperator = SumLinearOperator
LowRankRootAddedDiagLinearOperator = PsdSumLinearOperator = SumKroneckerLinearOperator = SumLinearOperator
KroneckerProductDiagLinearOperator = KroneckerProductLinearOperator


def MaskedLinearOperator(base: Any, row_mask: Tensor, col_mask: Tensor) -> Covariance:
    """The submatrix at the rows and columns whose mask is true.

    Args:
        base: ``[..., n, m]``.
        row_mask: Booleans ``[n]``.
        col_mask: Booleans ``[m]``.

    Returns:
        A lazy matrix with a row and a column for each true entry.
    """
    return as_covariance(base).submatrix(row_mask.nonzero().squeeze(-1), col_mask.nonzero().squeeze(-1))


def cat(inputs: Sequence[Any], dim: int = 0, output_device: Any = None) -> Any:
    """``torch.cat`` of matrices, which are evaluated.

    Args:
        inputs: The matrices. Their shapes agree except along ``dim``.
        dim: The dimension to join along.
        output_device: Where to put the result. By default, with the inputs.

    Returns:
        A tensor if all the inputs are tensors, and otherwise a lazy matrix.
    """
    joined = torch.cat([part.to_dense() for part in inputs], dim)
    joined = joined if output_device is None else joined.to(output_device)
    return joined if all(isinstance(part, Tensor) for part in inputs) else Dense(joined)


def CatLinearOperator(*linear_ops: Any, dim: int = 0, output_device: Any = None) -> Covariance:
    """`cat`, with a result that is always lazy.

    Args:
        *linear_ops: The matrices. Their shapes agree except along ``dim``.
        dim: The dimension to join along.
        output_device: Where to put the result. By default, with the inputs.

    Returns:
        A lazy matrix.
    """
    return as_covariance(cat(linear_ops, dim, output_device))
