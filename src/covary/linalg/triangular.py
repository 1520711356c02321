"""Work on lower triangular factors."""

import torch
from torch import Tensor

_PANEL = 192


def solve_lower(factor: Tensor, rhs: Tensor) -> Tensor:
    """``L^-1 B`` for ``L [..., n, n]`` and ``B [..., n, k]``."""
    return torch.linalg.solve_triangular(factor, rhs, upper=False)


def invert_lower_(factor: Tensor) -> Tensor:
    """Overwrite ``L`` with ``L^-1``, in n^3 / 3 operations that are nearly all matrix products.

    This is forward substitution on the identity, a panel of rows at a time. The solution takes the place of the
    columns of ``L`` that have been used up.
    """
    size = factor.shape[-1]
    for start in range(0, size, _PANEL):
        stop = min(start + _PANEL, size)
        column = factor[..., start:, start:stop]
        used = column.clone()
        column.zero_().diagonal(dim1=-2, dim2=-1).fill_(1)
        pivot, below = used[..., : stop - start, :], used[..., stop - start :, :]
        solved = factor[..., start:stop, :stop]
        solved.copy_(solve_lower(pivot, solved))
        rest = factor[..., stop:, :stop]
        if rest.dim() == 2:
            rest.addmm_(below, solved, alpha=-1)
        else:
            rest.sub_(below @ solved)
    return factor
