"""The leaf of a posterior: a prior, less what the observations explain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from covary import settings
from covary._runtime import sizes
from covary._runtime.capture import exporting_onnx, is_plain_eager, needs_plain_autograd, suits_numpy
from covary._runtime.tensors import broadcast_shapes, cast, exact_product, feature_count, promoted
from covary._runtime.threads import map_ranges, one_blas_thread, thread_count
from covary._runtime.workspace import pooled_matmul
from covary.covariance.base import Covariance, Span
from covary.covariance.blocks import map_rows
from covary.covariance.leaf import Leaf, same_span
from covary.covariance.stored import Dense


def floor_variance(variance: Tensor, prior: Tensor) -> Tensor:
    """Posterior variances, clamped to at least the fraction of their prior's that rounding leaves uncertain."""
    if settings.explicit(settings.min_variance, variance.dtype) is not None:
        return variance
    # In float64 the setting's default is far above rounding, and would swamp what is left of a large constant term.
    share = 1e-13 if variance.dtype == torch.float64 else settings.min_variance.value(variance.dtype)
    return torch.maximum(variance, share * prior)


def _suits_openblas(cross: Tensor, panels: Sequence[Tensor]) -> bool:
    is_large = cross.numel() * sum(panel.shape[-2] for panel in panels) >= sizes.OPENBLAS_MIN_PRODUCTS
    return is_large and is_plain_eager() and all(t.dim() == 2 and suits_numpy(t) for t in (cross, *panels))


