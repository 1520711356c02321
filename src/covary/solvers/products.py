"""Matrix products with a symmetric covariance that is never stored.

Each tile of the lower triangle is evaluated once, and also serves as its mirror image.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime import sizes
from covary._runtime.capture import needs_plain_autograd
from covary._runtime.tensors import broadcast_shapes, cast
from covary.covariance import Constant, Covariance, Dense, KernelCall, Product, Rearranged, Sum
from covary.covariance.branches import is_rescaling
from covary.covariance.tasks import Kronecker
from covary.solvers.tiles import Triangle, fits_one_tile

_TRIED_POINTS = 16


def tiled(node: Covariance) -> Covariance:
    """The same symmetric matrix, whose `matmul` goes by structure where there is any, and by tiles elsewhere."""
    if needs_plain_autograd() or isinstance(node, Constant):
        return node
    quick = node.has_fast_matmul()
    if isinstance(node, Sum):
        return Sum(*map(tiled, node.parts))
    if isinstance(node, Product) and (quick or _is_scaled(node)):
        return Product(*[part if is_rescaling(part) else tiled(part) for part in node.parts])
    if not quick:
        return _Tiled(node) if not fits_one_tile(node) and can_be_tiled(node) else _Whole(node.to_dense())
    if isinstance(node, Kronecker):
        return Kronecker(tiled(node.points), node.block, node.per_task)
    return Rearranged(tiled(node.inner), node.operation) if type(node) is Rearranged else node


def _is_scaled(product: Product) -> bool:
    first, *others = product.parts
    return not is_rescaling(first) and all(isinstance(part, Constant) for part in others)


def can_be_tiled(node: Covariance) -> bool:
    """Whether its blocks can be evaluated apart, and gain by it."""
    leaves = list(node.leaves())
    calls = (leaf for leaf in leaves if isinstance(leaf, KernelCall))
    return not any(isinstance(leaf, Dense) for leaf in leaves) and all(map(_is_pairwise, calls))


def _is_pairwise(call: KernelCall) -> bool:
    """Whether a user's kernel gives the same blocks apart as together, and learns nothing but its own tensors."""
    half = min(_TRIED_POINTS, call.left.shape[-2]) // 2
    both, halves = slice(0, 2 * half), (slice(0, half), slice(half, 2 * half))
    fixed: Any = call.map_tensors(Tensor.detach)
    try:
        together = fixed.take_points(both, both).to_dense()
        rows = [torch.cat([fixed.take_points(first, second).to_dense() for second in halves], -1) for first in halves]
    except RuntimeError:  # it has an argument for each point
        return False
    return not together.requires_grad and bool((torch.cat(rows, -2) - together).abs().max() <= 1e-3 * together.max())


class _Whole(Dense):
    """A part that cannot be tiled, or is too small to gain by it. It is evaluated once."""

    def has_fast_matmul(self) -> bool:
        return True

    def fast_matmul(self, other: Tensor) -> Tensor:
        return cast(self.tensor, other.dtype) @ other


class _Tiled(Rearranged):
    """A part whose products go tile by tile."""

    def __init__(self, inner: Covariance) -> None:
        super().__init__(inner.prepared(), lambda tensor: tensor)
        self.triangle = Triangle(self.inner)
        self.kept: dict[int, Tensor] = {}

    def tiles(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each tile with its rows and columns. The first few are kept for the next product."""
        for position, place in enumerate(self.triangle.places):
            tile = self.kept[position] if position in self.kept else self.triangle.entries(position, keep=False)
            if position < sizes.KEPT_PRODUCT_TILES:
                self.kept[position] = tile
            yield *place, tile

    def has_fast_matmul(self) -> bool:
        return True

    def fast_matmul(self, other: Tensor) -> Tensor:
        return _Product.apply(self, other, *self.tensors())


class _Product(linalg.ClosedForm):
    """``K @ other``, with neither K nor its gradient ever stored whole."""

    @staticmethod
    def reference(node: _Tiled, other: Tensor, *tensors: Tensor) -> Tensor:
        return node.inner.with_tensors(tensors).matmul(other)

    @staticmethod
    def forward(ctx: Any, node: _Tiled, other: Tensor, *tensors: Tensor) -> Tensor:
        result = other.new_zeros(*broadcast_shapes(node.batch_shape, other.shape[:-2]), *other.shape[-2:])
        for rows, columns, tile in node.tiles():
            tile = cast(tile, other.dtype)
            result[..., rows, :] += tile @ other[..., columns, :]
            if rows != columns:
                result[..., columns, :] += tile.mT @ other[..., rows, :]
        return result

    @staticmethod
    def backward(
        ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        other, node = inputs[0], ctx.fixed

        def twice_w(rows: slice, columns: slice) -> Tensor:
            weights = upstream[..., rows, :] @ other[..., columns, :].mT
            return weights.add_(other[..., rows, :] @ upstream[..., columns, :].mT)

        found = Triangle(node.inner).pull_all(twice_w)
        return node.fast_matmul(upstream) if ctx.needs_input_grad[1] else None, *found
