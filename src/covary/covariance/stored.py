"""The leaves that store their entries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from covary._runtime.capture import capturing
from covary._runtime.tensors import cast_like, diagonal_of, identity_mask, promoted
from covary.covariance.base import Covariance, Span
from covary.covariance.leaf import Leaf, same_span
from covary.covariance.pairing import Anchor, NotPairable, Pairable
from covary.covariance.pairwise import Formula, Zero, matching


class _Stored(Leaf):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def compute_shape(self) -> torch.Size:
        return self.tensor.shape

    def compute_dense(self) -> Tensor:
        return self.tensor

    def tensors(self) -> list[Tensor]:
        return [self.tensor]

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(change(self.tensor))


class Dense(_Stored):
    """A lazy matrix whose entries are ``tensor [..., n, m]``."""

    is_tileable = False  # the gradient of each block would be as large as the whole

    def compute_diagonal(self) -> Tensor:
        return diagonal_of(self.tensor)

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        return Dense(self.tensor[..., rows, :][..., columns])

    @property
    def mT(self) -> Covariance:
        return Dense(self.tensor.transpose(-1, -2))


class Triangular(Dense):
    """A lower or ``upper`` triangular ``tensor [..., n, n]``, which solves by substitution."""

    def __init__(self, tensor: Tensor, upper: bool = False) -> None:
        super().__init__(tensor)
        self.upper = upper

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(change(self.tensor), self.upper)

    @property
    def mT(self) -> Covariance:
        return Triangular(self.tensor.transpose(-1, -2), not self.upper)

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        return self if same_span(rows, columns) and same_span(rows, slice(None)) else super().submatrix(rows, columns)

    def with_batch_op(self, operation: Callable[[Tensor], Tensor]) -> Covariance:
        return self.map_tensors(operation)

    def solve_columns(self, rhs: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(*promoted(self.tensor, rhs), upper=self.upper)

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Any, Any]:
        quadratic = None
        if inv_quad_rhs is not None:
            rhs = inv_quad_rhs.unsqueeze(-1) if inv_quad_rhs.dim() == 1 else inv_quad_rhs
            quadratic = (rhs * self.solve_columns(rhs)).sum((-2, -1) if reduce_inv_quad else -2)
        return quadratic, self.diagonal().log().sum(-1) if logdet else None


class Constant(_Stored, Pairable):
    """A ``[..., 1, 1]`` factor or term. In a sum or product, it is never the first part."""

    def compute_diagonal(self) -> Tensor:
        return self.tensor[..., 0]

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        return self

    def anchor(self) -> Anchor:
        return Anchor("Constant")

    def cross_with(self, anchor: Anchor) -> Covariance:
        if anchor.kind != "Constant":
            raise NotPairable
        return self


class Diagonal(_Stored, Pairable):
    """``diag(tensor)`` for ``tensor [..., n]``: noise or jitter, which no two points share."""

    def compute_shape(self) -> torch.Size:
        return torch.Size((*self.tensor.shape, self.tensor.shape[-1]))

    def compute_dense(self) -> Tensor:
        if capturing():
            return self.tensor.unsqueeze(-1) * identity_mask(self.tensor).to(self.tensor.dtype)
        return torch.diag_embed(self.tensor)

    def compute_diagonal(self) -> Tensor:
        return self.tensor

    def has_fast_matmul(self) -> bool:
        return True

    def fast_matmul(self, other: Tensor) -> Tensor:
        return self.tensor.unsqueeze(-1) * other

    def rescaled(self, rows: Tensor, columns: Tensor) -> Covariance:
        return Diagonal(rows * self.tensor * columns)

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        if isinstance(rows, slice) and same_span(rows, columns):
            return Diagonal(self.tensor[..., rows])
        if _precedes(rows, columns) or _precedes(columns, rows):
            return Zero(self.tensor[..., rows, None], self.tensor[..., columns, None])
        labeled = torch.stack([torch.ones_like(self.tensor).cumsum(-1), self.tensor], -1)
        return Formula(matching, labeled).submatrix(rows, columns)

    def anchor(self) -> Anchor:
        return Anchor("Diagonal", self.tensor.unsqueeze(-1))

    def cross_with(self, anchor: Anchor) -> Covariance:
        if anchor.kind != "Diagonal":
            raise NotPairable
        return Zero(self.tensor.unsqueeze(-1), anchor.inputs)


class LazyJoint(Leaf):
    """A covariance with the stored diagonal ``variance [..., n]``. ``joint()`` computes the whole matrix on request."""

    is_tileable = False

    def __init__(self, variance: Tensor, joint: Callable[[], Tensor]) -> None:
        self.variance, self.joint = variance, joint

    def compute_shape(self) -> torch.Size:
        return torch.Size((*self.variance.shape, self.variance.shape[-1]))

    def compute_dense(self) -> Tensor:
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.variance.requires_grad):
            return cast_like(self.joint(), self.variance)

    def compute_diagonal(self) -> Tensor:
        return self.variance

    def tensors(self) -> list[Tensor]:
        return [self.variance]

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        return LazyJoint(change(self.variance), self.joint)

    def prepared(self) -> Leaf:
        return Dense(self.compute_dense())

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        return self.prepared().submatrix(rows, columns)


def _precedes(first: Span, second: Span) -> bool:
    if not (isinstance(first, slice) and isinstance(second, slice)):
        return False
    return isinstance(first.stop, int) and isinstance(second.start, int) and 0 <= first.stop <= second.start
