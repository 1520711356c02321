"""A symmetric covariance as tiles of its lower triangle, each small enough to stay in cache."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from covary._workspace import copied, empty
from covary.covariance import Covariance, Dense, require_room
from covary.covariance.adjoints import adjoint, is_closed_form

_CPU_TILE_ENTRIES = 2**18
_GPU_TILE_ENTRIES = 2**24
_KEPT_ENTRIES = 2**23
_KEPT_TILES = 9


def _tile_side(covariance: Covariance) -> int:
    shape = covariance.shape
    entries = _CPU_TILE_ENTRIES if covariance.device.type == "cpu" else _GPU_TILE_ENTRIES
    widest = max(math.isqrt(entries // max(shape[:-2].numel(), 1)), 64)
    return math.ceil(shape[-1] / max(math.ceil(shape[-1] / widest), 1))


def fits_one_tile(covariance: Covariance) -> bool:
    return _tile_side(covariance) >= covariance.shape[-1]


def prepared(covariance: Covariance, copies: float, provisos: list[Tensor] | None = None) -> Covariance:
    """The covariance ready for `lower_triangle`. One that gains nothing from tiles is built whole, as `Dense`.

    It is refused unless there is room for the ``copies`` of it that the caller will hold. Given ``provisos``,
    its leaves are only presumed.
    """
    tileable = covariance.shape.numel() and all(leaf._tileable for leaf in covariance._leaves())
    if tileable:
        covariance = covariance._rewrite(lambda leaf: leaf._settled() if provisos is None else leaf._presumed(provisos))
    if tileable and (is_closed_form(covariance) or not fits_one_tile(covariance)):
        # Inverting a batch takes a product that a single matrix has in place.
        require_room(covariance, copies + 0.25 * bool(covariance.batch_shape), whole=False)
        return covariance
    return Dense(covariance._whole(copies, copies))


def lower_triangle(covariance: Covariance) -> Tensor:
    """A new contiguous matrix whose lower triangle is that of a `prepared` covariance."""
    if isinstance(covariance, Dense):
        return copied(covariance.tensor)
    return Tiles(covariance, with_gradient=False).lower_triangle()


class Tiles:
    """Builds a `prepared` covariance tile by tile, and carries a gradient on it back to its tensors."""

    @torch.no_grad()
    def __init__(self, covariance: Covariance, with_gradient: bool) -> None:
        self.covariance, self.adjoint = covariance, adjoint(covariance)
        size, side = covariance.shape[-1], _tile_side(covariance)
        spans = [slice(start, min(start + side, size)) for start in range(0, size, side)]
        self.places = [(rows, columns) for i, rows in enumerate(spans) for columns in spans[: i + 1]]
        room = min(_KEPT_ENTRIES, max(3 * covariance.shape.numel() // 4, _KEPT_ENTRIES // 4))
        each = max(self.adjoint.held * covariance.batch_shape.numel() * side**2, 1)
        self.keep = max(room // each, len(spans) == 1) if with_gradient else 0
        """For how many tiles the derivatives are kept. The others are computed again on the way back."""
        self.kept: dict[int, Any] = {}

    def entries(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each tile with its rows and columns, without gradients. The first few are kept for the next pass."""
        for position, (rows, columns) in enumerate(self.places):
            tile = self.kept[position] if position in self.kept else self.adjoint.entries((rows, columns), False)[0]
            if position < _KEPT_TILES:
                self.kept[position] = tile
            yield rows, columns, tile.expand(*tile.shape[:-2], rows.stop - rows.start, columns.stop - columns.start)

    def lower_triangle(self) -> Tensor:
        matrix = empty(self.covariance._like(), self.covariance.shape)
        for position, place in enumerate(self.places):
            memo = self.adjoint.write(place, position < self.keep, matrix[(..., *place)] if self.places[1:] else matrix)
            if position < self.keep:
                self.kept[position] = memo
        return matrix

    def gradients(self, doubled: Callable[[slice, slice], Tensor]) -> list[Tensor | None]:
        """The gradient of ``sum(W * K)`` for each tensor, given ``2 W`` on the lower triangle."""
        for position, (rows, columns) in enumerate(self.places):
            memo = self.kept.pop(position) if position in self.kept else self.adjoint.memo((rows, columns))
            weights = doubled(rows, columns)  # each entry stands for its mirror image too, except on the diagonal
            if rows == columns:
                weights.tril_().diagonal(0, -2, -1).mul_(0.5)
            self.adjoint.pull((rows, columns), memo, weights, None)
        return self.adjoint.gradients()
