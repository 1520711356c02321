"""The batch operations that solvers can recognize in a `Rearranged` node."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from torch import Tensor

from covary._runtime.capture import static_shape


@dataclass(frozen=True)
class Expansion:
    """Broadcasting to a batch shape."""

    batch: Sequence[int]

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor.expand(*self.batch, -1, -1)


@dataclass(frozen=True)
class Fold:
    """The ``"sum"`` or ``"prod"`` over the batch dimension ``axis``, counted from the end."""

    method: str
    axis: int
    keepdim: bool = False

    def __call__(self, tensor: Tensor) -> Tensor:
        if self.method == "sum" or self.keepdim or not static_shape(tensor)[self.axis]:
            return getattr(tensor, self.method)(self.axis, self.keepdim)
        # The gradient of torch.prod divides by its factors, and distant points make their product underflow.
        return reduce(operator.mul, tensor.unbind(self.axis))
