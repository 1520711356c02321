"""Roots other than the Cholesky factor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covary._runtime.checks import require_finite
from covary.errors import NotPSDError

_ADVICE = "Check the kernel, its parameters and its inputs."


def pivoted_cholesky(
    diagonal: Tensor, column: Callable[[Tensor], Tensor], rank: int, tolerance: float
) -> tuple[Tensor, Tensor]:
    """The greedy factor ``[..., n, r]`` of a matrix, and the order ``[..., n]`` in which it takes the rows.

    ``column`` gives each member's column ``[..., n, 1]`` at positions ``[..., 1]``.
    """
    require_finite({"The covariance matrix": diagonal}, _ADVICE)
    size, largest = diagonal.shape[-1], diagonal.amax(-1, keepdim=True)
    order = torch.arange(size, device=diagonal.device).expand_as(diagonal)
    root = diagonal.unsqueeze(-1)[..., :0]
    for step in range(min(rank, size)):
        place = diagonal.gather(-1, order[..., step:]).argmax(-1, keepdim=True) + step
        pivot = order.gather(-1, place)
        order = order.scatter(-1, place, order[..., step, None]).scatter(-1, torch.full_like(place, step), pivot)
        rest = (column(pivot) - root @ root.take_along_dim(pivot.unsqueeze(-1), -2).mT).squeeze(-1)
        # A member of the batch may have run out before the others, and has only rounding errors left.
        height = rest.gather(-1, pivot)
        exhausted = height <= torch.finfo(rest.dtype).eps * largest
        new = rest.masked_fill(exhausted, 0) / height.masked_fill(exhausted, 1).sqrt()
        root, diagonal = torch.cat([root, new.unsqueeze(-1)], -1), diagonal - new.square()
        if (diagonal.abs().sum(-1, keepdim=True) <= tolerance * largest).all():
            break
    return root, order


def inverse_square_root(matrix: Tensor) -> Tensor:
    """The symmetric ``K^-1/2`` of a positive definite ``[..., n, n]``."""
    require_finite({"The covariance matrix": matrix}, _ADVICE)
    spectrum, basis = torch.linalg.eigh(matrix.detach())
    if (spectrum <= 0).any():
        raise NotPSDError(
            f"The covariance matrix is not positive definite: it has the eigenvalue {spectrum.min().item():.1e}.\n"
            "Add noise or jitter to its diagonal, or use float64."
        )
    return torch.linalg.inv(symmetric_root(matrix, spectrum.sqrt(), basis))


def symmetric_root(matrix: Tensor, roots: Tensor, basis: Tensor) -> Tensor:
    """``K^1/2``, given the roots ``[..., n]`` of K's eigenvalues and its eigenvectors, both without a graph.

    The gradient of ``eigh`` divides by the gaps between eigenvalues. This root's derivatives have no such poles.
    """
    return _SymmetricRoot.apply(matrix, roots.unsqueeze(-2), basis)


class _SymmetricRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, roots: Tensor, basis: Tensor) -> Tensor:
        root = (basis * roots) @ basis.mT
        ctx.save_for_backward(root, roots, basis)
        return root

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _Sylvester.apply(upstream, *ctx.saved_tensors), None, None


class _Sylvester(torch.autograd.Function):
    """The Y with ``S Y + Y S = G``, for a symmetric S whose eigenvalues and eigenvectors are given."""

    @staticmethod
    def forward(ctx: Any, given: Tensor, matrix: Tensor, spectrum: Tensor, basis: Tensor) -> Tensor:
        solution = basis @ (basis.mT @ given @ basis / (spectrum + spectrum.mT)) @ basis.mT
        ctx.save_for_backward(solution, matrix, spectrum, basis)
        return solution

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        solution, *others = ctx.saved_tensors
        adjoint = _Sylvester.apply(upstream, *others)
        return adjoint, -(adjoint @ solution.mT + solution.mT @ adjoint), None, None
