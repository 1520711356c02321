"""The dense solver: exact for any covariance, in O(n^3) time and one n x n matrix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from covary import linalg
from covary._capture import capturing, plain_autograd
from covary._tensors import broadcast_shapes, cast, features, float64_device, promoted, widest
from covary.covariance import Covariance, Dense, Leaf, Span, fits_one_block, map_rows
from covary.covariance.leaves import same_span
from covary.errors import NotPSDError
from covary.solvers.density import log_density
from covary.solvers.protocol import Conditional, Solver
from covary.solvers.tiles import lower_triangle, prepared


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
            factor = linalg.cholesky_in_place(partial(lower_triangle, prepared(wide)), covariance.dtype)
        alpha = torch.linalg.solve_triangular(factor.mT, linalg.solve_lower(factor, column), upper=True)
        if torch.is_grad_enabled() or plain_autograd():
            inverse = linalg.solve_lower(factor, torch.diag_embed(torch.ones_like(factor[..., 0])))
        else:
            inverse = linalg.invert_lower_(factor)
        return _Weights(alpha.to(dtype).to(device), [panel.to(dtype).to(device) for panel in _panels(inverse)])


def _panels(lower: Tensor) -> list[Tensor]:
    """A triangular matrix as up to eight panels of rows, cut off at the diagonal. That nearly halves work and size."""
    size = lower.shape[-1]
    step = max(-(-size // 8), 256)
    return [lower[..., start : start + step, : start + step].clone() for start in range(0, size, step)]


def _whiten(cross: Tensor, *panels: Tensor) -> Tensor:
    """``cross L^-T``."""
    cross, *factors = promoted(cross, *panels)
    return torch.cat([cross[..., : features(panel)] @ panel.transpose(-1, -2) for panel in factors], -1)


def _explained(cross: Tensor, *panels: Tensor) -> Tensor:
    whitened = _whiten(cross, *panels)
    return (whitened * whitened).sum(-1, keepdim=True)


class _Weights(Conditional):
    """``alpha = K^-1 r`` and the panels of ``L^-1``. The inverse turns every solve into a product, which exports."""

    alpha: Tensor

    def __init__(self, alpha: Tensor, panels: Sequence[Tensor]) -> None:
        super().__init__()
        self.register_buffer("alpha", alpha)
        self.names = [f"panel_{i}" for i in range(len(panels))]
        for name, panel in zip(self.names, panels, strict=True):
            self.register_buffer(name, panel)

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        if fits_one_block(cross):
            cross = Dense(cross.to_dense())  # evaluated once, for the mean and the variance
        shift, panels = cross.matmul(self.alpha).squeeze(-1), [getattr(self, name) for name in self.names]
        return shift, _Reduced(prior, cross, None, panels) if panels else prior

    def for_mean(self) -> Conditional:
        return _Weights(self.alpha, [])


class _Reduced(Leaf):
    """``prior - (left L^-T) (right L^-T)^T``. ``right`` is None when it is ``left``."""

    tileable = False

    def __init__(self, prior: Covariance, left: Covariance, right: Covariance | None, panels: Sequence[Tensor]) -> None:
        self.prior, self.left, self.right, self.panels = prior, left, right, panels
        self._variances: dict[bool, Tensor] = {}

    def _measure(self) -> torch.Size:
        shape = self.prior.shape
        return torch.Size(
            (*broadcast_shapes(shape[:-2], self.left.batch_shape, self.panels[0].shape[:-2]), *shape[-2:])
        )

    def _sides(self) -> tuple[Tensor, Tensor]:
        left = map_rows(self.left, _whiten, *self.panels)
        return left, left if self.right is None else map_rows(self.right, _whiten, *self.panels)

    def _dense(self) -> Tensor:
        left, right = self._sides()
        return self.prior._dense() - left @ right.transpose(-1, -2)

    def _diagonal(self) -> Tensor:
        if self.right is not None:
            return self.prior._diagonal() - torch.mul(*self._sides()).sum(-1)
        # People read variance, stddev and confidence_region in turn, and each would cost O(m n^2).
        with_grad = torch.is_grad_enabled()
        if with_grad not in self._variances:
            self._variances[with_grad] = map_rows(self.left, _explained, *self.panels).squeeze(-1)
        return self.prior._diagonal() - self._variances[with_grad]

    def _parts(self) -> list[Covariance]:
        return [self.prior, self.left, *([] if self.right is None else [self.right]), *map(Dense, self.panels)]

    def _with_parts(self, change: Callable[[Covariance], Covariance]) -> _Reduced:
        prior, left, *rest = map(change, self._parts())
        right = None if self.right is None else rest.pop(0)
        return _Reduced(prior, left, right, [panel.to_dense() for panel in rest])

    def _first_tensor(self) -> Tensor:
        return self.panels[0]

    def _own_tensors(self) -> list[Tensor]:
        return [tensor for part in self._parts() for tensor in part._tensors()]

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        return self._with_parts(lambda part: part._map(change))

    def _converted(self, like: Tensor) -> Covariance:
        return self._with_parts(lambda part: part.to(like))

    def _detached(self) -> Covariance:
        return self._with_parts(Covariance.detach)

    def _dtype(self) -> torch.dtype:
        return widest(self.left.dtype, self.panels[0].dtype)

    def _block(self, rows: Span, columns: Span) -> Covariance:
        everything = slice(None)
        symmetric = self.right is None and same_span(rows, columns)
        right = None if symmetric else (self.left if self.right is None else self.right)._take(columns, everything)
        return _Reduced(self.prior._take(rows, columns), self.left._take(rows, everything), right, self.panels)

    def _transposed(self) -> Covariance:
        return self if self.right is None else _Reduced(self.prior.mT, self.right, self.left, self.panels)
