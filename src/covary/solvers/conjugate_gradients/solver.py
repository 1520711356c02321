"""The solver that needs only products with the covariance (Gardner et al. 2018), and never stores it."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from tqdm import tqdm

from covary import linalg, settings
from covary._runtime import sizes
from covary._runtime.checks import require_finite
from covary._runtime.tensors import broadcast_shapes
from covary.covariance import Covariance, KernelCall, Span, as_covariance
from covary.covariance.nodal import noise_of
from covary.errors import NotPSDError, NumericalWarning
from covary.solvers.cholesky.solver import Cholesky
from covary.solvers.implicit.inverse import Inverse
from covary.solvers.implicit.solver import Implicit, ImplicitSolver
from covary.solvers.products import can_be_tiled, tiled
from covary.solvers.protocol import Conditional, Solver, Traits

_FLOOR = 1e-8  # of the preconditioner's diagonal, relative to the covariance's
_LANCZOS_STEPS = 500  # the quadrature has converged long before a solve that takes more
_QUIET_SECONDS = 2
_ADVICE = "Check the kernel, its parameters and its inputs."


@dataclass(frozen=True)
class ConjugateGradients(ImplicitSolver):
    """Preconditioned conjugate gradients, with a stochastic Lanczos estimate of the log determinant.

    The same model gives the same numbers every time. A solve that misses its tolerance warns. Each variance takes a
    solve, and can be too large but never too small.

    Args:
        tolerance: The residual allowed in training, relative to the right-hand side.
        prediction_tolerance: The same for the posterior.
        max_iterations: The most products for one solve.
        probes: The random vectors for the log determinant and its gradient, whose errors fall as their root.
        preconditioner_rank: The columns of a pivoted Cholesky factor. By default 4 sqrt(n), and at least 100.
        seed: For the probes. Torch's own generator is left alone.
    """

    tolerance: float = 1e-3
    prediction_tolerance: float = 1e-6
    max_iterations: int = 2000
    probes: int = 16
    preconditioner_rank: int | None = None
    seed: int = 0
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
        """A cheap subset, then all points. The pivots are then kept, or the estimate would jump."""
        return [_Subset(self), replace(self, _pivots=[])]

    def _iteration(self, covariance: Covariance, tolerance: float) -> _Iteration:
        rank = self.preconditioner_rank
        if rank is None:  # it then costs about as much as a product or two, whatever the size
            rank = _affordable(4 * math.isqrt(covariance.shape[-1]), covariance)
        parts = _pivoted(covariance.prepared(), rank, self._pivots)
        return _Iteration(*parts, tolerance, self.max_iterations)

    def _density(self, covariance: Covariance, column: Tensor, learns: bool) -> tuple[Tensor, Tensor | None]:
        with torch.no_grad():
            inverse = self._iteration(covariance, self.tolerance)
            probes = inverse.draws(self.probes, self.seed)
            batch = broadcast_shapes(probes.shape[:-2], column.shape[:-2])
            rhs = torch.cat([side.expand(*batch, -1, -1) for side in (column, probes)], -1)
            solved, steps, turns = inverse.run(covariance, rhs)
            alpha, eased = solved[..., :1], inverse.eased(rhs[..., 1:])
            lengths = (rhs[..., 1:] * eased).sum(-2)
            logdet = inverse.logdet + (lengths * _log_quadrature(steps[..., 1:, :], turns[..., 1:, :])).mean(-1)
            value = -0.5 * ((column * alpha).sum((-2, -1)) + logdet + column.shape[-2] * math.log(2 * math.pi))
        if not learns:
            return value, None
        # The probes have the preconditioner P as their covariance, so the mean of solved^T dK eased is tr(K^-1 dK).
        left, right, known = solved, torch.cat([alpha, eased / -self.probes], -1), torch.zeros_like(value)
        share = _likeness(steps[..., 1:, 0], turns[..., 1:, 0])
        if share.max() > 0.5:  # then tr(P^-1 dK), which is known exactly, takes most of the noise out of the estimate
            removed = inverse.removed.mT.expand(*batch, -1, -1)
            left = torch.cat([alpha, solved[..., 1:] - share * eased, share * removed], -1)
            right = torch.cat([right, removed], -1)
            known = (share * covariance.diagonal().unsqueeze(-1) / inverse.diagonal).sum((-2, -1))
        both = (left * tiled(covariance).matmul(right)).sum((-2, -1)) - known
        return value, 0.5 * both - (alpha * column).sum((-2, -1))

    def _condition(self, covariance: Covariance, column: Tensor, like: Tensor) -> Conditional:
        with torch.no_grad():
            inverse = self._iteration(covariance, self.prediction_tolerance)
        conditional = Implicit(covariance, column, inverse)
        conditional.traits = Traits(default_rank=_affordable(512, covariance))
        return conditional


def _has_rows(covariance: Covariance) -> bool:
    """Whether some rows can be had without the others. A user's kernel may not allow that."""
    return all(can_be_tiled(leaf) for leaf in covariance.leaves() if isinstance(leaf, KernelCall))


