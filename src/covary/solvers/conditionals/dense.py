"""The dense solver's posterior, and how new observations extend a factorization without repeating it.

With ``K = [[A, B], [B^T, C]]`` and the Schur complement ``C - B^T A^-1 B = M M^T``, the new observations add the rows
``M^-1 [-B^T A^-1, I]`` to ``L^-1``. That needs only solves with A, so it extends a structured posterior too.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from covary import linalg
from covary._runtime import sizes
from covary._runtime.tensors import cast, has_float64, identity_like
from covary.covariance import Covariance, Dense, Reduced, fits_one_block, map_rows
from covary.solvers.conditionals.buffers import widen_to_match
from covary.solvers.conditionals.factored import FactoredConditional, Whitener, posterior_needs_float64
from covary.solvers.protocol import Conditional


def row_panels(lower: Tensor) -> list[Tensor]:
    """A triangular matrix as up to eight panels of rows, cut off at the diagonal. That nearly halves work and size."""
    size = lower.shape[-1]
    step = max(-(-size // 8), sizes.block_side(sizes.MIN_WHITENER_PANEL, lower.device))
    return [lower[..., start : start + step, : start + step].clone() for start in range(0, size, step)]


class Extensible(Conditional):
    """A conditional on ``count`` observations that can solve with their covariance, and so take k more in O(n^2 k)."""

    count: int

    @abstractmethod
    def solve(self, columns: Tensor) -> Tensor:
        """``K^-1 columns``, for float64 ``[..., n, k]``."""

    def with_observations(self, covariance: Covariance, residual: Tensor) -> Conditional | None:
        stored = next(self.buffers())
        if not has_float64(stored.device):
            return None
        old, new, wide = slice(0, self.count), slice(self.count, None), covariance.double()
        cross, own, column = (
            wide.submatrix(old, new).to_dense(),
            wide.submatrix(new, new),
            residual.double().unsqueeze(-1),
        )
        solved = self.solve(cross)
        factor = linalg.cholesky(own.to_dense() - cross.mT @ solved)
        identity = identity_like(factor)
        rows = linalg.solve_lower(factor, torch.cat([-solved.mT.expand(*factor.shape[:-1], -1), identity], -1))
        alpha, min_pivot = rows.mT @ (rows @ column), factor.diagonal(dim1=-2, dim2=-1).amin(-1).square()
        if stored.dtype != torch.float64 and posterior_needs_float64(own.diagonal().amax(-1), min_pivot, alpha, column):
            return None
        return self._with_rows(alpha.to(stored), rows.to(stored))

    def _with_rows(self, alpha: Tensor, rows: Tensor) -> Conditional:
        """This conditional with new ``rows [..., k, n + k]`` of ``L^-1``, and their contribution to alpha."""
        return _WithAddedRows(self, DenseConditional(alpha, [rows], self.needs_float64))


class DenseConditional(FactoredConditional, Extensible):
    """Its whitener is ``L^-1``, in `row_panels`. The inverse turns every solve into a product, which exports."""

    def __init__(self, alpha: Tensor, panels: Sequence[Tensor], needs_float64: bool) -> None:
        super().__init__(alpha, Whitener(Reduced, panels), needs_float64)
        self.count = alpha.shape[-2]

    def _operands(self, prior: Covariance, cross: Covariance) -> tuple[Covariance, Covariance]:
        if self.needs_float64:
            prior, cross = widen_to_match(self.alpha, prior, cross)
        if fits_one_block(cross) or (cross.shape.numel() <= sizes.KEPT_CROSS_ENTRIES and not cross.requires_grad):
            cross = Dense(map_rows(cross, lambda rows: rows))  # evaluated once, for the mean and the variance
        return prior, cross

    def solve(self, columns: Tensor) -> Tensor:
        panels = (cast(panel, columns.dtype) for panel in self.factors)
        parts = [self._padded(panel.mT @ (panel @ columns[..., : panel.shape[-1], :])) for panel in panels]
        return sum(parts[1:], parts[0])

    def _padded(self, columns: Tensor) -> Tensor:
        return pad(columns, (0, 0, 0, self.count - columns.shape[-2]))

    def _with_rows(self, alpha: Tensor, rows: Tensor) -> DenseConditional:
        panels, added = self.factors, (0, rows.shape[-2])
        if panels[-1].shape[-2] < sizes.MIN_WHITENER_PANEL:  # or one point at a time would leave a panel for each
            rows = torch.cat([pad(panels.pop(), added).expand(*rows.shape[:-2], -1, -1), rows], -2)
        return DenseConditional(pad(self.alpha, (0, 0, *added)) + alpha, [*panels, rows], self.needs_float64)


class _WithAddedRows(Extensible):
    """A structured conditional on the first observations, and the rows of ``L^-1`` that the others have added."""

    def __init__(self, first: Conditional, others: DenseConditional) -> None:
        super().__init__()
        self.count, self.needs_float64 = others.count, others.needs_float64
        self.first: Any = first
        self.others = others

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        shift, covariance = self.first.predict(prior, cross.submatrix(slice(None), slice(0, self.first.count)))
        further, covariance = self.others.predict(covariance, cross)
        return shift + further, covariance

    def solve(self, columns: Tensor) -> Tensor:
        return self.others._padded(self.first.solve(columns[..., : self.first.count, :])) + self.others.solve(columns)

    def _with_rows(self, alpha: Tensor, rows: Tensor) -> Conditional:
        return _WithAddedRows(self.first, self.others._with_rows(alpha, rows))

    def for_mean(self) -> Conditional:
        return _WithAddedRows(self.first.for_mean(), self.others.for_mean())
