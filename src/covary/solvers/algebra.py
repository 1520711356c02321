"""``solve`` and ``logdet`` of a lazy matrix by its structure: in closed form, or through the solver that suits it."""

import math
from functools import partial

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import needs_plain_autograd
from covary._runtime.tensors import cast, has_float64, widest_dtype
from covary.covariance import Covariance, Dense, Diagonal, Product, Rearranged, Sum
from covary.covariance.algebra import STRUCTURE_RULES, Factorization
from covary.covariance.structure import as_kronecker
from covary.covariance.tasks import BlockDiagonal, DiagonalTaskBlock, Kronecker
from covary.solvers.choice import choose
from covary.solvers.cholesky import Cholesky
from covary.solvers.implicit.inverse import DensityInverse, has_hidden_gradient, solve
from covary.solvers.protocol import Solver


def is_diagonal(node: Covariance) -> bool:
    """Whether the expression alone shows that all other entries are zero."""
    if isinstance(node, Sum | Product):
        return (all if isinstance(node, Sum) else any)(map(is_diagonal, node.parts))
    if isinstance(node, Kronecker):
        return is_diagonal(node.points) and is_diagonal(node.block)
    if isinstance(node, Rearranged | BlockDiagonal):
        return is_diagonal(node.inner)
    return isinstance(node, Diagonal | DiagonalTaskBlock)


def factorization(matrix: Covariance) -> Factorization | None:
    """A way to solve with a square matrix that does not form it, or None if a dense factor is the best there is."""
    size = matrix.shape[-1]
    if needs_plain_autograd() or size < sizes.DENSE_ALGEBRA_SIZE or not matrix.shape.numel():
        return None
    if is_diagonal(matrix) and ((diagonal := matrix.diagonal()) > 0).all():
        return Factorization(lambda rhs: rhs / diagonal.unsqueeze(-1), lambda: diagonal.log().sum(-1))
    if isinstance(matrix, BlockDiagonal) and (blocks := matrix.inner).is_square:
        return Factorization(
            lambda rhs: blocks.solve(rhs.unflatten(-2, blocks.shape[-3:-1])).flatten(-3, -2),
            lambda: blocks.logdet().sum(-1),
        )
    product = as_kronecker(matrix)
    if product is not None and (not product.per_task or isinstance(product.block, DiagonalTaskBlock)):
        return _of_kronecker(product)
    if isinstance(matrix, Dense) or not has_float64(matrix.device):
        return None
    wide = matrix.double()
    if type(solver := choose(wide)) is Cholesky or has_hidden_gradient(matrix):
        return None
    return Factorization(partial(_solve, solver, wide, matrix.dtype), partial(_logdet, solver, wide, matrix.dtype))


def _of_kronecker(product: Kronecker) -> Factorization:
    """``(A ⊗ B)^-1 = A^-1 ⊗ B^-1``, and ``log |A ⊗ B| = t log |A| + n log |B|``."""
    points, block = product.points, Dense(product.block.compute_dense())
    count, tasks = points.shape[-1], product.tasks

    def solved(rhs: Tensor) -> Tensor:
        mixed = block.unsqueeze(-3).solve(rhs.unflatten(-2, (count, tasks)))
        if product.per_task:
            return points.solve(mixed.transpose(-3, -2)).transpose(-3, -2).flatten(-3, -2)
        return points.solve(mixed.flatten(-2)).unflatten(-1, (tasks, -1)).flatten(-3, -2)

    def logdet() -> Tensor:
        return (points.logdet().sum(-1) if product.per_task else tasks * points.logdet()) + count * block.logdet()

    return Factorization(solved, logdet)


def _solve(solver: Solver, matrix: Covariance, dtype: torch.dtype, rhs: Tensor) -> Tensor:
    columns = rhs.double().expand(*torch.broadcast_shapes(matrix.batch_shape, rhs.shape[:-2]), -1, -1)
    with_grad, was_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(with_grad):
        if was_inference:  # the solve is a gradient, for which autograd must be able to save these
            matrix, columns = matrix.clone(), columns.clone()
        return cast(solve(DensityInverse(solver), matrix, columns), widest_dtype(dtype, rhs.dtype))


def _logdet(solver: Solver, matrix: Covariance, dtype: torch.dtype) -> Tensor:
    at_zero = solver.log_density(matrix, matrix.zero_scalar().new_zeros(matrix.shape[:-1]))
    return cast(-2 * at_zero - matrix.shape[-1] * math.log(2 * math.pi), dtype)


STRUCTURE_RULES.append(factorization)
