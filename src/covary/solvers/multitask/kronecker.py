"""The Kronecker solver for ``K ⊗ B + I ⊗ D``, which never forms the nt x nt matrix (Rakitsch et al. 2013).

K is over n points, and B and the noise D are over t tasks. Take ``K = Q diag(s) Q^T``, and T with ``T^T D T = I`` and
``T^T B T = diag(u)``. Then ``Q ⊗ T`` diagonalizes the covariance, with entries ``E[i, a] = s[i] u[a] + 1``. For the
residual as an n x t matrix R:

    alpha           = Q ((Q^T R T) / E) T^T
    log determinant = sum(log E) + n log |D|
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.capture import needs_plain_autograd, static_shape, unwrapped
from covary._runtime.checks import require_finite
from covary._runtime.speculation import read_flag
from covary._runtime.tensors import cast, promoted
from covary.covariance import Covariance, Dense, Reduced, map_rows
from covary.covariance.structure import Structure, as_kronecker
from covary.covariance.tasks import Identity, Kronecker, TaskBlock
from covary.errors import NotPSDError
from covary.solvers.cholesky.solver import Cholesky
from covary.solvers.conditionals.dense import Extensible
from covary.solvers.conditionals.factored import FactoredConditional, Whitener, posterior_needs_float64
from covary.solvers.multitask.factors import by_task, diagonalized, task_factors
from covary.solvers.protocol import Conditional, Solver


class _Spectrum(NamedTuple):
    """``(K ⊗ B + I ⊗ D)^-1 = (Q ⊗ T) diag(1 / E) (Q ⊗ T)^T``, where ``E[i, a] = s[i] u[a] + 1``."""

    s: Tensor
    Q: Tensor
    u: Tensor
    T: Tensor
    E: Tensor
    half_logdet: Tensor

    @classmethod
    def of(cls, K: Tensor, B: Tensor, D: Tensor) -> _Spectrum:
        require_finite({"The covariance matrix": K, "The task covariance": B}, "Check the kernel and its inputs.")
        factor = linalg.cholesky(D)
        (s, Q), (u, T) = torch.linalg.eigh(K), diagonalized(B, factor)
        E = s.unsqueeze(-1) * u.unsqueeze(-2) + 1
        if read_flag(unwrapped(E <= 0).any(), usually=False):
            raise NotPSDError(
                "The covariance matrix is not positive definite.\n"
                "Check that the kernel is valid for these inputs, raise the noise's lower bound, or use float64."
            )
        half_logdet = 0.5 * E.log().sum((-2, -1)) + K.shape[-1] * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return cls(s, Q, u, T, E, half_logdet)

    def solve(self, R: Tensor) -> Tensor:
        return self.Q @ (self.Q.mT @ R @ self.T / self.E) @ self.T.mT


@dataclass(frozen=True)
class KroneckerTasks(Solver):
    """Exact in O(n^3 + t^3). It works in float64."""

    def accepts(self, structure: Structure) -> bool:
        return structure.tasks is not None and not structure.tasks.signal.per_task

    def _factors(self, covariance: Covariance, residual: Tensor) -> list[Tensor]:
        points, B, D, R = task_factors(covariance, residual)
        return [points.to(R).to_dense_checked(*linalg.SPECTRUM_COPIES), B, D, R]

    def log_density(self, covariance: Covariance, residual: Tensor) -> Tensor:
        if needs_plain_autograd():
            return Cholesky().log_density(covariance, residual)
        dtype = torch.promote_types(covariance.dtype, residual.dtype)
        return _LogDensity.apply(None, *self._factors(covariance, residual)).to(dtype).to(residual.device)

    def condition(self, covariance: Covariance, residual: Tensor) -> Conditional:
        if torch.is_grad_enabled():  # eigenvectors have no usable gradient
            return Cholesky().condition(covariance, residual)
        K, B, D, R = self._factors(covariance, residual)
        spectrum = _Spectrum.of(K, B, D)
        alpha = spectrum.solve(R)
        largest = K.diagonal(dim1=-2, dim2=-1).amax(-1) * B.diagonal(dim1=-2, dim2=-1).amax(-1)
        needs_float64 = posterior_needs_float64(largest, D.diagonal(dim1=-2, dim2=-1).amin(-1), alpha, R)
        dtype = torch.promote_types(covariance.dtype, residual.dtype)
        like = R if needs_float64 else residual.new_empty((), dtype=dtype)
        basis = [tensor.to(like).contiguous() for tensor in (spectrum.Q, spectrum.T, spectrum.E.rsqrt())]
        return _Eigenbasis(alpha.to(like), basis, needs_float64)


class _LogDensity(linalg.ClosedForm):
    # Autograd through an eigendecomposition fails where eigenvalues repeat, as a kernel's small ones do.

    @staticmethod
    def reference(fixed: None, K: Tensor, B: Tensor, D: Tensor, R: Tensor) -> Tensor:
        noise = Kronecker(Identity(torch.ones_like(K[..., 0])), TaskBlock(D))
        return Cholesky().log_density(Kronecker(Dense(K), TaskBlock(B)) + noise, R.flatten(-2))

    @staticmethod
    def forward(ctx: Any, fixed: None, K: Tensor, B: Tensor, D: Tensor, R: Tensor) -> Tensor:
        spectrum = _Spectrum.of(K, B, D)
        alpha = spectrum.solve(R)
        ctx.save_for_backward(alpha, *spectrum)
        return -0.5 * ((R * alpha).sum((-2, -1)) + R.shape[-2:].numel() * math.log(2 * math.pi)) - spectrum.half_logdet

    @staticmethod
    def backward(
        ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        (K, B, _, _), (alpha, s, Q, u, T, E, _) = inputs, saved

        def sandwich(basis: Tensor, weights: Tensor) -> Tensor:
            return (basis * weights.unsqueeze(-2)) @ basis.mT

        half = 0.5 * upstream[..., None, None]
        return (
            half * (alpha @ B @ alpha.mT - sandwich(Q, (u.unsqueeze(-2) / E).sum(-1))),
            half * (alpha.mT @ K @ alpha - sandwich(T, (s.unsqueeze(-1) / E).sum(-2))),
            half * (alpha.mT @ alpha - sandwich(T, (1 / E).sum(-2))),
            -2 * half * alpha,
        )


class _Eigenbasis(FactoredConditional, Extensible):
    """Its alpha is ``[..., n, t]``, and its whitener is ``(Q ⊗ T) E^-1/2``."""

    def __init__(self, alpha: Tensor, basis: list[Tensor], needs_float64: bool) -> None:
        super().__init__(alpha, Whitener(_InEigenbasis, basis), needs_float64)
        self.count = alpha.shape[-2:].numel()

    def _mean_shift(self, cross: Covariance) -> Tensor:
        product = as_kronecker(cross)
        if product is None:
            return cross.matmul(self.alpha.flatten(-2).unsqueeze(-1)).squeeze(-1)
        return product.points.matmul(torch.matmul(*promoted(self.alpha, product.block.compute_dense()))).flatten(-2)

    def solve(self, columns: Tensor) -> Tensor:
        Q, T, scale = (cast(part, columns.dtype).unsqueeze(-3) for part in self.factors)
        return (Q @ (Q.mT @ by_task(columns.mT, T.shape[-1]) @ T * scale.square()) @ T.mT).flatten(-2).mT


class _InEigenbasis(Reduced):
    @staticmethod
    def whiten(cross: Tensor, *basis: Tensor) -> Tensor:
        cross, Q, T, scale = (tensor.unsqueeze(-3) if i else tensor for i, tensor in enumerate(promoted(cross, *basis)))
        return (Q.transpose(-1, -2) @ by_task(cross, static_shape(T)[-1]) @ T * scale).flatten(-2)

    def explained_variance(self) -> Tensor:
        mixed = as_kronecker(self.left)
        if mixed is None:
            return super().explained_variance()

        def of_points(k: Tensor, *factors: Tensor) -> Tensor:
            k, B, Q, T, scale = promoted(k, *factors)
            return (k @ Q).square() @ scale.square() @ (B @ T).square().transpose(-1, -2)

        return map_rows(mixed.points, of_points, mixed.block.compute_dense(), *self.panels).flatten(-2)
