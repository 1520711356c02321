"""linear_operator's names for building a covariance by hand. Each makes one of covary's own nodes."""

from typing import Any

from torch import Tensor

from covary.covariance import Covariance, Dense, Diagonal, Root, as_covariance

__all__ = [
    "DenseLinearOperator",
    "DiagLinearOperator",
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
