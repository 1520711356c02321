"""A symmetric covariance as tiles of its lower triangle, each small enough to stay in cache."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from covary.covariance import Covariance, Dense

_CPU_TILE_ENTRIES = 2**17
_GPU_TILE_ENTRIES = 2**24
# Up to this many tiles keep their derivatives. Beyond that, computing them twice is as quick and takes no memory.
_KEPT_TILES = 10


def _tile_side(covariance: Covariance) -> int:
    shape = covariance.shape
    entries = _CPU_TILE_ENTRIES if covariance.device.type == "cpu" else _GPU_TILE_ENTRIES
    widest = max(math.isqrt(entries // max(shape[:-2].numel(), 1)), 64)
    return max(math.ceil(shape[-1] / max(math.ceil(shape[-1] / widest), 1)), 1)


def prepared(covariance: Covariance) -> Covariance:
    """The covariance ready for `Tiles`. One that is small or cannot be tiled is built whole, under autograd."""
    if _tile_side(covariance) < covariance.shape[-1] and all(leaf.tileable for leaf in covariance._leaves()):
        return covariance._rewrite(lambda leaf: leaf._settled())
    return Dense(covariance.to_dense())


class Tiles:
    """Builds the lower triangle of a `prepared` covariance, and carries a gradient on it back to its tensors."""

    def __init__(self, covariance: Covariance, with_gradient: bool = False) -> None:
        self.whole = isinstance(covariance, Dense)
        self.covariance = covariance._map(lambda t: t.detach().requires_grad_(with_gradient and t.requires_grad))
        self.shape = covariance.shape
        size, side = self.shape[-1], _tile_side(covariance)
        self.spans = [slice(start, min(start + side, size)) for start in range(0, size, side)]
        self.keep = with_gradient and math.comb(len(self.spans) + 1, 2) <= _KEPT_TILES
        self.kept: dict[tuple[int, int], Tensor] = {}

    def _row(self, rows: slice) -> Iterator[slice]:
        return (columns for columns in self.spans if columns.start <= rows.start)

    def build(self) -> Tensor:
        """A new contiguous matrix whose lower triangle is right."""
        if self.whole:
            return self.covariance.to_dense().detach().clone(memory_format=torch.contiguous_format)
        matrix = self.covariance._like().new_empty(self.shape)
        for rows in self.spans:
            for columns in self._row(rows):
                with torch.set_grad_enabled(self.keep):
                    tile = self.covariance._take(rows, columns)._dense()
                matrix[..., rows, columns] = tile.detach()
                if self.keep:
                    self.kept[rows.start, columns.start] = tile
        return matrix

    def gradients(self, panel: Callable[[slice], Tensor]) -> list[Tensor | None]:
        """The gradient of ``sum(W * K)`` for each tensor, where ``panel(rows)`` is ``W[..., rows, :rows.stop]``."""
        if self.whole:
            return [self._symmetric(panel)]
        tensors = self.covariance._tensors()
        for rows in self.spans:
            weights = panel(rows)
            weights[..., : rows.start] *= 2  # these tiles stand for their mirror images too
            for columns in self._row(rows):
                tile = self.kept.pop((rows.start, columns.start), None)
                if tile is None:
                    with torch.enable_grad():
                        tile = self.covariance._take(rows, columns)._dense()
                if tile.requires_grad:
                    tile.backward(weights[..., columns].sum_to_size(tile.shape))
        found = [tensor.grad for tensor in tensors]
        for tensor in tensors:
            tensor.grad = None
        return found

    def _symmetric(self, panel: Callable[[slice], Tensor]) -> Tensor:
        if len(self.spans) == 1:
            return panel(self.spans[0])
        result = self.covariance._like().new_empty(self.shape)
        for rows in self.spans:
            weights = result[..., rows, : rows.stop] = panel(rows)
            result[..., : rows.start, rows] = weights[..., : rows.start].mT
        return result
