"""The leaf of a posterior: a prior, less what the observations explain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from covary import settings
from covary._runtime.capture import exporting_onnx, needs_plain_autograd
from covary._runtime.tensors import broadcast_shapes, cast, exact_product, feature_count, promoted
from covary._runtime.workspace import pooled_matmul
from covary.covariance.base import Covariance, Span
from covary.covariance.blocks import map_rows
from covary.covariance.leaves import Dense, Leaf, same_span


def floor_variance(variance: Tensor, prior: Tensor) -> Tensor:
    """Posterior variances, no lower than the share of their prior's that rounding in their dtype leaves uncertain."""
    if settings.explicit(settings.min_variance, variance.dtype) is not None:
        return variance
    return torch.maximum(variance, settings.min_variance.value(variance.dtype) * prior)


class Reduced(Leaf):
    """``prior - (left L^-T) (right L^-T)^T``. ``right`` is None when it is ``left``."""

    is_tileable = False
    _is_posterior = True

    def __init__(
        self,
        prior: Covariance,
        left: Covariance,
        right: Covariance | None,
        panels: Sequence[Tensor],
        result: torch.dtype,
    ) -> None:
        self.prior, self.left, self.right, self.panels, self.result = prior, left, right, panels, result
        self._variances: dict[bool, Tensor] = {}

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
        def of_rows(cross: Tensor, *panels: Tensor) -> Tensor:
            recorded = needs_plain_autograd() or any(tensor.requires_grad for tensor in (cross, *panels))
            if not recorded and type(self).whiten is Reduced.whiten:  # each panel's product is summed while in cache
                cross, *factors = promoted(cross, *panels)
                parts = (pooled_matmul(cross[..., : panel.shape[-1]], panel.mT) for panel in factors)
                return reduce(torch.add, (torch.linalg.vector_norm(p, dim=-1, keepdim=True).square_() for p in parts))
            whitened = self.whiten(cross, *panels)
            return (whitened * whitened).sum(-1, keepdim=True)

        return map_rows(self.left, of_rows, *self.panels).squeeze(-1)

    def _sides(self) -> tuple[Tensor, Tensor]:
        left = map_rows(self.left, self.whiten, *self.panels)
        return left, left if self.right is None else map_rows(self.right, self.whiten, *self.panels)

    def compute_dense(self) -> Tensor:
        left, right = self._sides()
        return cast(self.prior.compute_dense() - exact_product(left, right.transpose(-1, -2)), self.result)

    def compute_diagonal(self) -> Tensor:
        if self.right is not None:
            return cast(self.prior.compute_diagonal() - torch.mul(*self._sides()).sum(-1), self.result)
        # People read variance, stddev and confidence_region in turn, and each would cost O(m n^2).
        with_grad = torch.is_grad_enabled()
        if with_grad not in self._variances:
            self._variances[with_grad] = self.explained_variance()
        prior = self.prior.compute_diagonal()
        variance = prior - self._variances[with_grad]
        variance = floor_variance(variance, prior) if self._is_posterior else variance
        return cast(variance, self.result)

    def _parts(self) -> list[Covariance]:
        return [self.prior, self.left, *([] if self.right is None else [self.right]), *map(Dense, self.panels)]

    def _with_parts(self, change: Callable[[Covariance], Covariance]) -> Reduced:
        prior, left, *rest = map(change, self._parts())
        right = None if self.right is None else rest.pop(0)
        return type(self)(prior, left, right, [panel.to_dense() for panel in rest], self.result)

    def first_tensor(self) -> Tensor:
        return self.panels[0]

    def tensors(self) -> list[Tensor]:
        return [tensor for part in self._parts() for tensor in part.tensors()]

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        return self._with_parts(lambda part: part.map_tensors(change))

    def converted_like(self, like: Tensor) -> Covariance:
        moved = self._with_parts(lambda part: part.to(like.device, torch.promote_types(part.dtype, like.dtype)))
        moved.result = like.dtype
        return moved

    def detach(self) -> Covariance:
        return self._with_parts(Covariance.detach)

    def compute_dtype(self) -> torch.dtype:
        return self.result

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        everything = slice(None)
        symmetric = self.right is None and same_span(rows, columns)
        right = None if symmetric else (self.left if self.right is None else self.right).submatrix(columns, everything)
        return type(self)(
            self.prior.submatrix(rows, columns), self.left.submatrix(rows, everything), right, self.panels, self.result
        )

    def transposed(self) -> Covariance:
        return (
            self if self.right is None else type(self)(self.prior.mT, self.right, self.left, self.panels, self.result)
        )


class Reduction(Reduced):
    """The same over a prior of zeros. It is one negative term of a sum, so its diagonal has no floor."""

    _is_posterior = False
