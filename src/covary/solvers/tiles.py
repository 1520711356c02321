"""A symmetric covariance as tiles of its lower triangle, each small enough to stay in cache."""

import math
from collections.abc import Callable

from torch import Tensor

from covary._runtime import sizes
from covary._runtime.workspace import pooled_copy
from covary.covariance import Covariance, Dense, require_dense_memory
from covary.covariance.adjoints import Gradients, is_closed_form
from covary.covariance.tiling import Tiling, entries_in_cache, spans


def _tile_side(covariance: Covariance) -> int:
    shape = covariance.shape
    widest = max(math.isqrt(entries_in_cache(covariance) // max(shape[:-2].numel(), 1)), 64)
    return math.ceil(shape[-1] / max(math.ceil(shape[-1] / widest), 1))


def fits_one_tile(covariance: Covariance) -> bool:
    """Whether the whole matrix, with its batch, fits in the cache."""
    return _tile_side(covariance) >= covariance.shape[-1]


def prepared(covariance: Covariance, copies: float, deferred_checks: list[Tensor] | None = None) -> Covariance:
    """The covariance ready for `lower_triangle`. One that gains nothing from tiles is evaluated whole, as `Dense`.

    Args:
        covariance: ``[..., n, n]``.
        copies: How many n x n matrices the caller will hold. If memory is short of that, this raises.
        deferred_checks: If given, the device is not read. Flags are appended here, for the caller to check.
    """
    tileable = covariance.shape.numel() and all(leaf.is_tileable for leaf in covariance.leaves())
    if tileable:
        covariance = covariance.map_leaves(
            lambda leaf: leaf.prepared() if deferred_checks is None else leaf.prepared_without_sync(deferred_checks)
        )
    if tileable and (is_closed_form(covariance) or not fits_one_tile(covariance)):
        # Inverting a batch takes a product that a single matrix has in place.
        require_dense_memory(covariance, copies + 0.25 * bool(covariance.batch_shape), whole=False)
        return covariance
    return Dense(covariance.to_dense_checked(copies, copies))


def lower_triangle(covariance: Covariance) -> Tensor:
    """A new contiguous matrix whose lower triangle is that of a `prepared` covariance."""
    if isinstance(covariance, Dense):
        return pooled_copy(covariance.tensor)
    return Triangle(covariance).matrix(keep=0)


class Triangle(Tiling):
    """The lower triangle of a `prepared` covariance."""

    def __init__(self, covariance: Covariance) -> None:
        side = _tile_side(covariance)
        parts = spans(covariance.shape[-1], side)
        super().__init__(covariance, [(rows, columns) for i, rows in enumerate(parts) for columns in parts[: i + 1]])
        room = min(sizes.KEPT_TILE_ENTRIES, max(3 * covariance.shape.numel() // 4, sizes.KEPT_TILE_ENTRIES // 4))
        each = max(self.adjoint.memo_tiles * covariance.batch_shape.numel() * side**2, 1)
        self.affordable = max(room // each, len(parts) == 1)
        """For how many tiles there is room to keep the derivatives."""

    def pull_all(self, twice_w: Callable[[slice, slice], Tensor]) -> Gradients:
        """The gradient of ``sum(W * K)`` for each tensor, given ``2 W`` on the lower triangle."""
        for position, (rows, columns) in enumerate(self.places):
            weights = twice_w(rows, columns)  # each entry stands for its mirror image too, except on the diagonal
            if rows == columns:
                weights.tril_().diagonal(0, -2, -1).mul_(0.5)
            self.accumulate(position, weights)
        return self.gradients()
