"""GPyTorch's functions of a matrix, which may be a tensor or lazy.

Most call the `LinearOperator` method of the same name. They are exact and form the dense matrix, so models do not use
them: a model's solver uses the matrix's structure.
"""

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
    """``A + diag(d)``.

    Args:
        input: The matrix ``A [..., n, n]``, a tensor or lazy.
        diag: ``d [..., n]``, or ``[..., 1]`` or a scalar for a constant diagonal.

    Returns:
        A lazy matrix ``[..., n, n]``.
    """
    return as_covariance(input).add_diagonal(diag)


def add_jitter(input: Any, jitter_val: float = 1e-3) -> Any:
    """``A + jitter_val * I``.

    Args:
        input: The matrix ``A [..., n, n]``, a tensor or lazy.
        jitter_val: The absolute amount to add to the diagonal.

    Returns:
        A tensor ``[..., n, n]`` for a tensor, and a lazy matrix for a lazy one.
    """
    result = as_covariance(input).add_jitter(jitter_val)
    return result.to_dense() if isinstance(input, Tensor) else result


def diagonalization(input: Any, method: str | None = None) -> tuple[Tensor, Covariance]:
    """The eigendecomposition ``A = Q diag(w) Q^T`` of a symmetric matrix.

    Args:
        input: The matrix ``A [..., n, n]``, a tensor or lazy.
        method: Accepted for GPyTorch's sake. The result is exact whatever it is.

    Returns:
        The eigenvalues ``w [..., n]``, and the eigenvectors as the columns of a lazy ``Q [..., n, n]``.
    """
    return as_covariance(input).diagonalization(method)


def dsmm(sparse_mat: Tensor, dense_mat: Tensor) -> Tensor:
    """The product of a sparse matrix and a dense one. Batch dimensions broadcast.

    Args:
        sparse_mat: A sparse tensor ``[..., n, m]``.
        dense_mat: ``[..., m, k]``.

    Returns:
        A dense tensor ``[..., n, k]``.
    """
    if sparse_mat.dim() > 2:
        rank = max(sparse_mat.dim(), dense_mat.dim())
        sides = dense_mat[(None,) * (rank - dense_mat.dim())].movedim(-sparse_mat.dim(), 0)
        count = torch.broadcast_shapes(sparse_mat.shape[:1], sides.shape[:1])[0]
        parts = [dsmm(sparse_mat[i % len(sparse_mat)], sides[i % len(sides)]) for i in range(count)]
        return torch.stack(parts, -sparse_mat.dim())
    columns = dense_mat.movedim(-2, 0)
    return torch.sparse.mm(sparse_mat, columns.flatten(1)).unflatten(1, columns.shape[1:]).movedim(0, -2)


