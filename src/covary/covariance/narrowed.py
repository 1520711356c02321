"""The leaf of a covariance whose terms cancel, so that it is evaluated in float64 and rounded afterwards."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from covary._runtime.tensors import cast_like
from covary.covariance.base import Covariance, Span
from covary.covariance.leaves import Leaf


class Narrowed(Leaf):
    """The entries of ``wide``, in the dtype and on the device of ``like``."""

    _tileable = False

    def __init__(self, wide: Covariance, like: Tensor) -> None:
        self.wide, self.like = wide, like

    def _measure(self) -> torch.Size:
        return self.wide.shape

    def _dense(self) -> Tensor:
        return cast_like(self.wide._dense(), self.like)

    def _diagonal(self) -> Tensor:
        return cast_like(self.wide._diagonal(), self.like)

    def _block(self, rows: Span, columns: Span) -> Covariance:
        return Narrowed(self.wide._take(rows, columns), self.like)

    def _transposed(self) -> Covariance:
        return Narrowed(self.wide.mT, self.like)

    def _own_tensors(self) -> list[Tensor]:
        return [self.like, *self.wide._tensors()]

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        like = change(self.like)
        return Narrowed(self.wide._map(change), like)

    def _converted(self, like: Tensor) -> Covariance:
        return Narrowed(self.wide, like)

    def _detached(self) -> Covariance:
        return Narrowed(self.wide.detach(), self.like)
