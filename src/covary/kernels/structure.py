"""Kernels that apply another to each feature alone, and combine the results."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from covary.covariance import Constant, Covariance, Product, Rearranged, as_covariance
from covary.kernels.base import Kernel, require_all_features
from covary.module import Constrained
from covary.module.base import constraint_of


class _ByFeature(Kernel):
    def __init__(
        self, base_kernel: Kernel, num_dims: int, active_dims: Sequence[int] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(active_dims=active_dims, **kwargs)
        self.base_kernel, self.num_dims = base_kernel, num_dims

    @property
    def is_stationary(self) -> bool:
        return self.base_kernel.is_stationary

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> Any:
        return self.base_kernel.num_outputs_per_input(x1, x2)

    def _covary_combine(self, each: Covariance) -> Covariance:
        """``[..., n, m]``, from the ``[..., d, n, m]`` of the features."""
        raise NotImplementedError

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        require_all_features(self, left, params)
        return self._covary_combine(
            as_covariance(self.base_kernel(left, right, **{**params, "last_dim_is_batch": True}))
        )


class AdditiveStructureKernel(_ByFeature):
    """``k = sum_d base_kernel(x_d, x'_d)``.

    Args:
        base_kernel: The kernel for one feature. It must accept ``last_dim_is_batch``.
        num_dims: d, the number of features.
        active_dims: The columns of the input that the kernel sees.
    """

    _covary_lazy_forward = True

    def _covary_combine(self, each: Covariance) -> Covariance:
        return each.sum(-3)


class ProductStructureKernel(_ByFeature):
    """``k = prod_d base_kernel(x_d, x'_d)``.

    Args:
        base_kernel: The kernel for one feature. It must accept ``last_dim_is_batch``.
        num_dims: d, the number of features.
        active_dims: The columns of the input that the kernel sees.
    """

    _covary_lazy_forward = True

    def _covary_combine(self, each: Covariance) -> Covariance:
        return each.prod(-3)


class NewtonGirardAdditiveKernel(_ByFeature):
    """``k = sum_r outputscale_r e_r``, where ``e_r`` sums the products of ``base_kernel`` over every r features.

    Args:
        base_kernel: The kernel for one feature. It must accept ``last_dim_is_batch``.
        num_dims: d, the number of features.
        max_degree: R, the highest order of interaction, at most and by default d. ``outputscale`` is ``[*batch, R]``.
        active_dims: The columns of the input that the kernel sees.
        **kwargs: The arguments of `Kernel`.
    """

    outputscale = Constrained()

    def __init__(
        self,
        base_kernel: Kernel,
        num_dims: int,
        max_degree: int | None = None,
        active_dims: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(base_kernel, num_dims, active_dims, **kwargs)
        self.max_degree = num_dims if max_degree is None else min(max_degree, num_dims)
        if self.max_degree < 1:
            raise ValueError(f"num_dims and max_degree must be at least 1, not {num_dims} and {max_degree}.")
        self._batch_shape = self.batch_shape
        self.register_constrained_parameter("outputscale", (*self._batch_shape, self.max_degree))
        self.initialize(outputscale=1 / self.max_degree)

    @property
    def outputscale_constraint(self) -> Any:
        return constraint_of(self, "raw_outputscale")

    # GPyTorch saves the constraint under both of its names. One module registered twice would break torch.export.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self.outputscale_constraint._save_to_state_dict(destination, f"{prefix}outputscale_constraint.", keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for bound in ("lower_bound", "upper_bound"):
            state_dict.pop(f"{prefix}outputscale_constraint.{bound}", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _covary_combine(self, each: Covariance) -> Covariance:
        orders = Rearranged(each, partial(_elementary_symmetric, self.max_degree))
        return Product.of(orders, Constant(self.outputscale[..., None, None])).sum(-3)


def _elementary_symmetric(degree: int, each: Tensor) -> Tensor:
    # This recurrence over features only adds. The Newton-Girard identities alternate in sign, and lose digits.
    first, *others = each.unbind(-3)
    orders = [first, *[torch.zeros_like(first)] * (degree - 1)]
    for k in others:
        orders = [orders[0] + k, *[order + k * lower for lower, order in pairwise(orders)]]
    return torch.stack(orders, -3)
