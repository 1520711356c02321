"""The arithmetic of inducing points, in whitened coordinates.

With ``L L^T = Kzz``, ``A = Kxz L^-T`` and ``L^-1 (u - m_z) ~ N(w, R R^T)``, q(f) has the mean ``m_x + A w`` and the
covariance ``Kxx - A A^T + (A R) (A R)^T``.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.capture import needs_plain_autograd, unwrapped
from covary._runtime.speculation import read_flag
from covary._runtime.tensors import cast, cast_like, float64_device
from covary._runtime.workspace import pooled_mul
from covary.covariance import Covariance, Dense, Diagonal, Reduced, Root, fits_one_block
from covary.covariance.reduced import Reduction
from covary.covariance.tiling import dense_with_adjoint
from covary.linalg import ClosedForm
from covary.solvers.conditionals.buffers import widen_to_match
from covary.solvers.conditionals.dense import row_panels
from covary.solvers.conditionals.factored import FactoredConditional, Whitener
from covary.variational import marginals
from covary.variational.basis import times_lower, whiten


class Whitened(NamedTuple):
    """``w [..., M, 1]`` and ``R [..., M, M]``, which a point mass lacks. R is lower triangular unless ``rotated``."""

    mean: Tensor
    root: Tensor | None
    rotated: bool = False

    def divergence(self) -> Tensor:
        """The KL divergence from a standard normal; for a point mass, minus that normal's log density."""
        size, distance = self.mean.shape[-2], self.mean.square().sum((-2, -1))
        if self.root is None:
            return 0.5 * (distance + size * math.log(2 * math.pi))
        return 0.5 * (distance - size) + (
            _root_term(self.root) if needs_plain_autograd() else _RootTerm.apply(None, self.root)
        )


def _root_term(root: Tensor) -> Tensor:
    """The part of the divergence that depends on R."""
    return 0.5 * pooled_mul(root, root).sum((-2, -1)) - root.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1)


class _RootTerm(ClosedForm):
    """Its gradient takes one pass over R, where autograd takes six."""

    @staticmethod
    def reference(fixed: None, root: Tensor) -> Tensor:
        return _root_term(root)

    @staticmethod
    def forward(ctx: Any, fixed: None, root: Tensor) -> Tensor:
        return _root_term(root)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]) -> Any:
        (root,) = inputs
        result = pooled_mul(root, upstream[..., None, None])
        result.diagonal(dim1=-2, dim2=-1).sub_(upstream.unsqueeze(-1) / root.diagonal(dim1=-2, dim2=-1))
        return [result]


class Factored(NamedTuple):
    """``Kzz`` with its jitter, and ``L``, both in float64."""

    matrix: Tensor
    factor: Tensor


def factorize(inducing: Covariance, jitter: float) -> Factored:
    """In float64 from the kernel's features on: the rounding of float32 entries can exceed the jitter."""
    matrix = dense_with_adjoint(inducing.to(float64_device(inducing.device), torch.float64).add_jitter(jitter))
    return Factored(matrix, linalg.cholesky(matrix))


def working_precision(factor: Tensor, like: Tensor) -> Tensor:
    """``like``, unless its rounding of ``Kxz`` would show beside the smallest pivot; then the float64 factor."""
    if like.dtype == factor.dtype or needs_plain_autograd():
        return like
    pivots = factor.detach().diagonal(dim1=-2, dim2=-1).square()
    shows = unwrapped(torch.finfo(like.dtype).eps * pivots.amax(-1) > 0.1 * pivots.amin(-1))
    return factor if read_flag(shows.any()) else like


def project(prior: Covariance, cross: Covariance, inducing: Factored, q: Whitened) -> tuple[Tensor, Covariance]:
    """q(f) for a single use: the shift ``A w [..., n]`` of its mean, and its covariance.

    Args:
        prior: ``Kxx [..., n, n]``.
        cross: ``Kxz [..., n, M]``.
        inducing: ``Kzz`` and its factor.
        q: q(u), in whitened coordinates.
    """
    result = cross.zero_scalar()
    like = working_precision(inducing.factor, result)
    if q.root is not None and not q.rotated and marginals.applies(cross, inducing.matrix, q.mean, q.root):
        shift, change = marginals.projected(cross.to(like), *inducing, q.mean, q.root, result.dtype)
        return shift, prior + change
    basis = cast_like(whiten(cross.to(like).to_dense(), *inducing), result)
    covariance = prior - Root(basis)
    if q.root is not None:
        root = cast_like(q.root, result)
        covariance = covariance + Root((torch.matmul if q.rotated else times_lower)(basis, root))
    return (basis @ cast_like(q.mean, result)).squeeze(-1), covariance


class Projection(FactoredConditional):
    """`project` with every solve done in advance. A prediction is then only matrix products, which can be exported.

    It is the noiseless posterior given the inducing values, with ``alpha = L^-T w``, plus q's own ``(A R) (A R)^T``.
    """

    root_weights: Tensor | None
    jitter: Tensor

    def __init__(self, factor: Tensor, q: Whitened, jitter: float, result: Tensor) -> None:
        like, inverse = working_precision(factor, result), linalg.invert_lower(factor)
        alpha = cast_like(inverse.mT @ cast_like(q.mean, factor), like)
        super().__init__(alpha, Whitener(Reduced, row_panels(cast_like(inverse, like))), needs_float64=like is factor)
        root_weights = None if q.root is None else cast_like(cast_like(q.root, factor).mT @ inverse, like)
        self.register_buffer("root_weights", root_weights)
        self.register_buffer("jitter", like.new_full((), jitter))

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        dtype = cross.dtype
        prior, cross = widen_to_match(self.alpha, prior, cross)
        if fits_one_block(cross):
            cross = Dense(cross.to_dense())  # evaluated once, for the mean and the variance
        shift, factors = cast(self._mean_shift(cross), dtype), self.factors
        if not factors:
            return shift, prior
        covariance: Covariance = Reduced(prior.add_jitter(self.jitter), cross, None, factors, dtype)
        if self.root_weights is not None:
            zero = Diagonal(torch.zeros_like(shift))
            covariance = covariance - Reduction(zero, cross, None, [self.root_weights], dtype)
        return shift, covariance
