"""The leaf of a covariance whose terms cancel, so that it is evaluated in float64 and rounded afterwards."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from covary._runtime.tensors import cast_like
from covary.covariance.base import Covariance, Span
from covary.covariance.leaves import Leaf


class Downcast(Leaf):
    """The entries of ``wide``, in the dtype and on the device of ``like``."""

    is_tileable = False

    def __init__(self, wide: Covariance, like: Tensor) -> None:
        self.wide, self.like = wide, like

    def compute_shape(self) -> torch.Size:
        return self.wide.shape

    def compute_dense(self) -> Tensor:
        return cast_like(self.wide.compute_dense(), self.like)

    def compute_diagonal(self) -> Tensor:
        return cast_like(self.wide.compute_diagonal(), self.like)

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        return Downcast(self.wide.submatrix(rows, columns), self.like)

    def transposed(self) -> Covariance:
        return Downcast(self.wide.mT, self.like)

    def tensors(self) -> list[Tensor]:
        return [self.like, *self.wide.tensors()]

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        like = change(self.like)
        return Downcast(self.wide.map_tensors(change), like)

    def converted_like(self, like: Tensor) -> Covariance:
        return Downcast(self.wide, like)

    def detach(self) -> Covariance:
        return Downcast(self.wide.detach(), self.like)
