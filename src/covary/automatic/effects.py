"""Kernels for functions that are sums of one function of each column.

Few rows can tell each column's own effect long before they can tell how the columns interact.
"""

from typing import Any

from torch import Tensor

from covary.covariance import Covariance, Formula, Pairs
from covary.kernels import Kernel
from covary.kernels.base import ard_shape, checked_leaf
from covary.module import Constrained


class EffectsKernel(Kernel):
    """``k = sum_d variance_d / (1 + ((x_d - x'_d) / width)^2)``.

    Args:
        ard_num_dims: d, to give each feature its own ``variance``. All share the ``width``.
        **kwargs: The arguments of `Kernel`.
    """

    variance = Constrained()
    width = Constrained()

    def __init__(self, ard_num_dims: int | None = None, **kwargs: Any) -> None:
        super().__init__(ard_num_dims=ard_num_dims, **kwargs)
        self.register_constrained_parameter("variance", ard_shape(self), None, None)
        self.register_constrained_parameter("width", (1, 1), None, None)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        return checked_leaf(self, Formula(_effects, left, right, self.width, self.variance), params)


class CategoryEffectsKernel(Kernel):
    """``k = sum variance_d``, over the features d in which two points have the same code.

    Args:
        ard_num_dims: d, to give each feature its own ``variance``.
        **kwargs: The arguments of `Kernel`.
    """

    variance = Constrained()

    def __init__(self, ard_num_dims: int | None = None, **kwargs: Any) -> None:
        super().__init__(ard_num_dims=ard_num_dims, **kwargs)
        self.register_constrained_parameter("variance", ard_shape(self), None, None)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        return checked_leaf(self, Formula(_matches, left, right, self.variance), params)


def _effects(pairs: Pairs, width: Tensor, variance: Tensor) -> Tensor:
    return pairs.sum_over_gaps(lambda gap, length, size: size / (1 + (gap / length).square()), width, variance)


def _matches(pairs: Pairs, variance: Tensor) -> Tensor:
    return pairs.sum_over_gaps(lambda gap, size: size * (1 - gap.square().clamp_max(1)), variance)
