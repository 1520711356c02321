"""Solving the small systems of nearest neighbors, in a form that reaches every export format."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.capture import capturing, transforming
from covary._runtime.tensors import feature_count
from covary.linalg import ClosedForm


def solved(matrix: Tensor, column: Tensor) -> Tensor:
    """``matrix^-1 column`` for a positive definite ``[..., k, k]`` and ``[..., k, 1]``."""
    if not capturing():
        return _by_factor(matrix, column) if transforming() else _Solve.apply(None, matrix, column)
    # Gauss-Jordan elimination, unrolled. Each step moves its pivot's row to the end, and drops its column.
    work = torch.cat([matrix, column], -1)
    for _ in range(feature_count(matrix)):
        row = work[..., :1, 1:] / work[..., :1, :1]
        work = torch.cat([work[..., 1:, 1:] - work[..., 1:, :1] * row, row], -2)
    return work


def _by_factor(matrix: Tensor, column: Tensor) -> Tensor:
    return linalg.solve_factored(linalg.cholesky(matrix), column)


class _Solve(ClosedForm):
    """Its gradient costs k^2, and that of a factorization k^3."""

    @staticmethod
    def reference(fixed: None, matrix: Tensor, column: Tensor) -> Tensor:
        return _by_factor(matrix, column)

    @staticmethod
    def forward(ctx: Any, fixed: None, matrix: Tensor, column: Tensor) -> Tensor:
        factor = linalg.cholesky(matrix)
        result = linalg.solve_factored(factor, column)
        ctx.save_for_backward(factor, result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]) -> Any:
        factor, result = saved
        of_column = linalg.solve_factored(factor, upstream)
        return -of_column * result.mT, of_column
