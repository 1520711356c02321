"""``K ⊗ B + I ⊗ D`` as t single-task problems, for a K whose own structure an eigendecomposition would lose.

Solve the generalized eigenproblem ``T^T D T = I`` and ``T^T B T = diag(u)``. For the residual as an n x t matrix R, the
columns of ``R T`` are then independent, and column a is ``N(0, u_a K + I)``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from covary import linalg
from covary._runtime.capture import needs_plain_autograd
from covary._runtime.checks import require_finite
from covary._runtime.tensors import broadcast_shapes, cast, cast_like, widest_dtype
from covary.covariance import Constant, Covariance, Diagonal, Product, Sum
from covary.covariance.structure import Structure, analyze
from covary.covariance.tasks import Kronecker, TaskBlock
from covary.solvers.cholesky.solver import Cholesky, DenseHigherOrder
from covary.solvers.implicit.solver import condition_by_density
from covary.solvers.multitask.factors import as_products, diagonalized, task_factors
from covary.solvers.protocol import Conditional, Solver, Traits


@dataclass(frozen=True)
class RotatedTasks(Solver):
    """``choose`` gives the solver for each of the t problems."""

    choose: Callable[[Covariance], Solver]

    def accepts(self, structure: Structure) -> bool:
        """Only where K has a solver of its own. Over a dense K, one eigendecomposition beats t factorizations."""
        if structure.tasks is None or structure.tasks.signal.per_task:
            return False
        return not isinstance(self.choose(structure.tasks.signal.points.add_jitter(1.0)), Cholesky)

    def log_density(self, covariance: Covariance, residual: Tensor) -> Tensor:
        if needs_plain_autograd():
            return Cholesky().log_density(covariance, residual)
        points, *factors = task_factors(covariance, residual)
        like = residual.new_empty((), dtype=widest_dtype(covariance.dtype, residual.dtype))
        batch = broadcast_shapes(covariance.batch_shape, residual.shape[:-1])
        u, rotated, half_logdet = (
            cast_like(t, like) for t in _Rotation.apply(*(t.expand(*batch, -1, -1) for t in factors))
        )
        total = sum((self.choose(K).log_density(K, r) for K, r in _problems(points, u, rotated)), -half_logdet)
        return DenseHigherOrder.apply(covariance, total, residual, *covariance.tensors())

    def condition(self, covariance: Covariance, residual: Tensor) -> Conditional:
        if torch.is_grad_enabled():  # eigenvectors have no usable gradient
            return condition_by_density(self, covariance, residual)
        points, B, D, R = task_factors(covariance, residual)
        like = residual.new_empty((), dtype=widest_dtype(covariance.dtype, residual.dtype))
        u, T = _basis(B, D)
        parts = [self.choose(K).condition(K, r) for K, r in _problems(points, u.to(like), (R @ T).to(like))]
        return _EachColumn(parts, u.to(like), T.to(like), (T.mT @ D).to(like))


def _basis(B: Tensor, D: Tensor) -> tuple[Tensor, Tensor]:
    """``u [..., t]`` and ``T [..., t, t]``."""
    require_finite({"The task covariance": B}, "Check the kernel.")
    u, T = diagonalized(B, linalg.cholesky(D))
    rounding = 1e-14 * u[..., -1:].detach()  # a singular B must not come out negative
    return u + 2 * rounding * (u.abs() < rounding), T


def _scaled(points: Covariance, u: Tensor) -> Iterator[Covariance]:
    return (Product.of(points, Constant(scale[..., None, None])) for scale in u.unbind(-1))


def _problems(points: Covariance, u: Tensor, rotated: Tensor) -> Iterator[tuple[Covariance, Tensor]]:
    identity = Diagonal(rotated.new_ones(rotated.shape[-2]))
    return zip((K + identity for K in _scaled(points, u)), rotated.unbind(-1), strict=True)


class _Rotation(torch.autograd.Function):
    """u, ``R T`` and ``n log|D| / 2``, each with the whole batch.

    Autograd through ``eigh`` divides by the gaps between eigenvalues, which are zero while tasks are alike, as they are
    at the start. This gradient avoids that by using the fact that the results feed Gaussian log densities, whose
    gradient in ``R T`` is ``-alpha``. It is right for no other use.
    """

    @staticmethod
    def forward(ctx: Any, B: Tensor, D: Tensor, R: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        u, T = _basis(B, D)
        ctx.save_for_backward(R, u, T)
        return u, R @ T, 0.5 * R.shape[-2] * torch.logdet(D)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_u: Tensor, grad_rotated: Tensor, grad_logdet: Tensor) -> tuple[Tensor, ...]:
        (R, u, T), upstream = ctx.saved_tensors, -grad_logdet[..., None, None]
        rotated, alpha = R @ T, -grad_rotated / upstream.masked_fill(upstream == 0, 1)
        fitted = alpha.mT @ (rotated - alpha)  # column b is u_b alpha^T K alpha_b
        grad_B = 0.5 * upstream * (fitted + fitted.mT) / (u.unsqueeze(-1) + u.unsqueeze(-2))
        # Scaling a problem's residual and both its variances only shifts its density, which gives the noise's share.
        grad_noise = 0.5 * (R.shape[-2] * grad_logdet.unsqueeze(-1) - (rotated * grad_rotated).sum(-2)) - u * grad_u
        grad_D = (0.5 * upstream * (alpha.mT @ alpha)).diagonal_scatter(grad_noise, 0, -2, -1)
        return T @ grad_B.diagonal_scatter(grad_u, 0, -2, -1) @ T.mT, T @ grad_D @ T.mT, grad_rotated @ T.mT


class _EachColumn(Conditional):
    """A conditional for each rotated column, and ``inverse = T^-1`` to rotate their predictions back."""

    u: Tensor
    T: Tensor
    inverse: Tensor

    def __init__(self, parts: Sequence[Conditional], u: Tensor, T: Tensor, inverse: Tensor) -> None:
        super().__init__()
        self.parts: Any = torch.nn.ModuleList(parts)
        self.needs_float64 = any(part.needs_float64 for part in parts)
        self.traits = Traits(needs_points=any(part.traits.needs_points for part in parts))
        for name, tensor in {"u": u, "T": T, "inverse": inverse}.items():
            self.register_buffer(name, tensor.contiguous())

    def _with(self, parts: Sequence[Conditional]) -> Conditional:
        return _EachColumn(parts, self.u, self.T, self.inverse)

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        sides = (_scaled(side.points, self.u) for side in as_products(prior, cross))
        found = [part.predict(*pair) for part, *pair in zip(self.parts, *sides, strict=True)]
        shifts, covariances = zip(*found, strict=True)
        inverse = cast(self.inverse, shifts[0].dtype)
        blocks = (TaskBlock(row.unsqueeze(-1) * row.unsqueeze(-2)) for row in inverse.unbind(-2))
        return (torch.stack(shifts, -1) @ inverse).flatten(-2), Sum(*map(Kronecker, covariances, blocks))

    def with_observations(self, covariance: Covariance, residual: Tensor) -> Conditional | None:
        if analyze(covariance).tasks is None:
            return None
        points, _, _, R = task_factors(covariance, residual)
        problems = _problems(points, self.u, cast_like(R @ cast_like(self.T, R), self.u))
        parts = [part.with_observations(*problem) for part, problem in zip(self.parts, problems, strict=True)]
        return None if None in parts else self._with(parts)

    def for_mean(self) -> Conditional:
        return self._with([part.for_mean() for part in self.parts])

    def for_paired(self, prior: Covariance) -> Conditional:
        priors = _scaled(as_products(prior)[0].points, self.u)
        return self._with([part.for_paired(own) for part, own in zip(self.parts, priors, strict=True)])
