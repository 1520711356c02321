"""Looping over the members of a batch, for algorithms that take one problem at a time."""

from collections.abc import Iterator, Sequence
from itertools import product

from torch import Tensor

from covary._runtime.capture import static_shape


def batch_indices(batch: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Every index into a batch of this shape, in row-major order."""
    return product(*map(range, batch))


def batch_member(tensor: Tensor, position: tuple[int, ...], trailing: int) -> Tensor:
    """One member of a tensor whose batch, before its ``trailing`` dimensions, broadcasts."""
    sizes = static_shape(tensor)[: tensor.dim() - trailing]
    for size, i in zip(sizes, position[len(position) - len(sizes) :], strict=True):
        tensor = tensor[i if size > 1 else 0]
    return tensor
