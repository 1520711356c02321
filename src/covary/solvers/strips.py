"""A tall covariance as strips of rows, each small enough to stay in cache."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from covary._capture import plain_autograd
from covary._tensors import float64_device, rounds_products
from covary.covariance import Covariance
from covary.covariance.adjoints import adjoint

_CPU_ENTRIES = 2**18
_GPU_ENTRIES = 2**24


def has_strips(cross: Covariance) -> bool:
    """Whether it is a single matrix that `Strips` may take apart, on a device that has float64."""
    if plain_autograd() or cross.dim() != 2 or not cross.numel() or float64_device(cross.device) != cross.device:
        return False
    return all(leaf._tileable for leaf in cross._leaves()) and not rounds_products(cross._like())


class Strips:
    """Evaluates a settled ``[n, m]`` covariance, and once carries a gradient on it back to its tensors."""

    def __init__(self, cross: Covariance) -> None:
        self.adjoint, (count, self.width) = adjoint(cross), cross.shape
        height = max((_CPU_ENTRIES if cross.device.type == "cpu" else _GPU_ENTRIES) // self.width, 256)
        self.spans = [slice(start, min(start + height, count)) for start in range(0, count, height)]
        self.kept: dict[int, Any] = {}

    def entries(self, keep: bool) -> Iterator[tuple[slice, Tensor]]:
        """Each strip with its rows. Unless told to ``keep`` what `pull` needs, that is computed again."""
        for rows in self.spans:
            strip, memo = self.adjoint.entries((rows, slice(0, self.width)), keep)
            if keep:
                self.kept[rows.start] = memo
            yield rows, strip.expand(rows.stop - rows.start, self.width)

    def pull(self, rows: slice, weights: Tensor) -> None:
        """Count the gradient of ``sum(weights * strip)``."""
        place = rows, slice(0, self.width)
        memo = self.kept.pop(rows.start) if rows.start in self.kept else self.adjoint.memo(place)
        self.adjoint.pull(place, memo, weights, None)

    def gradients(self) -> list[Tensor | None]:
        return self.adjoint.gradients()
