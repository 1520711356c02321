"""A covariance that runs a user's kernel when it is read, and first checks that the kernel still gives the same."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from covary.covariance import Covariance, Leaf, Span


@dataclass(eq=False, repr=False)
class Guarded(Leaf):
    """``inner``, which is read only after ``check`` has not raised."""

    inner: Covariance
    check: Callable[[], None]

    is_tileable = False

    def __reduce__(self) -> Any:
        return Covariance.detach, (self.inner,)

    def compute_shape(self) -> torch.Size:
        return self.inner.shape

    def compute_dense(self) -> Tensor:
        self.check()
        return self.inner.compute_dense()

    def compute_diagonal(self) -> Tensor:
        self.check()
        return self.inner.compute_diagonal()

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        return replace(self, inner=self.inner.submatrix(rows, columns))

    def transposed(self) -> Covariance:
        return replace(self, inner=self.inner.mT)

    def converted_like(self, like: Tensor) -> Covariance:
        return replace(self, inner=self.inner.to(like))

    def detach(self) -> Covariance:
        return replace(self, inner=self.inner.detach())

    def compute_dtype(self) -> torch.dtype:
        return self.inner.dtype

    def first_tensor(self) -> Tensor:
        return self.inner.first_tensor()

    def tensors(self) -> list[Tensor]:
        return self.inner.tensors()

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        return replace(self, inner=self.inner.map_tensors(change))
