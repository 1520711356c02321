"""An expression evaluated one tile at a time, and the gradients of those tiles accumulated into its tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import needs_plain_autograd
from covary._runtime.workspace import pooled_empty
from covary.covariance.adjoints import Gradients, Place, adjoint, is_closed_form
from covary.covariance.base import Covariance
from covary.linalg import ClosedForm


def entries_in_cache(covariance: Covariance) -> int:
    """How many entries a tile should have on the covariance's device."""
    return sizes.block_entries(sizes.CPU_TILE_ENTRIES, covariance.device, covariance.shape.numel())


def spans(size: int, step: int) -> list[slice]:
    """Consecutive slices of length ``step`` that cover ``range(size)``."""
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


class Tiling:
    """The tiles of a `prepared` expression at ``places``, with their `Adjoint`. It serves one backward pass."""

    @torch.no_grad()
    def __init__(self, covariance: Covariance, places: Sequence[Place]) -> None:
        self.covariance, self.places, self.adjoint = covariance, places, adjoint(covariance)
        self.memos: dict[int, Any] = {}

    def entries(self, position: int, keep: bool) -> Tensor:
        """The tile at ``places[position]``, read-only. Unless told to ``keep`` its memo, `accumulate` recomputes it."""
        rows, columns = place = self.places[position]
        tile, memo = self.adjoint.entries(place, keep)
        if keep:
            self.memos[position] = memo
        return tile.expand(*tile.shape[:-2], rows.stop - rows.start, columns.stop - columns.start)

    def matrix(self, keep: int) -> Tensor:
        """A new contiguous matrix with every tile filled in. The memos of the first ``keep`` tiles are kept."""
        matrix = pooled_empty(self.covariance.zero_scalar(), self.covariance.shape)
        for position, place in enumerate(self.places):
            memo = self.adjoint.write(place, position < keep, matrix[(..., *place)] if self.places[1:] else matrix)
            if position < keep:
                self.memos[position] = memo
        return matrix

    def accumulate(self, position: int, weights: Tensor) -> None:
        """Add the gradient of ``sum(weights * tile)``, for the tile at ``places[position]``."""
        place = self.places[position]
        memo = self.memos.pop(position) if position in self.memos else self.adjoint.memo(place)
        self.adjoint.accumulate(place, memo, weights, None)

    def gradients(self) -> Gradients:
        """The accumulated gradient of each of the covariance's `tensors`."""
        return self.adjoint.gradients()


def dense_with_adjoint(covariance: Covariance) -> Tensor:
    """`to_dense` for a matrix that is about to be differentiated, in fewer passes where it has a closed form."""
    with_gradient = torch.is_grad_enabled() and not needs_plain_autograd() and covariance.requires_grad
    if not (with_gradient and covariance.numel() and is_closed_form(covariance)):
        return covariance.to_dense()
    prepared = covariance.prepared()
    return _DenseWithAdjoint.apply(prepared, *prepared.tensors())


def _in_one_piece(covariance: Covariance) -> Tiling:
    return Tiling(covariance, [(slice(0, covariance.shape[-2]), slice(0, covariance.shape[-1]))])


class _DenseWithAdjoint(ClosedForm):
    """``covariance.to_dense()`` as a function of the covariance's tensors."""

    @staticmethod
    def reference(covariance: Covariance, *tensors: Tensor) -> Tensor:
        return covariance.with_tensors(tensors).to_dense()

    @staticmethod
    def forward(ctx: Any, covariance: Covariance, *tensors: Tensor) -> Tensor:
        ctx.tiling = _in_one_piece(covariance)
        return ctx.tiling.matrix(keep=1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]) -> Gradients:
        tiling, ctx.tiling = ctx.tiling or _in_one_piece(ctx.fixed.with_tensors(inputs)), None
        tiling.accumulate(0, upstream)
        return tiling.gradients()
