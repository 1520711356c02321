"""The inner nodes. Each acts entry by entry, so choosing rows and columns passes straight through to the leaves."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import ClassVar, Self

import torch
from torch import Tensor

from covary._tensors import broadcast_shapes
from covary.covariance.base import Covariance, Span
from covary.covariance.leaves import Leaf
from covary.covariance.pairwise import Zero


class _Elementwise(Covariance):
    _combine: ClassVar[Callable[[Tensor, Tensor], Tensor]]

    def __init__(self, *parts: Covariance) -> None:
        self.parts = parts

    @classmethod
    def of(cls, *parts: Covariance) -> Self:
        """One flat node over the parts, however they were nested."""
        return cls(*[inner for part in parts for inner in (part.parts if isinstance(part, cls) else (part,))])

    def _measure(self) -> torch.Size:
        shapes = [part.shape for part in self.parts]
        # The first part is never a bare constant, so it has the full rows and columns.
        return torch.Size((*broadcast_shapes(*[shape[:-2] for shape in shapes]), *shapes[0][-2:]))

    def _dense(self) -> Tensor:
        return reduce(type(self)._combine, (part._dense() for part in self._evaluated_parts()))

    def _diagonal(self) -> Tensor:
        return reduce(type(self)._combine, (part._diagonal() for part in self._evaluated_parts()))

    def _evaluated_parts(self) -> tuple[Covariance, ...]:
        return self.parts

    def _leaves(self) -> Iterator[Leaf]:
        for part in self.parts:
            yield from part._leaves()

    def _rewrite(self, change: Callable[[Leaf], Covariance]) -> Covariance:
        return type(self)(*[part._rewrite(change) for part in self.parts])

    def _take(self, rows: Span, columns: Span) -> Covariance:
        return type(self)(*[part._take(rows, columns) for part in self.parts])


class Sum(_Elementwise):
    _combine = operator.add

    def _evaluated_parts(self) -> tuple[Covariance, ...]:
        return tuple(part for part in self.parts if not isinstance(part, Zero)) or self.parts


class Product(_Elementwise):
    _combine = operator.mul


class Stack(_Elementwise):
    """Its parts along a new last batch dimension."""

    def _measure(self) -> torch.Size:
        shape = super()._measure()
        return torch.Size((*shape[:-2], len(self.parts), *shape[-2:]))

    def _dense(self) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*[part.to_dense() for part in self.parts]), -3)

    def _diagonal(self) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*[part.diagonal() for part in self.parts]), -2)


class Rearranged(Covariance):
    """A node under an operation that touches its batch dimensions only."""

    def __init__(self, inner: Covariance, operation: Callable[[Tensor], Tensor]) -> None:
        self.inner, self.operation = inner, operation
        self._shape = self._measure()  # at once, so that a bad argument raises torch's own error here

    def _measure(self) -> torch.Size:
        shape = self.inner.shape
        batch = self.operation(self.inner._like().expand(*shape[:-2], 1, 1)).shape[:-2]
        return torch.Size((*batch, *shape[-2:]))

    def _dense(self) -> Tensor:
        return self.operation(self.inner.to_dense())

    def _diagonal(self) -> Tensor:
        return self.operation(self.inner.diagonal().unsqueeze(-1)).squeeze(-1)

    def _leaves(self) -> Iterator[Leaf]:
        return self.inner._leaves()

    def _rewrite(self, change: Callable[[Leaf], Covariance]) -> Covariance:
        return Rearranged(self.inner._rewrite(change), self.operation)

    def _take(self, rows: Span, columns: Span) -> Covariance:
        return Rearranged(self.inner._take(rows, columns), self.operation)
