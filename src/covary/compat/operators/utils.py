"""What dependants take from ``linear_operator.utils``, besides what GPyTorch's ``utils`` has too."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covary.compat.operators.kinds import ToeplitzLinearOperator
from covary.compat.settings import cg_tolerance, max_cg_iterations
from covary.errors import NumericalWarning


class PerformanceWarning(RuntimeWarning):
    """For warning filters. covary never issues it."""


def sym_toeplitz(toeplitz_column: Tensor) -> Tensor:
    """The symmetric Toeplitz matrix ``[..., n, n]`` with this first column."""
    return ToeplitzLinearOperator(toeplitz_column).to_dense()


def linear_cg(
    matmul_closure: Any,
    rhs: Tensor,
    *,
    tolerance: float | None = None,
    max_iter: int | None = None,
    initial_guess: Tensor | None = None,
    preconditioner: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """``A^-1 rhs`` by conjugate gradients (Hestenes and Stiefel 1952). It warns if they do not converge.

    Args:
        matmul_closure: The positive definite A, or a function that multiplies ``[..., n, k]`` by it.
        rhs: ``[..., n, k]`` or ``[n]``.
        tolerance: The relative residual to stop at. By default `cg_tolerance` if that is set, and else rounding.
        max_iter: The most iterations, by default `max_cg_iterations`.
        initial_guess: Where to start, in the shape of ``rhs``.
        preconditioner: A function that multiplies by an approximation of ``A^-1``.
    """
    times, columns = getattr(matmul_closure, "matmul", matmul_closure), rhs[:, None] if rhs.dim() == 1 else rhs
    if tolerance is None:
        tolerance = torch.finfo(rhs.dtype).eps ** 0.6 if cg_tolerance.is_default() else cg_tolerance.value()
    solution = torch.zeros_like(columns) if initial_guess is None else initial_guess.reshape(columns.shape)
    residual, direction, before = columns - times(solution), torch.zeros_like(solution), columns.new_ones(())
    for _ in range(max_cg_iterations.value() if max_iter is None else max_iter):
        if (residual.norm(dim=-2) <= tolerance * columns.norm(dim=-2)).all():
            break
        smoothed = residual if preconditioner is None else preconditioner(residual)
        size = (residual * smoothed).sum(-2, keepdim=True)
        direction, before = smoothed + size / before * direction, torch.where(size == 0, 1, size)
        product = times(direction)
        step = size / torch.where(size == 0, 1, (direction * product).sum(-2, keepdim=True))
        solution, residual = solution + step * direction, residual - step * product
    else:
        warnings.warn("Conjugate gradients did not converge. Raise max_iter.", NumericalWarning, stacklevel=2)
    return solution.squeeze(-1) if rhs.dim() == 1 else solution
