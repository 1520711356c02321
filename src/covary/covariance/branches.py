"""The inner nodes. Each acts entry by entry, so choosing rows and columns passes straight through to the leaves."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import ClassVar, Self

import torch
from torch import Tensor

from covary._runtime.tensors import broadcast_shapes
from covary._runtime.workspace import pooled_mul
from covary.covariance.base import Covariance, Span
from covary.covariance.batch_ops import Expansion, Fold
from covary.covariance.leaf import Leaf
from covary.covariance.pairwise import Formula, Pairs, Pairwise, Root, Zero
from covary.covariance.stored import Constant


class _Elementwise(Covariance):
    combine: ClassVar[Callable[[Tensor, Tensor], Tensor]]

    def __init__(self, *parts: Covariance) -> None:
        self.parts = parts

    @classmethod
    def of(cls, *parts: Covariance) -> Self:
        """One flat node over the parts, however they were nested."""
        return cls(*[inner for part in parts for inner in (part.parts if isinstance(part, cls) else (part,))])

    def compute_shape(self) -> torch.Size:
        shapes = [part.shape for part in self.parts]
        # The first part is never a bare constant, so it has the full rows and columns.
        return torch.Size((*broadcast_shapes(*[shape[:-2] for shape in shapes]), *shapes[0][-2:]))

    def compute_dense(self) -> Tensor:
        return reduce(type(self).combine, (part.compute_dense() for part in self.evaluated_parts()))

    def compute_diagonal(self) -> Tensor:
        return reduce(type(self).combine, (part.compute_diagonal() for part in self.evaluated_parts()))

    def evaluated_parts(self) -> tuple[Covariance, ...]:
        """The parts that affect the entries."""
        return self.parts

    def first_tensor(self) -> Tensor:
        return self.parts[0].first_tensor()

    def leaves(self) -> Iterator[Leaf]:
        for part in self.parts:
            yield from part.leaves()

    def map_leaves(self, change: Callable[[Leaf], Covariance]) -> Covariance:
        return type(self)(*[part.map_leaves(change) for part in self.parts])

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        return type(self)(*[part.submatrix(rows, columns) for part in self.parts])


class Sum(_Elementwise):
    """The sum of its ``parts``, which broadcast."""

    combine = operator.add

    def evaluated_parts(self) -> tuple[Covariance, ...]:
        return tuple(part for part in self.parts if not isinstance(part, Zero)) or self.parts

    def has_fast_matmul(self) -> bool:
        return any(part.has_fast_matmul() for part in self.parts)

    def fast_matmul(self, other: Tensor) -> Tensor:
        def of_part(part: Covariance) -> Tensor:
            return part.tensor * other.sum(-2, keepdim=True) if isinstance(part, Constant) else part.matmul(other)

        return reduce(operator.add, map(of_part, self.parts))


class Product(_Elementwise):
    """The entrywise product of its ``parts``, which broadcast."""

    combine = pooled_mul

    def has_fast_matmul(self) -> bool:
        main = [part for part in self.parts if not is_rescaling(part)]
        return len(main) == 1 and main[0].has_fast_matmul()

    def fast_matmul(self, other: Tensor) -> Tensor:
        factor = next(filter(is_rescaling, self.parts), None)
        if factor is None:
            return self.parts[0].matmul(other)
        at = next(i for i, part in enumerate(self.parts) if part is factor)
        rest = Product(*self.parts[:at], *self.parts[at + 1 :])
        if not isinstance(factor, Pairwise):
            return factor.compute_dense() * rest.fast_matmul(other)
        sides = zip(factor.left.split(1, -1), factor.column_points.split(1, -1), strict=True)
        return reduce(operator.add, (left * rest.fast_matmul(right * other) for left, right in sides))


def is_rescaling(node: Covariance) -> bool:
    """Whether multiplying by it entrywise is a sum of a few rescalings of rows and columns, as with a mask."""
    inner = isinstance(node, Root) or (isinstance(node, Formula) and node.function is Pairs.inner)
    return isinstance(node, Constant) or (
        inner and isinstance(node, Pairwise) and not node.parameters and 0 < node.left.shape[-1] <= 16
    )


class Stack(_Elementwise):
    """Its ``parts``, stacked along a new last batch dimension."""

    def compute_shape(self) -> torch.Size:
        shape = super().compute_shape()
        return torch.Size((*shape[:-2], len(self.parts), *shape[-2:]))

    def compute_dense(self) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*[part.to_dense() for part in self.parts]), -3)

    def compute_diagonal(self) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*[part.diagonal() for part in self.parts]), -2)


class Rearranged(Covariance):
    """``operation(inner)``, for an operation that touches only the batch dimensions."""

    def __init__(self, inner: Covariance, operation: Callable[[Tensor], Tensor]) -> None:
        self.inner, self.operation = inner, operation
        self._shape = self.compute_shape()  # at once, so that a bad argument raises torch's own error here

    def compute_shape(self) -> torch.Size:
        shape = self.inner.shape
        batch = self.operation(self.inner.zero_scalar().expand(*shape[:-2], 1, 1)).shape[:-2]
        return torch.Size((*batch, *shape[-2:]))

    def compute_dense(self) -> Tensor:
        return self.operation(self.inner.to_dense())

    def compute_diagonal(self) -> Tensor:
        return self.operation(self.inner.diagonal().unsqueeze(-1)).squeeze(-1)

    def has_fast_matmul(self) -> bool:
        linear = isinstance(self.operation, Expansion) or self.operation == Fold("sum", -3)
        return linear and self.inner.has_fast_matmul()

    def fast_matmul(self, other: Tensor) -> Tensor:
        if isinstance(self.operation, Expansion):
            product = self.inner.matmul(other)
            return product.expand(*broadcast_shapes(self.batch_shape, product.shape[:-2]), -1, -1).contiguous()
        return self.inner.matmul(other.unsqueeze(-3)).sum(-3)

    def leaves(self) -> Iterator[Leaf]:
        return self.inner.leaves()

    def map_leaves(self, change: Callable[[Leaf], Covariance]) -> Covariance:
        return Rearranged(self.inner.map_leaves(change), self.operation)

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        return Rearranged(self.inner.submatrix(rows, columns), self.operation)
