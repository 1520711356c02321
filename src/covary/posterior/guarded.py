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

    _tileable = False

    def __reduce__(self) -> Any:
        return Covariance.detach, (self.inner,)

    def _measure(self) -> torch.Size:
        return self.inner.shape

    def _dense(self) -> Tensor:
        self.check()
        return self.inner._dense()

    def _diagonal(self) -> Tensor:
        self.check()
        return self.inner._diagonal()

    def _block(self, rows: Span, columns: Span) -> Covariance:
        return replace(self, inner=self.inner._take(rows, columns))

    def _transposed(self) -> Covariance:
        return replace(self, inner=self.inner.mT)

    def _converted(self, like: Tensor) -> Covariance:
        return replace(self, inner=self.inner.to(like))

    def _detached(self) -> Covariance:
        return replace(self, inner=self.inner.detach())

    def _dtype(self) -> torch.dtype:
        return self.inner.dtype

    def _first_tensor(self) -> Tensor:
        return self.inner._first_tensor()

    def _own_tensors(self) -> list[Tensor]:
        return self.inner._tensors()

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        return replace(self, inner=self.inner._map(change))
