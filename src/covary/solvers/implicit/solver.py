"""The base of solvers that can apply ``K^-1``, but through which autograd cannot pass. They all work in float64.

Such a solver returns its log density with a surrogate: any differentiable expression that has the same gradient at the
current parameters. Its posterior stores K and the operator ``K^-1``, and takes one solve for each variance.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import capturing, needs_plain_autograd
from covary._runtime.tensors import broadcast_shapes, cast, cast_like, to_float64, widest_dtype
from covary.covariance import Covariance, Dense, Diagonal, map_blocks
from covary.covariance.grids import InterpolatedRoot, has_grid
from covary.covariance.interpolation import sparse_matmul, sparse_transposed_matmul
from covary.covariance.nodal import Nodal
from covary.covariance.reduced import Conditioned, floor_variance
from covary.errors import ExportError
from covary.solvers.cholesky.solver import Cholesky, DenseHigherOrder
from covary.solvers.conditionals.buffers import register_covariance, stored_covariance, with_only_buffers
from covary.solvers.implicit.inverse import DensityInverse, Inverse, has_hidden_gradient, solve
from covary.solvers.products import tiled
from covary.solvers.protocol import Conditional, Solver, Traits


class ImplicitSolver(Solver):
    """Subclasses get the covariance in float64, and the residual as a float64 column."""

    @abstractmethod
    def _density(self, covariance: Covariance, column: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        """The log density ``[...]``, and if ``with_gradient`` a surrogate ``[...]`` that has the same gradient."""

    @abstractmethod
    def _condition(self, covariance: Covariance, column: Tensor, like: Tensor) -> Conditional:
        """The conditional, for predictions in the dtype of ``like``."""

    def log_density(self, covariance: Covariance, residual: Tensor) -> Tensor:
        if needs_plain_autograd() or not residual.numel():
            return Cholesky().log_density(covariance, residual)
        with_gradient = torch.is_grad_enabled() and (
            residual.requires_grad or covariance.requires_grad or covariance[..., :1, :1].to_dense().requires_grad
        )
        wide, column = as_float64(covariance, residual)
        value, surrogate = self._density(wide, column, with_gradient)
        if surrogate is not None:
            value = DenseHigherOrder.apply(
                wide, value + (surrogate - surrogate.detach()), column.squeeze(-1), *wide.tensors()
            )
        return value.to(widest_dtype(covariance.dtype, residual.dtype)).to(residual.device)

    def condition(self, covariance: Covariance, residual: Tensor) -> Conditional:
        if needs_plain_autograd() or has_hidden_gradient(covariance):
            return Cholesky().condition(covariance, residual)
        like = residual.new_empty((), dtype=widest_dtype(covariance.dtype, residual.dtype))
        return self._condition(*as_float64(covariance, residual), like)


def condition_by_solves(inverse: Inverse, covariance: Covariance, residual: Tensor) -> Conditional:
    """A differentiable conditional that factorizes nothing, given a way to apply the covariance's inverse."""
    if needs_plain_autograd() or has_hidden_gradient(covariance):
        return Cholesky().condition(covariance, residual)
    return Implicit(*as_float64(covariance, residual), inverse)


def condition_by_density(solver: Solver, covariance: Covariance, residual: Tensor) -> Conditional:
    """A differentiable conditional, for a solver whose own has no gradient."""
    if covariance.shape[-1] <= sizes.DENSE_GRADIENT_POINTS:
        return Cholesky().condition(covariance, residual)
    return condition_by_solves(DensityInverse(solver), covariance, residual)


def as_float64(covariance: Covariance, residual: Tensor) -> tuple[Covariance, Tensor]:
    """The covariance, and the residual as ``[..., n, 1]``, in float64 on the nearest device that has it."""
    column = to_float64(residual).unsqueeze(-1)
    return covariance.to(column), column


