"""Batched conjugate gradients with stochastic Lanczos quadrature (Gardner et al. 2018).

One run solves ``K [alpha, s_1, ..., s_p] = [r, z_1, ..., z_p]``, for probes z whose covariance is the preconditioner P.
The run's coefficients give each probe's tridiagonal Lanczos matrix T, and then

    log |K|      ~ log |P| + mean_i (z_i^T P^-1 z_i) log(T_i)[0, 0]
    tr(K^-1 dK)  ~ mean_i s_i^T dK P^-1 z_i
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.tensors import broadcast_shapes
from covary.covariance import Covariance, KernelCall, Span
from covary.solvers.cholesky.solver import Cholesky
from covary.solvers.conjugate_gradients.iteration import (
    Iteration,
    control_variate_weight,
    has_separable_rows,
    log_quadrature,
    preconditioner,
)
from covary.solvers.implicit.solver import Implicit, ImplicitSolver
from covary.solvers.products import tiled
from covary.solvers.protocol import Conditional, Solver, Traits


@dataclass(frozen=True)
class ConjugateGradients(ImplicitSolver):
    """Preconditioned conjugate gradients, with a stochastic Lanczos estimate of the log determinant.

    The same model gives the same numbers every time. A solve that misses its tolerance warns. Each variance takes a
    solve, and can be too large but never too small.

    Args:
        tolerance: The residual allowed in training, relative to the right-hand side.
        prediction_tolerance: The same for the posterior.
        max_iterations: The most products for one solve.
        probes: The random vectors for the log determinant and its gradient, whose errors fall as 1/sqrt(probes).
        preconditioner_rank: The columns of a pivoted Cholesky factor. By default 4 sqrt(n), and at least 100.
        seed: For the probes. Torch's own generator is left alone.

    Examples:
        >>> import covary
        >>> covariance, y = covary.kernels.RBFKernel()(torch.rand(50, 2)).add_jitter(0.1), torch.randn(50)
        >>> dense = covary.solvers.Cholesky().log_density(covariance, y)
        >>> torch.allclose(ConjugateGradients().log_density(covariance, y), dense, rtol=1e-2)
        True
    """

    tolerance: float = 1e-3
    prediction_tolerance: float = 1e-6
    max_iterations: int = 2000
    probes: int = 16
    preconditioner_rank: int | None = None
    seed: int = 0
    # With None, the preconditioner picks its pivots each time. An empty list is filled once, and then reused.
    _pivots: list[int] | None = field(default=None, repr=False, compare=False, kw_only=True)

    fit_tolerance = 1e-6

    def __post_init__(self) -> None:
        counts = (
            self.max_iterations,
            self.probes,
            1 if self.preconditioner_rank is None else self.preconditioner_rank + 1,
        )
        tolerances = self.tolerance, self.prediction_tolerance
        if any(not isinstance(c, int) or c < 1 for c in counts) or not all(0 < t < 1 for t in tolerances):
            raise ValueError(f"Tolerances must lie between 0 and 1, and counts be positive whole numbers, in {self}.")

    def fit_stages(self, count: int) -> list[Solver]:
        """A cheap subset, then all ``count`` points, with fixed pivots so that the estimate does not jump."""
        return [_Subset(self), replace(self, _pivots=[])]

    def _iteration(self, covariance: Covariance, tolerance: float) -> Iteration:
        rank = self.preconditioner_rank
        if rank is None:  # it then costs about as much as a product or two, whatever the size
            rank = _affordable_rank(4 * math.isqrt(covariance.shape[-1]), covariance)
        parts = preconditioner(covariance.prepared(), rank, self._pivots)
        return Iteration(*parts, tolerance, self.max_iterations)

    def _density(self, covariance: Covariance, column: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        """An estimate of the log density, and if asked, a differentiable number that has its gradient."""
        with torch.no_grad():
            inverse = self._iteration(covariance, self.tolerance)
            probes = inverse.sample_probes(self.probes, self.seed)
            batch = broadcast_shapes(probes.shape[:-2], column.shape[:-2])
            rhs = torch.cat([side.expand(*batch, -1, -1) for side in (column, probes)], -1)
            solved, step_sizes, betas = inverse.run(covariance, rhs)
            alpha, preconditioned = solved[..., :1], inverse.precondition(rhs[..., 1:])
            lengths = (rhs[..., 1:] * preconditioned).sum(-2)
            logdet = inverse.logdet + (lengths * log_quadrature(step_sizes[..., 1:, :], betas[..., 1:, :])).mean(-1)
            value = -0.5 * ((column * alpha).sum((-2, -1)) + logdet + column.shape[-2] * math.log(2 * math.pi))
        if not with_gradient:
            return value, None
        # The probes z have the covariance P, so the mean of (K^-1 z)^T dK (P^-1 z) is tr(K^-1 dK).
        left, right, known = solved, torch.cat([alpha, preconditioned / -self.probes], -1), torch.zeros_like(value)
        share = control_variate_weight(step_sizes[..., 1:, 0], betas[..., 1:, 0])
        if share.max() > 0.5:  # then tr(P^-1 dK), which is known exactly, is a good control variate
            correction = inverse.correction.mT.expand(*batch, -1, -1)
            left = torch.cat([alpha, solved[..., 1:] - share * preconditioned, share * correction], -1)
            right = torch.cat([right, correction], -1)
            known = (share * covariance.diagonal().unsqueeze(-1) / inverse.diagonal).sum((-2, -1))
        both = (left * tiled(covariance).matmul(right)).sum((-2, -1)) - known
        return value, 0.5 * both - (alpha * column).sum((-2, -1))

    def _condition(self, covariance: Covariance, column: Tensor, like: Tensor) -> Conditional:
        with torch.no_grad():
            inverse = self._iteration(covariance, self.prediction_tolerance)
        conditional = Implicit(covariance, column, inverse)
        conditional.traits = Traits(default_rank=_affordable_rank(512, covariance))
        return conditional


def _affordable_rank(rank: int, covariance: Covariance) -> int:
    return max(min(rank, sizes.CG_FACTOR_ENTRIES // covariance.shape[:-1].numel()), 100)


@dataclass(frozen=True)
class _Subset(Solver):
    """The exact density of some of the points, scaled up to all of them."""

    final: ConjugateGradients

    def log_density(self, covariance: Covariance, residual: Tensor) -> Tensor:
        count, generator = covariance.shape[-1], torch.Generator().manual_seed(self.final.seed)
        if count <= sizes.CG_SUBSET_POINTS or not has_separable_rows(covariance):
            return Cholesky().log_density(covariance, residual)
        some: Span = torch.randperm(count, generator=generator, device="cpu")[: sizes.CG_SUBSET_POINTS].to(
            residual.device
        )
        if any(isinstance(leaf, KernelCall) and leaf.outputs != (1, 1) for leaf in covariance.leaves()):
            some = slice(0, sizes.CG_SUBSET_POINTS)  # it would be evaluated whole for any other choice
        return Cholesky().log_density(covariance.submatrix(some, some), residual[..., some]) * (
            count / sizes.CG_SUBSET_POINTS
        )

    def condition(self, covariance: Covariance, residual: Tensor) -> Conditional:
        return self.final.condition(covariance, residual)
