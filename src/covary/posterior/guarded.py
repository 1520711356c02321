"""A covariance that runs a user's kernel when it is read, and first checks that the kernel still gives the same."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from covary.covariance import Covariance, Wrapper


@dataclass(eq=False, repr=False)
class Guarded(Wrapper):
    """``inner``, which is read only after ``check`` has not raised."""

    inner: Covariance
    check: Callable[[], None]

    def __reduce__(self) -> Any:
        return Covariance.detach, (self.inner,)

    def compute_dense(self) -> Tensor:
        self.check()
        return self.inner.compute_dense()

    def compute_diagonal(self) -> Tensor:
        self.check()
        return self.inner.compute_diagonal()