def _squared_norms(cross: Tensor, panels: Sequence[Tensor]) -> Tensor:
    """``[m, 1]``, of the whitened rows. With a share of them each, the threads never wait for one another."""
    rows, factors = cross.numpy(), [panel.numpy() for panel in panels]

    def of_range(start: int, stop: int) -> Any:
        with np.errstate(all="ignore"):
            parts = (factor @ rows[start:stop, : factor.shape[-1]].T for factor in factors)
            return sum(np.einsum("ij,ij->j", part, part) for part in parts)

    with one_blas_thread():
        norms = map_ranges(of_range, len(rows), -(-len(rows) // thread_count()))
    return torch.from_numpy(np.concatenate(norms)).unsqueeze(-1)


class Conditioned(Leaf):
    """A posterior covariance, ``prior - left K^-1 right^T``. A subclass says how ``K^-1`` is applied.

    Args:
        prior: The prior covariance ``[..., m, k]`` of the test points.
        left: The covariance ``[..., m, n]`` of the rows with the observations.
        right: That of the columns, ``[..., k, n]``, or None if it is ``left``.
        result: The dtype of the entries.
    """

    is_tileable = False

    def __init__(self, prior: Covariance, left: Covariance, right: Covariance | None, result: torch.dtype) -> None:
        self.prior, self.left, self.right, self.result = prior, left, right, result
        # People read variance, stddev and confidence_region in turn, and each would cost O(m n^2).
        self.explained: dict[bool, Tensor] = {}  # keyed by whether gradients are enabled

    def replace(self, **fields: Any) -> Self:
        return super().replace(**fields, explained={})

    def operands(self) -> list[Covariance]:
        """The covariances that it is computed from. A subclass appends its own, here and in `map_operands`."""
        return [self.prior, self.left, *([] if self.right is None else [self.right])]

    def map_operands(self, change: Callable[[Covariance], Covariance]) -> Self:
        """The same leaf over changed `operands`, visited in their order."""
        prior, left = change(self.prior), change(self.left)
        return self.replace(prior=prior, left=left, right=None if self.right is None else change(self.right))

    def tensors(self) -> list[Tensor]:
        return [tensor for operand in self.operands() for tensor in operand.tensors()]

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        return self.map_operands(lambda operand: operand.map_tensors(change))

    def detach(self) -> Covariance:
        return self.map_operands(Covariance.detach)

    @property
    def dtype(self) -> torch.dtype:
        return self.result

    @property
    def mT(self) -> Covariance:
        return self if self.right is None else self.replace(prior=self.prior.mT, left=self.right, right=self.left)

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        everything, symmetric = slice(None), self.right is None and same_span(rows, columns)
        right = None if symmetric else (self.left if self.right is None else self.right).submatrix(columns, everything)
        prior, left = self.prior.submatrix(rows, columns), self.left.submatrix(rows, everything)
        return self.replace(prior=prior, left=left, right=right)


class Reduced(Conditioned):
    """``prior - (left L^-T) (right L^-T)^T`` with ``L L^T = K``, where ``panels`` are the blocks of rows of ``L^-1``.

    A panel omits the zeros to the right of the diagonal. For another root of ``K^-1``, override `whiten`.
    """

    _is_posterior = True

    def __init__(
        self,
        prior: Covariance,
        left: Covariance,
        right: Covariance | None,
        panels: Sequence[Tensor],
        result: torch.dtype,
    ) -> None:
        super().__init__(prior, left, right, result)
        self.panels = panels

    def compute_shape(self) -> torch.Size:
        shape = self.prior.shape
        return torch.Size(
            (
                *broadcast_shapes(shape[:-2], self.left.batch_shape, *[panel.shape[:-2] for panel in self.panels]),
                *shape[-2:],
            )
        )

    @staticmethod
    def whiten(cross: Tensor, *panels: Tensor) -> Tensor:
        """``cross L^-T``."""
        cross, *factors = promoted(cross, *panels)
        if cross.dtype == torch.float64 and exporting_onnx():
            # In float64, ONNX Runtime copies the right operand at each call. For few points that is most of the work.
            # The spare row keeps it from fusing the transposition into a product, which older versions cannot run.
            columns = torch.nn.functional.pad(cross.transpose(-1, -2), (0, 0, 0, 1))
            return torch.cat([panel @ columns[..., : feature_count(panel), :] for panel in factors], -2).transpose(
                -1, -2
            )
        return torch.cat(
            [exact_product(cross[..., : feature_count(panel)], panel.transpose(-1, -2)) for panel in factors], -1
        )

    def explained_variance(self) -> Tensor:
        """``[..., m]``: the diagonal of ``left K^-1 left^T``."""

        def of_rows(cross: Tensor, *panels: Tensor) -> Tensor:
            recorded = needs_plain_autograd() or any(tensor.requires_grad for tensor in (cross, *panels))
            if not recorded and type(self).whiten is Reduced.whiten:  # each panel's product is summed while in cache
                cross, *factors = promoted(cross, *panels)
                if _suits_openblas(cross, factors):
                    return _squared_norms(cross, factors)
                parts = (pooled_matmul(cross[..., : panel.shape[-1]], panel.mT) for panel in factors)
                return reduce(torch.add, (torch.linalg.vector_norm(p, dim=-1, keepdim=True).square_() for p in parts))
            whitened = self.whiten(cross, *panels)
            return (whitened * whitened).sum(-1, keepdim=True)

        left = self.left
        # Blocks would only slow the products of a matrix that is small enough to have been stored.
        is_stored = type(left) is Dense and not needs_plain_autograd()
        if is_stored and self.shape[:-1].numel() * left.shape[-1] <= sizes.KEPT_CROSS_ENTRIES:
            return of_rows(left.compute_dense(), *self.panels).squeeze(-1)
        return map_rows(left, of_rows, *self.panels).squeeze(-1)

    def _sides(self) -> tuple[Tensor, Tensor]:
        left = map_rows(self.left, self.whiten, *self.panels)
        return left, left if self.right is None else map_rows(self.right, self.whiten, *self.panels)

    def compute_dense(self) -> Tensor:
        left, right = self._sides()
        return cast(self.prior.compute_dense() - exact_product(left, right.transpose(-1, -2)), self.result)

    def compute_diagonal(self) -> Tensor:
        if self.right is not None:
            return cast(self.prior.compute_diagonal() - torch.mul(*self._sides()).sum(-1), self.result)
        with_grad = torch.is_grad_enabled()
        if with_grad not in self.explained:
            self.explained[with_grad] = self.explained_variance()
        prior = self.prior.compute_diagonal()
        variance = prior - self.explained[with_grad]
        variance = floor_variance(variance, prior) if self._is_posterior else variance
        return cast(variance, self.result)

    def operands(self) -> list[Covariance]:
        return [*super().operands(), *map(Dense, self.panels)]

    def map_operands(self, change: Callable[[Covariance], Covariance]) -> Self:
        changed = super().map_operands(change)
        changed.panels = [change(Dense(panel)).to_dense() for panel in self.panels]
        return changed

    def first_tensor(self) -> Tensor:
        return self.panels[0]

    def converted_like(self, like: Tensor) -> Covariance:
        moved = self.map_operands(lambda part: part.to(like.device, torch.promote_types(part.dtype, like.dtype)))
        moved.result = like.dtype
        return moved


class Reduction(Reduced):
    """The same over a prior of zeros. It is one negative term of a sum, so its diagonal has no floor."""

    _is_posterior = False
