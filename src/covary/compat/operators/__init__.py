"""linear_operator's classes, for building a covariance by hand.

Wherever a matrix is an argument, it may be a tensor or lazy.

Examples:
    >>> import torch
    >>> from covary.operators import DiagLinearOperator, RootLinearOperator
    >>> low_rank_plus_noise = RootLinearOperator(torch.ones(2, 1)) + DiagLinearOperator(torch.ones(2))
    >>> low_rank_plus_noise.to_dense().tolist()
    [[2.0, 1.0], [1.0, 2.0]]
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from covary.compat.operators.base import LinearOperator
from covary.compat.operators.kinds import (
    BatchRepeatLinearOperator,
    BlockDiagLinearOperator,
    BlockInterleavedLinearOperator,
    BlockLinearOperator,
    CatLinearOperator,
    CholLinearOperator,
    ConstantDiagLinearOperator,
    ConstantMulLinearOperator,
    DenseLinearOperator,
    DiagLinearOperator,
    IdentityLinearOperator,
    InterpolatedLinearOperator,
    KroneckerProductDiagLinearOperator,
    KroneckerProductLinearOperator,
    MaskedLinearOperator,
    MatmulLinearOperator,
    MulLinearOperator,
    RootLinearOperator,
    SumBatchLinearOperator,
    SumLinearOperator,
    ToeplitzLinearOperator,
    TriangularLinearOperator,
    ZeroLinearOperator,
)
from covary.covariance import Covariance, as_covariance

__all__ = [
    "AddedDiagLinearOperator",
    "BatchRepeatLinearOperator",
    "BlockDiagLinearOperator",
    "BlockInterleavedLinearOperator",
    "BlockLinearOperator",
    "CatLinearOperator",
    "CholLinearOperator",
    "ConstantDiagLinearOperator",
    "ConstantMulLinearOperator",
    "DenseLinearOperator",
    "DiagLinearOperator",
    "IdentityLinearOperator",
    "InterpolatedLinearOperator",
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

AddedDiagLinearOperator = KroneckerProductAddedDiagLinearOperator = SumLinearOperator
LowRankRootAddedDiagLinearOperator = PsdSumLinearOperator = SumKroneckerLinearOperator = SumLinearOperator
LowRankRootLinearOperator = RootLinearOperator


def to_linear_operator(matrix: Any) -> Covariance:
    """A lazy matrix from ``matrix [..., n, m]``: a tensor, or anything else with ``to_dense()``."""
    return matrix if isinstance(matrix, Covariance) else DenseLinearOperator(as_covariance(matrix).to_dense())


def to_dense(obj: Any) -> Tensor:
    """Evaluate a lazy matrix.

    Args:
        obj: A lazy matrix ``[..., n, m]``, or a tensor, which is returned as it is.

    Returns:
        A tensor ``[..., n, m]``.
    """
    return obj.to_dense()


def cat(inputs: Sequence[Any], dim: int = 0, output_device: Any = None) -> Any:
    """``torch.cat`` of matrices, which are evaluated.

    Args:
        inputs: The matrices. Their shapes agree except along ``dim``.
        dim: The dimension to join along.
        output_device: Where to put the result. By default, with the inputs.

    Returns:
        A tensor if all the inputs are tensors, and otherwise a lazy matrix.
    """
    joined = CatLinearOperator(*inputs, dim=dim, output_device=output_device)
    return joined.to_dense() if all(isinstance(part, Tensor) for part in inputs) else joined
