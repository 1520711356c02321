"""The preconditioned iteration, its pivoted Cholesky preconditioner, and what its coefficients estimate."""

from __future__ import annotations

import math
import warnings

import torch
from torch import Tensor
from tqdm import tqdm

from covary import linalg
from covary._runtime.checks import require_finite
from covary._runtime.modes import show_progress
from covary.covariance import Covariance, KernelCall, as_covariance
from covary.covariance.nodal import noise_of
from covary.errors import NotPSDError, NumericalWarning
from covary.solvers.implicit.inverse import Inverse
from covary.solvers.products import can_be_tiled, tiled

_FLOOR = 1e-8  # of the preconditioner's diagonal, relative to the covariance's
_LANCZOS_STEPS = 500  # the quadrature has converged long before a solve that takes more
_QUIET_SECONDS = 2
_ADVICE = "Check the kernel, its parameters and its inputs."


def has_separable_rows(covariance: Covariance) -> bool:
    """Whether some rows can be evaluated without the others. A user's kernel may not allow that."""
    return all(can_be_tiled(leaf) for leaf in covariance.leaves() if isinstance(leaf, KernelCall))


def preconditioner(covariance: Covariance, rank: int, kept: list[int] | None) -> tuple[Tensor, Tensor]:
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
    covariance = covariance if has_separable_rows(covariance) else as_covariance(covariance.to_dense())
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


class Iteration(Inverse):
    """Conjugate gradients, preconditioned with ``P = root root^T + diagonal``.

    By Woodbury's identity, ``P^-1 = 1 / diagonal - correction^T correction``.
    """

    root: Tensor
    diagonal: Tensor
    correction: Tensor
    logdet: Tensor

    def __init__(self, root: Tensor, diagonal: Tensor, tolerance: float, max_iterations: int) -> None:
        core = root.mT @ (root / diagonal)
        core.diagonal(dim1=-2, dim2=-1).add_(1)
        factor = linalg.cholesky(core)
        logdet = diagonal.log().sum((-2, -1)) + 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        correction = linalg.solve_lower(factor, (root / diagonal).mT)
        super().__init__(root=root, diagonal=diagonal, correction=correction, logdet=logdet)
        self.tolerance, self.max_iterations = tolerance, max_iterations

    def precondition(self, rhs: Tensor) -> Tensor:
        """``P^-1 rhs``."""
        return rhs / self.diagonal - self.correction.mT @ (self.correction @ rhs)

    def sample_probes(self, count: int, seed: int) -> Tensor:
        """``[..., n, count]`` with the covariance P. They are the same on every device."""
        (size, rank), generator = self.root.shape[-2:], torch.Generator().manual_seed(seed)
        signs = (2 * torch.randint(2, (size + rank, count), generator=generator, device="cpu") - 1).to(self.root)
        return self.diagonal.sqrt() * signs[:size] + self.root @ signs[size:]

    def forward(self, covariance: Covariance, rhs: Tensor) -> Tensor:
        return self.run(covariance, rhs)[0]

    def run(self, covariance: Covariance, rhs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The solution, and the step sizes and betas ``[..., c, iterations]``, which are zero once a column is done."""
        covariance, direction = tiled(covariance), self.precondition(rhs)
        solution, residual = torch.zeros_like(direction), rhs.expand_as(direction).clone()
        start, rho = _dot(residual, residual), _dot(residual, direction)
        active, step_sizes, betas = start > 0, [], []
        hidden = None if show_progress.on() else True
        with tqdm(desc="Solving", unit=" products", disable=hidden, leave=False, delay=_QUIET_SECONDS) as bar:
            for _ in range(self.max_iterations):
                product = covariance.matmul(direction)
                curvature = _dot(direction, product)
                broken = (active & ~(curvature > 0)).any()
                step_sizes.append(torch.where(active, rho / curvature, 0))
                solution.addcmul_(direction, step_sizes[-1])
                preconditioned = self.precondition(residual.addcmul_(product, step_sizes[-1], value=-1))
                error = (_dot(residual, residual) / start).sqrt()
                active = active & (error > self.tolerance)
                rho, before = _dot(residual, preconditioned), rho
                betas.append(torch.where(active, rho / before, 0))
                direction = preconditioned.addcmul_(direction, betas[-1])
                worst = torch.where(broken, -1, error.where(active, 0).max()).item()  # the one wait for the device
                if worst < 0:
                    require_finite({"A product with the covariance": product}, _ADVICE)
                    raise NotPSDError(f"The covariance matrix is not positive definite.\n{_ADVICE}")
                if not worst:
                    break
                bar.set_postfix_str(f"residual {worst:.0e}, down to {self.tolerance:.0e}", refresh=False)
                bar.update()
        # Check the true residual: the recurrence's drifts from it, and can claim an accuracy that rounding prevents.
        residual = rhs - covariance.matmul(solution)
        missed = (_dot(residual, residual) / start).nan_to_num(0).max().sqrt().item()
        if missed > 2 * self.tolerance or worst:
            message = (
                f"Conjugate gradients did not converge: the residual is about {10 ** round(math.log10(missed)):.0e} "
                f"where {self.tolerance:.0e} was asked for.\n"
                "Raise max_iterations or preconditioner_rank, or the noise's lower bound."
            )
            warnings.warn(message, NumericalWarning, stacklevel=1)
        return solution, torch.cat(step_sizes[:_LANCZOS_STEPS], -2).mT, torch.cat(betas[:_LANCZOS_STEPS], -2).mT


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-2, keepdim=True)


def control_variate_weight(step_size: Tensor, beta: Tensor) -> Tensor:
    """``tr(A) / tr(A^2)`` for ``A = P^-1 K`` as ``[..., 1, 1]``, from the probes' first coefficients. 1 if P is K."""
    return ((1 / step_size).sum(-1) / ((1 + beta) / step_size.square()).sum(-1))[..., None, None]


def log_quadrature(step_sizes: Tensor, betas: Tensor) -> Tensor:
    """``log(T)[0, 0]`` for the Lanczos matrix T of these coefficients. Past a column's end, T is the identity."""
    inverse = torch.where(step_sizes > 0, 1 / step_sizes, 1)
    diagonal, beside = inverse.clone(), (betas.sqrt() * inverse)[..., :-1]
    diagonal[..., 1:] += (betas * inverse)[..., :-1]
    spectrum, basis = torch.linalg.eigh(torch.diag_embed(diagonal) + torch.diag_embed(beside, -1))
    return (basis[..., 0, :].square() * spectrum.log()).sum(-1)
