"""The dense solver: exact for any covariance, in O(n^3) time and one n x n matrix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from covary import linalg
from covary._capture import capturing, plain_autograd
from covary._tensors import broadcast_shapes, cast, float64_device, promoted
from covary.covariance import Covariance, Dense, Leaf, Span, fits_one_block, map_rows
from covary.covariance.leaves import same_span
from covary.errors import NotPSDError
from covary.solvers.density import log_density
from covary.solvers.protocol import Conditional, Solver
from covary.solvers.tiles import Tiles, prepared


@dataclass(frozen=True)
class Cholesky(Solver):
    """Dense Cholesky factorisation."""

    def log_density(self, covariance: Covariance, residual: Tensor) -> Tensor:
        precision = covariance.dtype
        dtype = torch.promote_types(precision, residual.dtype)
        try:
            return self._log_density(covariance, cast(residual, dtype), precision)
        except NotPSDError:
            if dtype == torch.float64:
                raise
        # What float32 cannot factorise is more often ill-conditioned than indefinite.
        wide = residual.to(float64_device(residual.device)).double()
        return self._log_density(covariance.to(wide.device), wide, precision).to(dtype).to(residual.device)

    def _log_density(self, covariance: Covariance, residual: Tensor, precision: torch.dtype) -> Tensor:
        if any(leaf._dtype() != residual.dtype for leaf in covariance._leaves()):
            covariance = covariance.to(residual.dtype)
        own = covariance.batch_shape
        batch = broadcast_shapes(own, residual.shape[:-1])
        if not batch:
            return log_density(covariance, residual.unsqueeze(-1), precision).squeeze(-1)
        # Leading dimensions that the covariance lacks are samples, which share one factor as its columns.
        samples, shared = batch[: len(batch) - len(own)], batch[len(batch) - len(own) :]
        if not capturing() and shared != own:
            covariance = covariance.expand(*shared, -1, -1)
        full = residual.expand(*batch, -1)
        columns = full.flatten(0, len(samples) - 1).movedim(0, -1) if samples else full.unsqueeze(-1)
        return log_density(covariance, columns, precision).movedim(-1, 0).reshape(batch)

    def condition(self, covariance: Covariance, residual: Tensor) -> Conditional:
        dtype, device = torch.promote_types(covariance.dtype, residual.dtype), residual.device
        column = residual.to(float64_device(device)).double().unsqueeze(-1)
        wide = covariance.to(column.device).double()
        if torch.is_grad_enabled() or plain_autograd():
            factor = linalg.cholesky(wide.to_dense())
        else:
            factor = linalg.cholesky_in_place(Tiles(prepared(wide)).build, covariance.dtype)
        alpha = torch.linalg.solve_triangular(factor.mT, linalg.solve_lower(factor, column), upper=True)
        if torch.is_grad_enabled() or plain_autograd():
            inverse = linalg.solve_lower(factor, torch.diag_embed(torch.ones_like(factor[..., 0])))
        else:
            inverse = linalg.invert_lower_(factor)
        return _Weights(alpha.to(dtype).to(device), inverse.to(dtype).to(device))


class _Weights(Conditional):
    """``alpha = K^-1 r`` and ``L^-1``. Holding the inverse turns every solve into a product, which exports."""

    alpha: Tensor
    inverse_factor: Tensor | None

    def __init__(self, alpha: Tensor, inverse_factor: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("alpha", alpha)
        self.register_buffer("inverse_factor", inverse_factor)

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        if fits_one_block(cross):
            cross = Dense(cross.to_dense())  # evaluated once, for the mean and the variance
        shift = cross.matmul(self.alpha).squeeze(-1)
        inverse_factor = self.inverse_factor
        return shift, prior if inverse_factor is None else _Reduced(prior, cross, None, inverse_factor)

    def for_mean(self) -> Conditional:
        return _Weights(self.alpha, None)


class _Reduced(Leaf):
    """``prior - (left R) (right R)^T`` with ``R = L^-T``. ``right`` is None when it is ``left``."""

    tileable = False

    def __init__(self, prior: Covariance, left: Covariance, right: Covariance | None, inverse_factor: Tensor) -> None:
        self.prior, self.left, self.right, self.inverse_factor = prior, left, right, inverse_factor
        self._variances: dict[bool, Tensor] = {}

    @property
    def shape(self) -> torch.Size:
        shape = self.prior.shape
        batch = broadcast_shapes(shape[:-2], self.left.batch_shape, self.inverse_factor.shape[:-2])
        return torch.Size((*batch, *shape[-2:]))

    def _whiten(self, cross: Tensor) -> Tensor:
        cross, inverse_factor = promoted(cross, self.inverse_factor)
        return cross @ inverse_factor.transpose(-1, -2)

    def _dense(self) -> Tensor:
        left = map_rows(self.left, self._whiten)
        right = left if self.right is None else map_rows(self.right, self._whiten)
        return self.prior._dense() - left @ right.transpose(-1, -2)

    def _diagonal(self) -> Tensor:
        if self.right is not None:
            return self.prior._diagonal() - (
                map_rows(self.left, self._whiten) * map_rows(self.right, self._whiten)
            ).sum(-1)
        # People read variance, stddev and confidence_region in turn, and each would cost O(m n^2).
        with_grad = torch.is_grad_enabled()
        if with_grad not in self._variances:
            explained = map_rows(self.left, lambda block: self._whiten(block).square().sum(-1, keepdim=True))
            self._variances[with_grad] = self.prior._diagonal() - explained.squeeze(-1)
        return self._variances[with_grad].clone()

    def _parts(self) -> list[Covariance]:
        return [self.prior, self.left, *([] if self.right is None else [self.right]), Dense(self.inverse_factor)]

    def _with_parts(self, change: Callable[[Covariance], Covariance]) -> _Reduced:
        prior, left, *right, inverse_factor = map(change, self._parts())
        return _Reduced(prior, left, right[0] if right else None, inverse_factor.to_dense())

    def _own_tensors(self) -> list[Tensor]:
        return [tensor for part in self._parts() for tensor in part._tensors()]

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        return self._with_parts(lambda part: part._map(change))

    def _converted(self, like: Tensor) -> Covariance:
        return self._with_parts(lambda part: part.to(like))

    def _detached(self) -> Covariance:
        return self._with_parts(Covariance.detach)

    def _dtype(self) -> torch.dtype:
        return torch.promote_types(self.left.dtype, self.inverse_factor.dtype)

    def _block(self, rows: Span, columns: Span) -> Covariance:
        everything = slice(None)
        symmetric = self.right is None and same_span(rows, columns)
        right = None if symmetric else (self.left if self.right is None else self.right)._take(columns, everything)
        return _Reduced(self.prior._take(rows, columns), self.left._take(rows, everything), right, self.inverse_factor)

    def _transposed(self) -> Covariance:
        return self if self.right is None else _Reduced(self.prior.mT, self.right, self.left, self.inverse_factor)
