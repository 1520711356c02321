"""A tall covariance as strips of rows, each small enough to stay in cache."""

from covary._runtime.capture import needs_plain_autograd
from covary._runtime.tensors import has_float64, rounds_products
from covary.covariance import Covariance
from covary.covariance.tiling import Tiling, entries_in_cache, spans


def has_strips(cross: Covariance) -> bool:
    """Whether it is a single matrix that `Strips` may take apart, on a device that has float64."""
    if needs_plain_autograd() or cross.dim() != 2 or not cross.numel() or not has_float64(cross.device):
        return False
    return all(leaf.is_tileable for leaf in cross.leaves()) and not rounds_products(cross.zero_scalar())


class Strips(Tiling):
    """The row blocks of an ``[n, m]`` covariance whose leaves are prepared for evaluation in blocks."""

    def __init__(self, cross: Covariance) -> None:
        count, width = cross.shape
        self.spans = spans(count, max(entries_in_cache(cross) // width, 256))
        super().__init__(cross, [(rows, slice(0, width)) for rows in self.spans])