class Implicit(Conditional):
    """``alpha = K^-1 r``, and K with its inverse for the variances. On a grid, tables over the nodes take their place.

    Args:
        node_root: ``[..., M, r]``, a root of the posterior covariance of the nodes.
        means: ``[..., M, 1]``, their posterior mean, if the solver has it more exactly than alpha does.
    """

    alpha: Tensor
    means: Tensor | None
    node_root: Tensor | None

    def __init__(
        self,
        covariance: Covariance,
        column: Tensor,
        inverse: Inverse,
        node_root: Tensor | None = None,
        means: Tensor | None = None,
    ) -> None:
        super().__init__()
        alpha = solve(inverse, covariance, column)
        if torch.is_grad_enabled():
            node_root = means = None  # they have no gradient
        nodal = Nodal.of(covariance) if has_grid(covariance) else None
        self.layout = (
            None
            if nodal is None or nodal.size > sizes.GRID_MAX_NODES or nodal.width > sizes.NODES_MAX_WIDTH
            else nodal.layout
        )
        if nodal is not None and self.layout is not None and means is None:
            means = nodal.times(sparse_transposed_matmul(*nodal.weights(), alpha, nodal.size))
        # Alpha is of the order of 1 / noise, and cancels down to the order of the targets. Node means do not cancel.
        self.needs_float64 = self.layout is None
        kept = {"alpha": alpha, "means": means, "node_root": node_root}
        for name, tensor in kept.items():
            self.register_buffer(name, None if tensor is None else tensor.contiguous())
        self.inverse: Inverse | None = inverse
        self.template: Any = register_covariance(self, covariance)

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        dtype, nodal = widest_dtype(prior.dtype, cross.dtype), None if self.layout is None else Nodal.of(prior)
        if nodal is not None and nodal.layout == self.layout and self.means is not None:
            index, weight = nodal.weights()
            shift = cast(sparse_matmul(index, weight, self.means).squeeze(-1), dtype)
            if self.node_root is not None:
                posterior = InterpolatedRoot.of(index, weight, cast(self.node_root, dtype))
                return shift, posterior if nodal.noise is None else posterior + Diagonal(nodal.noise)
        else:
            shift = cast(_times(cross.to(self.alpha), self.alpha).squeeze(-1), dtype)
        if self.inverse is None:
            return shift, prior
        prior, cross = prior.to(self.alpha), cross.to(self.alpha)
        return shift, Solved(prior, cross, stored_covariance(self, self.template), self.inverse, dtype)

    def for_mean(self) -> Conditional:
        other = with_only_buffers(self, ["alpha", "means"])
        other.template, other.traits = None, Traits(needs_points=self.traits.needs_points)
        return other


def _step(matrix: Covariance) -> int:
    """How many of its rows to take at a time."""
    entries = sizes.block_entries(sizes.SOLVE_BLOCK_ENTRIES, matrix.device)
    return max(entries // max(matrix.batch_shape.numel() * matrix.shape[-1], 1), 16)


def _times(cross: Covariance, alpha: Tensor) -> Tensor:
    """``cross @ alpha``. Left to itself, a user's kernel is evaluated whole where it happens to be square."""
    if capturing() or cross.has_fast_matmul() or cross.shape[-2] <= _step(cross):
        return cross.matmul(alpha)

    def block(rows: slice, alpha: Tensor, *tensors: Tensor) -> Tensor:
        return cross.with_tensors(tensors).submatrix(rows, slice(None)).matmul(alpha)

    return map_blocks(block, [alpha, *cross.tensors()], cross.shape[-2], _step(cross), dim=-2)


class Solved(Conditioned):
    """``prior - c s - s^T c^T + s^T K s`` with ``s = K^-1 c^T``, for the covariance c with the observations.

    That is the error of the predictor ``s^T y`` for any s, so a rough s can only overstate it. ``right`` is None when
    it is ``left``.
    """

    def __init__(
        self, prior: Covariance, cross: Covariance, training: Covariance, inverse: Inverse, result: torch.dtype
    ) -> None:
        super().__init__(prior, cross, None, result)
        self.training, self.inverse = training, inverse

    def compute_shape(self) -> torch.Size:
        batch = broadcast_shapes(*[part.batch_shape for part in self.operands()])
        return torch.Size((*batch, *self.prior.shape[-2:]))

    def _solved(self, cross: Covariance) -> tuple[Tensor, Tensor, Tensor]:
        """``c^T``, s, and what ``K s`` lacks of ``c^T``."""
        if capturing():
            raise ExportError(
                "A graph cannot hold the solve that each of this model's variances takes.\n"
                "Capture covary.freeze(model) or use covary.export, whose variance has a low rank instead."
            )
        column = cross.to_dense().mT
        solved = solve(self.inverse, self.training, column)
        if self.inverse.is_exact:
            return column, solved, torch.zeros_like(solved)
        with torch.no_grad():
            return column, solved, column - tiled(self.training).matmul(solved)

    def compute_dense(self) -> Tensor:
        first = self._solved(self.left)
        (column, solved, _), (_, other, lacking) = first, first if self.right is None else self._solved(self.right)
        return cast(self.prior.compute_dense() - column.mT @ other - solved.mT @ lacking, self.result)

    def compute_diagonal(self) -> Tensor:
        if capturing() or self.right is not None or not self.shape[-1]:
            return self.compute_dense().diagonal(dim1=-2, dim2=-1)

        def block(rows: slice, *tensors: Tensor) -> Tensor:
            leaf: Any = self.with_tensors(tensors)
            column, solved, lacking = leaf._solved(leaf.left.submatrix(rows, slice(None)))
            return (solved * (column + lacking)).sum(-2)

        with_grad = torch.is_grad_enabled()
        if with_grad not in self.explained:
            step = _step(self.training)
            self.explained[with_grad] = map_blocks(block, self.tensors(), self.shape[-1], step, dim=-1)
        prior = self.prior.compute_diagonal()
        return cast(floor_variance(prior - self.explained[with_grad], prior), self.result)

    def operands(self) -> list[Covariance]:
        return [*super().operands(), self.training]

    def map_operands(self, change: Callable[[Covariance], Covariance]) -> Self:
        return super().map_operands(change).replace(training=change(self.training))

    def converted_like(self, like: Tensor) -> Covariance:
        if like.device != self.device:
            return Dense(cast_like(self.to_dense(), like))
        return self.replace(result=like.dtype)
