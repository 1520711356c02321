"""Going through a batch one member at a time."""

from collections.abc import Iterator, Sequence
from itertools import product

from torch import Tensor

from covary._runtime.capture import static_shape


def positions(batch: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return product(*map(range, batch))


def at(tensor: Tensor, position: tuple[int, ...], trailing: int) -> Tensor:
    """One member of a tensor whose batch, before its ``trailing`` dimensions, broadcasts."""
    sizes = static_shape(tensor)[: tensor.dim() - trailing]
    for size, i in zip(sizes, position[len(position) - len(sizes) :], strict=True):
        tensor = tensor[i if size > 1 else 0]
    return tensor
