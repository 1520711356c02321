"""Solving with lower triangular factors, and inverting them. A trailing underscore means in place."""

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.tensors import identity_like
from covary._runtime.workspace import pooled_copy, pooled_matmul


def solve_lower(factor: Tensor, rhs: Tensor) -> Tensor:
    """``L^-1 B`` for ``L [..., n, n]`` and ``B [..., n, k]``."""
    return torch.linalg.solve_triangular(factor, rhs, upper=False)


def solve_factored(factor: Tensor, rhs: Tensor) -> Tensor:
    """``(L L^T)^-1 B``."""
    return torch.linalg.solve_triangular(factor.mT, solve_lower(factor, rhs), upper=True)


def invert_lower(factor: Tensor) -> Tensor:
    """``L^-1`` as a new tensor, differentiable."""
    return solve_lower(factor, identity_like(factor))


def _panels(matrix: Tensor) -> list[tuple[int, int]]:
    # Narrow panels waste less on the diagonal's zeros, and wide ones make quicker products.
    size, (narrowest, widest) = matrix.shape[-1], sizes.CPU_PANEL_RANGE
    step = min(max(size // 128 * 16, narrowest), widest) if matrix.is_cpu else sizes.block_side(widest, matrix.device)
    return [(start, min(start + step, size)) for start in range(0, size, step)]


def _suits_lapack(factor: Tensor, size: int) -> bool:
    """Whether it is no more work than one matrix of that size. LAPACK takes a batch one by one, at a loss."""
    return factor.is_cpu and 0 < factor.numel() * min(factor.shape[:-2].numel(), 4) <= size**2


def invert_lower_(factor: Tensor) -> Tensor:
    """Overwrite ``L`` with ``L^-1``, in n^3 / 3 operations that are nearly all matrix products.

    This is forward substitution on the identity, a panel of rows at a time. The solution takes the place of the
    columns of ``L`` that have been used up. A small matrix is quicker in one solve, for all its wasted operations.
    """
    if _suits_lapack(factor, sizes.LAPACK_MAX_SIZE // 2):
        # This is `invert_lower`, solved as its transpose so that the copy back runs along rows.
        return factor.copy_(torch.linalg.solve_triangular(factor.mT, identity_like(factor), upper=True).mT)
    for start, stop in _panels(factor):
        column = factor[..., start:, start:stop]
        used = pooled_copy(column)
        column.zero_().diagonal(dim1=-2, dim2=-1).fill_(1)
        pivot, below = used[..., : stop - start, :], used[..., stop - start :, :]
        solved = factor[..., start:stop, :stop]
        solved.copy_(solve_lower(pivot, solved))
        rest = factor[..., stop:, :stop]
        if rest.dim() == 2:
            rest.addmm_(below, solved, alpha=-1)
        else:
            rest.sub_(pooled_matmul(below, solved))
    return factor


def inverse_from_factor_(factor: Tensor, whole: bool) -> Tensor:
    """``(L L^T)^-1``, overwriting ``L``. Only the lower triangle is right, unless asked for ``whole``.

    LAPACK's own is the quicker for a small matrix. It is slow to mirror a large one.
    """
    if _suits_lapack(factor, sizes.LAPACK_MAX_SIZE):
        # The transpose is column-major, the one layout that LAPACK takes without a copy.
        return torch.cholesky_inverse(factor.mT, upper=True, out=factor.mT).mT
    invert_lower_(factor)
    for start, stop in _panels(factor):
        # L^-1 is zero above the diagonal, so the rows above this panel add nothing, and are free to overwrite.
        below = factor[..., start:, :stop]
        panel = factor[..., start:stop, :stop] = pooled_matmul(below[..., start:].mT, below)
        if whole:
            factor[..., :start, start:stop] = panel[..., :start].mT
    return factor
