"""Reading an expression as ``W Kuu W^T + diag(d)`` with a sparse W, where it is one.

Kuu is block diagonal. Each block, a term, is the Kronecker product of the factors of its axes. All of this but the
products with Kuu survives capture with the number of points left free.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import capturing, static_shape
from covary._runtime.tensors import arange_like, broadcast_shapes, feature_count, promoted
from covary.covariance.base import Covariance
from covary.covariance.batch_ops import Expansion, Fold
from covary.covariance.branches import Product, Rearranged, Sum
from covary.covariance.grids import Interpolated
from covary.covariance.interpolation import Axis, grid_weights, kronecker_matmul
from covary.covariance.low_rank import has_real_root, rank, split
from covary.covariance.stored import Constant, Diagonal
from covary.covariance.tasks import DiagonalTaskBlock, Kronecker

Term = list[Axis]


class Nodal(NamedTuple):
    """``W Kuu W^T + diag(noise)``, with one block of Kuu for each of the ``terms``."""

    terms: list[Term]
    noise: Tensor | None
    """``[..., n]``, or None for zero."""

    @classmethod
    def of(cls, covariance: Covariance) -> Nodal | None:
        """The covariance in this form, or None if it has no such form."""
        try:
            terms = [term for part in Sum.of(covariance).parts if not _is_diagonal(part) for term in _terms(part)]
        except _NotNodal:
            return None
        return cls(terms, noise_of(covariance)) if terms else None

    @property
    def layout(self) -> list[list[int]]:
        """The number of nodes along each axis of each term."""
        return [[feature_count(axis.factor) for axis in term] for term in self.terms]

    @property
    def size(self) -> int:
        """M, the total number of grid nodes."""
        return sum(map(math.prod, self.layout))

    @property
    def width(self) -> int:
        """The number of nodes that a point touches."""
        return sum(math.prod(feature_count(axis.weight) for axis in term) for term in self.terms)

    def weights(self) -> tuple[Tensor, Tensor]:
        """The sparse W, as an index and a weight, both ``[..., n, width]``."""
        indices, weights, start = [], [], 0
        for term, counts in zip(self.terms, self.layout, strict=True):
            index, weight = grid_weights([axis[:2] for axis in term], counts)
            indices.append(index + start)
            weights.append(weight)
            start += math.prod(counts)
        rows = broadcast_shapes(*[tensor.shape[:-1] for tensor in (*indices, *weights)])
        index, weight = (torch.cat([t.expand(*rows, -1) for t in side], -1) for side in (indices, promoted(*weights)))
        return index, weight

    def times(self, other: Tensor) -> Tensor:
        """``Kuu @ other [..., M, c]``."""
        parts = zip(self.terms, other.split([math.prod(counts) for counts in self.layout], -2), strict=True)
        blocks = [kronecker_matmul([axis.factor for axis in term], part) for term, part in parts]
        batch = broadcast_shapes(*[block.shape[:-2] for block in blocks])
        return torch.cat([block.expand(*batch, -1, -1) for block in blocks], -2)


def noise_of(covariance: Covariance) -> Tensor | None:
    """The sum ``[..., n]`` of the terms that are known to be diagonal."""
    noises = [part.diagonal() for part in Sum.of(covariance).parts if _is_diagonal(part)]
    return reduce(torch.add, noises) if noises else None


def _is_diagonal(node: Covariance) -> bool:
    if isinstance(node, Kronecker):
        return isinstance(node.block, DiagonalTaskBlock) and _is_diagonal(node.points)
    return any(map(_is_diagonal, node.parts)) if isinstance(node, Product) else isinstance(node, Diagonal)


class _NotNodal(Exception):
    pass


def _terms(node: Covariance) -> list[Term]:
    if isinstance(node, Interpolated) and node.right is None:
        return [node.axes(node.left)]
    if type(node) is Constant:
        return [[_dense_axis(torch.ones_like(node.tensor), node.tensor)]]
    if isinstance(node, Sum):
        return [term for part in node.parts for term in _terms(part)]
    if isinstance(node, Product):
        return reduce(_multiplied, map(_terms, node.parts))
    if isinstance(node, Rearranged) and isinstance(node.operation, Expansion):
        return _terms(node.inner)
    if isinstance(node, Rearranged) and node.operation in (Fold("sum", -3), Fold("prod", -3)):
        return reduce(list.__add__ if node.operation == Fold("sum", -3) else _multiplied, _members(node.inner))
    if isinstance(node, Kronecker):
        return _with_tasks(node)
    root, diagonal = split(node) if rank(node) and (capturing() or has_real_root(node)) else (None, None)
    if root is None or diagonal is not None:
        raise _NotNodal
    first = arange_like(root.new_ones((1, feature_count(root)))) == 0
    return [[_dense_axis(root, first.to(root.dtype))]]


def _dense_axis(weight: Tensor, factor: Tensor) -> Axis:
    """An axis on which every point touches every node."""
    return Axis(arange_like(weight), weight, factor)


def _multiplied(first: list[Term], second: list[Term]) -> list[Term]:
    if len(first) * len(second) > sizes.GRID_MAX_TERMS:
        raise _NotNodal
    return [[*a, *b] for a in first for b in second]


def _members(node: Covariance) -> Iterator[list[Term]]:
    """The terms of each matrix on dimension -3."""
    terms = _terms(node)

    def member(tensor: Tensor, i: int) -> Tensor:
        return tensor.select(-3, min(i, static_shape(tensor)[-3] - 1)) if tensor.dim() > 2 else tensor

    for i in range(static_shape(node.zero_scalar().expand(node.batch_shape))[-1]):
        yield [[Axis(*(member(tensor, i) for tensor in axis)) for axis in term] for term in terms]


def _with_tasks(node: Kronecker) -> list[Term]:
    block, points = node.block.compute_dense(), node.points.shape[-1]
    tasks = arange_like(block.new_ones(node.tasks))
    one_hot = (tasks.unsqueeze(-1) == tasks).to(block.dtype).expand(points, -1, -1).flatten(0, 1)

    def repeated(tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(-2).expand(*tensor.shape[:-2], points, node.tasks, -1).flatten(-3, -2)

    def joined(terms: list[Term], last: Axis) -> list[Term]:
        return [[*(Axis(repeated(a.nodes), repeated(a.weight), a.factor) for a in term), last] for term in terms]

    if not node.per_task:
        return joined(_terms(node.points), _dense_axis(one_hot, block))
    if not isinstance(node.block, DiagonalTaskBlock):
        raise _NotNodal
    own = [_dense_axis(one_hot[:, i : i + 1], block[..., i : i + 1, i : i + 1]) for i in range(node.tasks)]
    return [term for terms, last in zip(_members(node.points), own, strict=True) for term in joined(terms, last)]
