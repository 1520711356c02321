"""The Kronecker solver for a product kernel on a full grid, plus constant noise (Saatçi 2011).

With ``K_d = Q_d diag(s_d) Q_d^T`` for each axis d, the covariance ``⊗ K_d + noise I`` has the eigenvectors ``⊗ Q_d``
and the eigenvalues ``⊗ s_d + noise``. Solves and the log determinant follow, with one small product for each axis.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from covary._runtime.capture import unwrapped
from covary._runtime.checks import require_finite
from covary._runtime.tensors import cast, promoted
from covary.covariance import Covariance, Reduced
from covary.covariance.grids import FullGrid
from covary.covariance.interpolation import kronecker_matmul
from covary.covariance.structure import Structure, analyze
from covary.errors import NotPSDError
from covary.solvers.conditionals.factored import FactoredConditional, Whitener, posterior_needs_float64
from covary.solvers.implicit.inverse import Inverse
from covary.solvers.implicit.solver import Implicit, ImplicitSolver
from covary.solvers.protocol import Conditional


def _total_noise(structure: Structure) -> Tensor:
    """``[..., n]``."""
    return reduce(torch.add, [term.compute_diagonal() for term in structure.noise])


def _outer(vectors: list[Tensor]) -> Tensor:
    """The Kronecker product of ``[..., m_d]``, as a column."""
    return reduce(lambda a, b: (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2), vectors).unsqueeze(-1)


class _Spectrum(Inverse):
    """The eigenvalues as a column, then each factor's eigenvectors."""

    def forward(self, covariance: Covariance, rhs: Tensor) -> Tensor:
        spectrum, *bases = self.buffers()
        return kronecker_matmul(bases, kronecker_matmul([basis.mT for basis in bases], rhs) / spectrum)


@dataclass(frozen=True)
class GridEigenvectors(ImplicitSolver):
    """Exact in ``sum m_d^3 + n sum m_d`` operations, for axes of ``m_d`` nodes."""

    def accepts(self, structure: Structure) -> bool:
        if not isinstance(structure.kernel, FullGrid):
            return False
        noise = _total_noise(structure)
        return bool(unwrapped(noise == noise[..., :1]).all())

    def _decomposed(self, covariance: Covariance) -> tuple[list[Tensor], Tensor, _Spectrum]:
        """Each axis's ``K_d``, the noise ``[..., n, 1]``, and the inverse."""
        structure = analyze(covariance)
        assert isinstance(structure.kernel, FullGrid)
        (first, *others), noise = structure.kernel.factors(), _total_noise(structure).unsqueeze(-1)
        factors = [reduce(torch.mul, [scale.compute_dense() for scale in structure.scales], first), *others]
        require_finite({f"The grid's covariance, factor {i},": f for i, f in enumerate(factors)}, "Check the kernel.")
        spectra, bases = zip(*[torch.linalg.eigh(factor.detach()) for factor in factors], strict=True)
        spectrum = _outer(list(spectra)) + noise
        if unwrapped(spectrum <= 0).any():
            raise NotPSDError(
                "The covariance matrix is not positive definite.\n"
                "Check that the kernel is valid for these inputs, or raise the noise's lower bound."
            )
        return factors, noise, _Spectrum(spectrum=spectrum, **{f"basis_{i}": basis for i, basis in enumerate(bases)})

    def _density(self, covariance: Covariance, column: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        factors, noise, inverse = self._decomposed(covariance)
        (spectrum, *bases), alpha = inverse.buffers(), inverse(covariance, column.detach())
        value = -0.5 * (column.detach() * alpha + torch.log(2 * math.pi * spectrum)).sum((-2, -1))
        if not with_gradient:
            return value, None
        # To first order, an eigenvalue moves as its fixed eigenvector's Rayleigh quotient does.
        moved = _outer([(basis * (factor @ basis)).sum(-2) for factor, basis in zip(factors, bases, strict=True)])
        fitted = kronecker_matmul(factors, alpha) + noise * alpha
        logdet = moved / spectrum
        if noise.requires_grad:  # each point's own share, since their noises may be equal only for now
            logdet = logdet + noise * kronecker_matmul([basis.square() for basis in bases], 1 / spectrum)
        return value, (alpha * (0.5 * fitted - column) - 0.5 * logdet).sum((-2, -1))

    def _condition(self, covariance: Covariance, column: Tensor, like: Tensor) -> Conditional:
        _, noise, inverse = self._decomposed(covariance)
        if torch.is_grad_enabled():
            return Implicit(covariance, column, inverse)
        (spectrum, *bases), alpha = inverse.buffers(), inverse(covariance, column)
        needs_float64 = posterior_needs_float64(covariance.diagonal().amax(-1), noise.amin((-2, -1)), alpha, column)
        panels = [spectrum.rsqrt(), *[basis.mT for basis in bases]]
        alpha, *factors = (cast(t, t.dtype if needs_float64 else like.dtype).contiguous() for t in (alpha, *panels))
        return FactoredConditional(alpha, Whitener(_InEigenbasis, factors), needs_float64)


class _InEigenbasis(Reduced):
    """Its factors are the eigenvalues' inverse square roots, and then each ``Q_d^T``."""

    @staticmethod
    def whiten(cross: Tensor, *panels: Tensor) -> Tensor:
        cross, scale, *bases = promoted(cross, *panels)
        return (kronecker_matmul(bases, cross.transpose(-1, -2)) * scale).transpose(-1, -2)