def inv_matmul(mat: Any, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
    """``A^-1 R``, or ``L A^-1 R``. This is GPyTorch's deprecated name for `solve`.

    Args:
        mat: The positive definite ``A [..., n, n]``, a tensor or lazy.
        right_tensor: ``R [n]`` or ``[..., n, k]``.
        left_tensor: ``L [..., m, n]``.

    Returns:
        A tensor of R's shape, with m rows if L is given.
    """
    return solve(mat, right_tensor, left_tensor)


def inv_quad(input: Any, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor:
    """The quadratic form ``tr(R^T A^-1 R)``.

    Args:
        input: The positive definite ``A [..., n, n]``, a tensor or lazy.
        inv_quad_rhs: ``R [n]`` or ``[..., n, k]``.
        reduce_inv_quad: Whether to sum over the columns of R.

    Returns:
        ``[...]``, or ``[..., k]`` without the sum.
    """
    return as_covariance(input).inv_quad(inv_quad_rhs, reduce_inv_quad)


def inv_quad_logdet(
    input: Any, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
) -> tuple[Any, Any]:
    """``tr(R^T A^-1 R)`` and ``log |A|``, the two terms of a Gaussian log density.

    Args:
        input: The positive definite ``A [..., n, n]``, a tensor or lazy.
        inv_quad_rhs: ``R [n]`` or ``[..., n, k]``. Without it the first term is not computed.
        logdet: Whether to compute the second term.
        reduce_inv_quad: Whether to sum the first term over the columns of R.

    Returns:
        What `inv_quad` and `logdet` return, as a pair. A term that is not computed is None.
    """
    return as_covariance(input).inv_quad_logdet(inv_quad_rhs, logdet, reduce_inv_quad)


def log_normal_cdf(x: Tensor) -> Tensor:
    """``log Phi(x)`` for the standard normal's distribution function, accurate far into the lower tail.

    Args:
        x: A tensor of any shape.

    Returns:
        A tensor of the same shape.
    """
    return torch.special.log_ndtr(x)


def logdet(mat: Any) -> Tensor:
    """``log |A|``.

    Args:
        mat: The positive definite ``A [..., n, n]``, a tensor or lazy.

    Returns:
        ``[...]``.
    """
    return as_covariance(mat).logdet()


def matmul(mat: Any, rhs: Any) -> Any:
    """The matrix product ``A R``.

    Args:
        mat: ``A [..., n, m]``, a tensor or lazy.
        rhs: ``R [m]`` or ``[..., m, k]``.

    Returns:
        ``[..., n]`` or ``[..., n, k]``.
    """
    return as_covariance(mat).matmul(rhs)


def pivoted_cholesky(input: Any, rank: int, error_tol: float | None = None, return_pivots: bool = False) -> Any:
    """A low-rank factor with ``L L^T`` close to A, pivoting on the largest remaining diagonal entry.

    Args:
        input: The matrix ``A [..., n, n]``, a tensor or lazy.
        rank: The most columns that L may have.
        error_tol: Stop once the error's trace is below this share of the largest variance. By default, 1e-3.
        return_pivots: Whether to return the order of the pivots too.

    Returns:
        ``L [..., n, k]`` with ``k <= rank``, and if asked the permutation ``[..., n]``.
    """
    return as_covariance(input).pivoted_cholesky(rank, error_tol, return_pivots)


def root_decomposition(input: Any, method: str | None = None) -> Covariance:
    """A square root: ``A = R R^T``.

    Args:
        input: The matrix ``A [..., n, n]``, a tensor or lazy.
        method: Accepted for GPyTorch's sake. The result is exact whatever it is.

    Returns:
        A as a lazy matrix whose ``root`` is R.
    """
    return as_covariance(input).root_decomposition(method)


def root_inv_decomposition(
    input: Any, initial_vectors: Any = None, test_vectors: Any = None, method: str | None = None
) -> Covariance:
    """A square root of the inverse: ``A^-1 = R R^T``.

    Args:
        input: The positive definite ``A [..., n, n]``, a tensor or lazy.
        initial_vectors: Unused, since there is no Lanczos iteration.
        test_vectors: Likewise unused.
        method: Accepted for GPyTorch's sake. The result is exact whatever it is.

    Returns:
        ``A^-1`` as a lazy matrix whose ``root`` is R.
    """
    return as_covariance(input).root_inv_decomposition(method=method)


def solve(input: Any, rhs: Tensor, lhs: Tensor | None = None) -> Tensor:
    """``A^-1 R``, or ``L A^-1 R``, by a Cholesky factorization.

    Args:
        input: The positive definite ``A [..., n, n]``, a tensor or lazy.
        rhs: ``R [n]`` or ``[..., n, k]``.
        lhs: ``L [..., m, n]``.

    Returns:
        A tensor of R's shape, with m rows if L is given.

    Examples:
        >>> import torch, covary
        >>> covary.solve(4 * torch.eye(2), torch.tensor([4.0, 8.0])).tolist()
        [1.0, 2.0]
    """
    return as_covariance(input).solve(rhs, lhs)


def sqrt_inv_matmul(input: Any, rhs: Tensor, lhs: Tensor | None = None) -> Any:
    """``A^-1/2 R``, with the symmetric square root.

    Args:
        input: The positive definite ``A [..., n, n]``, a tensor or lazy.
        rhs: ``R [n]`` or ``[..., n, k]``.
        lhs: ``L [..., m, n]``.

    Returns:
        A tensor of R's shape. With L, the pair of ``L A^-1/2 R`` and the diagonal ``[..., m]`` of ``L A^-1 L^T``.
    """
    return as_covariance(input).sqrt_inv_matmul(rhs, lhs)
