"""A symmetric covariance as tiles of its lower triangle, each small enough to stay in cache."""

import math
from collections.abc import Callable, Iterator
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from covary.covariance import Covariance, Dense, require_room

_CPU_TILE_ENTRIES = 2**18
_GPU_TILE_ENTRIES = 2**24
# Derivatives are kept while they fill no more tiles than this. Beyond that each tile is computed twice instead.
_KEPT_TILES = 9


def _tile_side(covariance: Covariance) -> int:
    shape = covariance.shape
    entries = _CPU_TILE_ENTRIES if covariance.device.type == "cpu" else _GPU_TILE_ENTRIES
    widest = max(math.isqrt(entries // max(shape[:-2].numel(), 1)), 64)
    return math.ceil(shape[-1] / max(math.ceil(shape[-1] / widest), 1))


def fits_one_tile(covariance: Covariance) -> bool:
    return _tile_side(covariance) >= covariance.shape[-1]


def prepared(covariance: Covariance, copies: float) -> Covariance:
    """The covariance ready for `lower_triangle`. One that is small or cannot be tiled is built whole, as `Dense`.

    It is refused unless there is room for the ``copies`` of it that the caller will hold.
    """
    if not fits_one_tile(covariance) and all(leaf.tileable for leaf in covariance._leaves()):
        # Inverting a batch takes a product that a single matrix has in place.
        require_room(covariance, copies + 0.25 * bool(covariance.batch_shape), whole=False)
        return covariance._rewrite(lambda leaf: leaf._settled())
    return Dense(covariance._whole(copies, copies))


def lower_triangle(covariance: Covariance) -> Tensor:
    """A new contiguous matrix whose lower triangle is that of a `prepared` covariance."""
    if isinstance(covariance, Dense):
        return covariance.tensor.clone(memory_format=torch.contiguous_format)
    return Tiles(covariance, with_gradient=False).lower_triangle()


class Tiles:
    """Builds a `prepared` covariance tile by tile, and carries a gradient on it back to its tensors."""

    def __init__(self, covariance: Covariance, with_gradient: bool) -> None:
        self.covariance = covariance._map(lambda t: t.detach().requires_grad_(with_gradient and t.requires_grad))
        size, side = covariance.shape[-1], _tile_side(covariance)
        spans = [slice(start, min(start + side, size)) for start in range(0, size, side)]
        self.places = [(rows, columns) for columns, rows in combinations_with_replacement(spans, 2)]
        held = sum(leaf.held_for_gradient for leaf in covariance._leaves())
        self.keep = with_gradient and len(self.places) * held <= _KEPT_TILES
        self.kept: dict[int, Tensor] = {}

    def _tile(self, position: int, with_gradient: bool) -> Tensor:
        with torch.set_grad_enabled(with_gradient):
            return self.covariance._take(*self.places[position])._dense()

    def entries(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each tile with its rows and columns, without gradients. The first few are kept for the next pass."""
        for position, (rows, columns) in enumerate(self.places):
            tile = self.kept[position] if position in self.kept else self._tile(position, with_gradient=False)
            if position < _KEPT_TILES:
                self.kept[position] = tile
            yield rows, columns, tile.expand(*tile.shape[:-2], rows.stop - rows.start, columns.stop - columns.start)

    def lower_triangle(self) -> Tensor:
        matrix = self.covariance._like().new_empty(self.covariance.shape)
        for position, (rows, columns) in enumerate(self.places):
            tile = self._tile(position, self.keep)
            matrix[..., rows, columns] = tile.detach()
            if self.keep:
                self.kept[position] = tile
        return matrix

    def gradients(self, doubled: Callable[[slice, slice], Tensor]) -> list[Tensor | None]:
        """The gradient of ``sum(W * K)`` for each tensor, given ``2 W`` on the lower triangle."""
        for position, (rows, columns) in enumerate(self.places):
            tile = self.kept.pop(position) if position in self.kept else self._tile(position, with_gradient=True)
            if tile.requires_grad:
                weights = doubled(rows, columns)  # each entry stands for its mirror image too, except on the diagonal
                if rows == columns:
                    weights.tril_().diagonal(dim1=-2, dim2=-1).mul_(0.5)
                tile.backward(weights.sum_to_size(tile.shape))
        return [tensor.grad for tensor in self.covariance._tensors()]
