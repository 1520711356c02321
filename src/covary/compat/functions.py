"""GPyTorch's functions of a matrix, which may be a tensor or lazy. See the `Covariance` method of the same name."""

from typing import Any

import torch
from torch import Tensor

from covary.covariance import Covariance, as_covariance

__all__ = [
    "add_diagonal",
    "add_jitter",
    "diagonalization",
    "dsmm",
    "inv_matmul",
    "inv_quad",
    "inv_quad_logdet",
    "log_normal_cdf",
    "logdet",
    "matmul",
    "pivoted_cholesky",
    "root_decomposition",
    "root_inv_decomposition",
    "solve",
    "sqrt_inv_matmul",
]


def add_diagonal(input: Any, diag: Tensor) -> Covariance:
    """``input + diag(diag)``, as a lazy matrix."""
    return as_covariance(input).add_diagonal(diag)


def add_jitter(input: Any, jitter_val: float = 1e-3) -> Any:
    """A tensor for a tensor, and a lazy matrix for a lazy one."""
    result = as_covariance(input).add_jitter(jitter_val)
    return result.to_dense() if isinstance(input, Tensor) else result


def diagonalization(input: Any, method: str | None = None) -> tuple[Tensor, Covariance]:
    """The eigenvalues ``[..., n]`` and eigenvectors ``[..., n, n]`` of a symmetric matrix."""
    return as_covariance(input).diagonalization(method)


def dsmm(sparse_mat: Tensor, dense_mat: Tensor) -> Tensor:
    """A sparse ``[..., n, m]`` times a dense ``[..., m, k]``."""
    if sparse_mat.dim() > 2:
        rank = max(sparse_mat.dim(), dense_mat.dim())
        sides = dense_mat[(None,) * (rank - dense_mat.dim())].movedim(-sparse_mat.dim(), 0)
        count = torch.broadcast_shapes(sparse_mat.shape[:1], sides.shape[:1])[0]
        parts = [dsmm(sparse_mat[i % len(sparse_mat)], sides[i % len(sides)]) for i in range(count)]
        return torch.stack(parts, -sparse_mat.dim())
    columns = dense_mat.movedim(-2, 0)
    return torch.sparse.mm(sparse_mat, columns.flatten(1)).unflatten(1, columns.shape[1:]).movedim(0, -2)


def inv_matmul(mat: Any, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
    """The earlier name of `solve`."""
    return solve(mat, right_tensor, left_tensor)


def inv_quad(input: Any, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor:
    """``tr(R^T A^-1 R)`` for ``R [..., n, k]``, or its k terms if not ``reduce_inv_quad``."""
    return as_covariance(input).inv_quad(inv_quad_rhs, reduce_inv_quad)


def inv_quad_logdet(
    input: Any, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
) -> tuple[Any, Any]:
    """`inv_quad` and `logdet` together."""
    return as_covariance(input).inv_quad_logdet(inv_quad_rhs, logdet, reduce_inv_quad)


def log_normal_cdf(x: Tensor) -> Tensor:
    """The logarithm of the standard normal's distribution function."""
    return torch.special.log_ndtr(x)


def logdet(mat: Any) -> Tensor:
    """The log determinant ``[...]`` of a positive definite matrix."""
    return as_covariance(mat).logdet()


def matmul(mat: Any, rhs: Any) -> Any:
    """``mat @ rhs``."""
    return as_covariance(mat).matmul(rhs)


def pivoted_cholesky(input: Any, rank: int, error_tol: float | None = None, return_pivots: bool = False) -> Any:
    """``L [..., n, k]`` with ``k <= rank`` and ``L L^T`` close to the matrix."""
    return as_covariance(input).pivoted_cholesky(rank, error_tol, return_pivots)


def root_decomposition(input: Any, method: str | None = None) -> Covariance:
    """The matrix as ``R R^T``, whose ``root`` is R."""
    return as_covariance(input).root_decomposition(method)


def root_inv_decomposition(
    input: Any, initial_vectors: Any = None, test_vectors: Any = None, method: str | None = None
) -> Covariance:
    """The inverse as ``R R^T``, whose ``root`` is R."""
    return as_covariance(input).root_inv_decomposition(method=method)


def solve(input: Any, rhs: Tensor, lhs: Tensor | None = None) -> Tensor:
    """``A^-1 rhs``, or ``lhs A^-1 rhs``."""
    return as_covariance(input).solve(rhs, lhs)


def sqrt_inv_matmul(input: Any, rhs: Tensor, lhs: Tensor | None = None) -> Any:
    """``A^-1/2 rhs``. With ``lhs``, ``lhs A^-1/2 rhs`` and the diagonal of ``lhs A^-1 lhs^T``."""
    return as_covariance(input).sqrt_inv_matmul(rhs, lhs)
