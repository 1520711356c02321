"""The leaf of a covariance whose terms cancel, so that it is evaluated in float64 and rounded afterwards."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from covary._runtime.tensors import cast_like
from covary.covariance.base import Covariance
from covary.covariance.leaf import Leaf, Wrapper


class Downcast(Wrapper):
    """The entries of ``inner``, in the dtype and on the device of ``like``."""

    def __init__(self, inner: Covariance, like: Tensor) -> None:
        self.inner, self.like = inner, like

    def compute_dense(self) -> Tensor:
        return cast_like(self.inner.compute_dense(), self.like)

    def compute_diagonal(self) -> Tensor:
        return cast_like(self.inner.compute_diagonal(), self.like)

    def tensors(self) -> list[Tensor]:
        return [self.like, *self.inner.tensors()]

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        like = change(self.like)
        return Downcast(self.inner.map_tensors(change), like)

    def first_tensor(self) -> Tensor:
        return self.like

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    def converted_like(self, like: Tensor) -> Covariance:
        return Downcast(self.inner, like)