def _affordable(rank: int, covariance: Covariance) -> int:
    return max(min(rank, sizes.CG_FACTOR_ENTRIES // covariance.shape[:-1].numel()), 100)


@dataclass(frozen=True)
class _Subset(Solver):
    """The exact density of some of the points, scaled up to all of them."""

    final: ConjugateGradients

    def log_density(self, covariance: Covariance, residual: Tensor) -> Tensor:
        count, generator = covariance.shape[-1], torch.Generator().manual_seed(self.final.seed)
        if count <= sizes.CG_SUBSET_POINTS or not _has_rows(covariance):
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


def _pivoted(covariance: Covariance, rank: int, kept: list[int] | None) -> tuple[Tensor, Tensor]:
    """A partial Cholesky factor ``[..., n, r]`` of all but the noise, and the diagonal that it leaves, as a column.

    It starts with any ``kept`` pivots, and adds to them those that it chooses.
    """
    whole, noise = covariance.diagonal(), noise_of(covariance)
    require_finite({"The covariance's diagonal": whole}, _ADVICE)
    if (whole <= 0).any():
        raise NotPSDError(f"The covariance matrix has a variance that is not positive.\n{_ADVICE}")
    noise = torch.zeros_like(whole) if noise is None else noise.expand_as(whole)
    left, count, pivots = whole - noise, whole.shape[-1], [] if kept is None else kept
    rows = whole.new_zeros(*whole.shape[:-1], min(rank, count), count)
    covariance = covariance if _has_rows(covariance) else as_covariance(covariance.to_dense())
    for i in range(rows.shape[-2]):
        # A batch shares its pivots, so that one row of the expression serves all its members.
        useful = left > 1e-2 * _FLOOR * whole
        if i == len(pivots):
            gain, best = (useful * left / (noise + _FLOOR * whole)).reshape(-1, count).sum(0).max(0)
            if (pivot := int(torch.where(gain > 0, best, -1))) < 0:
                rows = rows[..., :i, :]
                break
            pivots.append(pivot)
        here = slice(pivots[i], pivots[i] + 1)
        row = covariance.submatrix(here, slice(None)).to_dense() - rows[..., :i, here].mT @ rows[..., :i, :]
        row[..., 0, here] = left[..., here]
        rows[..., i, :] = torch.where(useful[..., here], row[..., 0, :] / left[..., here].sqrt(), 0)
        left = left - rows[..., i, :].square()
    return rows.mT, (left.clamp_min(0) + noise).maximum(_FLOOR * whole).unsqueeze(-1)


class _Iteration(Inverse):
    """The iteration, preconditioned with ``P = root root^T + diagonal``."""

    root: Tensor
    diagonal: Tensor
    removed: Tensor
    logdet: Tensor

    def __init__(self, root: Tensor, diagonal: Tensor, tolerance: float, max_iterations: int) -> None:
        core = root.mT @ (root / diagonal)
        core.diagonal(dim1=-2, dim2=-1).add_(1)
        factor = linalg.cholesky(core)
        logdet = diagonal.log().sum((-2, -1)) + 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        removed = linalg.solve_lower(factor, (root / diagonal).mT)
        super().__init__(root=root, diagonal=diagonal, removed=removed, logdet=logdet)
        self.tolerance, self.max_iterations = tolerance, max_iterations

    def eased(self, rhs: Tensor) -> Tensor:
        """``P^-1 rhs``."""
        return rhs / self.diagonal - self.removed.mT @ (self.removed @ rhs)

    def draws(self, count: int, seed: int) -> Tensor:
        """``[..., n, count]`` with the covariance P. They are the same on every device."""
        (size, rank), generator = self.root.shape[-2:], torch.Generator().manual_seed(seed)
        signs = (2 * torch.randint(2, (size + rank, count), generator=generator, device="cpu") - 1).to(self.root)
        return self.diagonal.sqrt() * signs[:size] + self.root @ signs[size:]

    def forward(self, covariance: Covariance, rhs: Tensor) -> Tensor:
        return self.run(covariance, rhs)[0]

    def run(self, covariance: Covariance, rhs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The solution, and each column's ``[..., c, iterations]`` coefficients, which are zero once it is done."""
        covariance, direction = tiled(covariance), self.eased(rhs)
        solution, residual = torch.zeros_like(direction), rhs.expand_as(direction).clone()
        start, energy = _dot(residual, residual), _dot(residual, direction)
        active, steps, turns = start > 0, [], []
        hidden = None if settings._show_progress.on() else True
        with tqdm(desc="Solving", unit=" products", disable=hidden, leave=False, delay=_QUIET_SECONDS) as bar:
            for _ in range(self.max_iterations):
                moved = covariance.matmul(direction)
                curvature = _dot(direction, moved)
                broken = (active & ~(curvature > 0)).any()
                steps.append(torch.where(active, energy / curvature, 0))
                solution.addcmul_(direction, steps[-1])
                eased = self.eased(residual.addcmul_(moved, steps[-1], value=-1))
                error = (_dot(residual, residual) / start).sqrt()
                active = active & (error > self.tolerance)
                energy, before = _dot(residual, eased), energy
                turns.append(torch.where(active, energy / before, 0))
                direction = eased.addcmul_(direction, turns[-1])
                worst = torch.where(broken, -1, error.where(active, 0).max()).item()  # the one wait for the device
                if worst < 0:
                    require_finite({"A product with the covariance": moved}, _ADVICE)
                    raise NotPSDError(f"The covariance matrix is not positive definite.\n{_ADVICE}")
                if not worst:
                    break
                bar.set_postfix_str(f"residual {worst:.0e}, down to {self.tolerance:.0e}", refresh=False)
                bar.update()
        # The running residual drifts from the true one, and would vouch for what rounding has put out of reach.
        residual = rhs - covariance.matmul(solution)
        missed = (_dot(residual, residual) / start).nan_to_num(0).max().sqrt().item()
        if missed > 2 * self.tolerance or worst:
            message = (
                f"Conjugate gradients did not converge: the residual is about {10 ** round(math.log10(missed)):.0e} "
                f"where {self.tolerance:.0e} was asked for.\n"
                "Raise max_iterations or preconditioner_rank, or the noise's lower bound."
            )
            warnings.warn(message, NumericalWarning, stacklevel=1)
        return solution, torch.cat(steps[:_LANCZOS_STEPS], -2).mT, torch.cat(turns[:_LANCZOS_STEPS], -2).mT


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-2, keepdim=True)


def _likeness(step: Tensor, turn: Tensor) -> Tensor:
    """``tr(A) / tr(A^2)`` for ``A = P^-1 K`` as ``[..., 1, 1]``, from the probes' first coefficients. 1 if P is K."""
    return ((1 / step).sum(-1) / ((1 + turn) / step.square()).sum(-1))[..., None, None]


def _log_quadrature(steps: Tensor, turns: Tensor) -> Tensor:
    """``log(T)[0, 0]`` for the Lanczos matrix T that the coefficients spell. Past a column's end, T is the identity."""
    inverse = torch.where(steps > 0, 1 / steps, 1)
    diagonal, beside = inverse.clone(), (turns.sqrt() * inverse)[..., :-1]
    diagonal[..., 1:] += (turns * inverse)[..., :-1]
    spectrum, basis = torch.linalg.eigh(torch.diag_embed(diagonal) + torch.diag_embed(beside, -1))
    return (basis[..., 0, :].square() * spectrum.log()).sum(-1)
