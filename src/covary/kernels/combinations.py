"""Kernels made of other kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor

from covary._runtime.checks import require_one_device
from covary._runtime.overrides import has_custom_call, warn_of_unused
from covary._runtime.tensors import feature_count
from covary.constraints import Interval
from covary.covariance import Constant, Covariance, Product, Sum, as_covariance
from covary.kernels.base import Kernel
from covary.kernels.product_rule import ProductRule, common_order, has_derivatives, require_same_derivatives
from covary.module import Constrained
from covary.priors import Prior


class ScaleKernel(Kernel):
    """``outputscale * base_kernel``, with ``outputscale [*batch]``."""

    outputscale = Constrained()

    def __init__(
        self,
        base_kernel: Kernel,
        outputscale_prior: Prior | None = None,
        outputscale_constraint: Interval | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(base_kernel, Kernel):
            raise TypeError(f"ScaleKernel takes a kernel from covary, such as RBFKernel(), not {base_kernel!r}.")
        if base_kernel.active_dims is not None:
            own = kwargs.get("active_dims")
            if (
                own is not None
                and torch.as_tensor(own).flatten().tolist() != base_kernel.active_dims.flatten().tolist()
            ):
                warn_of_unused(self, ["active_dims"], "It takes those of its base kernel.")
            kwargs["active_dims"] = base_kernel.active_dims
        super().__init__(**kwargs)
        self.base_kernel = base_kernel
        self._batch_shape = self.batch_shape
        self.register_constrained_parameter("outputscale", self._batch_shape, outputscale_prior, outputscale_constraint)

    @property
    def is_stationary(self) -> bool:
        return self.base_kernel.is_stationary

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> Any:
        return self.base_kernel.num_outputs_per_input(x1, x2)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        scale = self.outputscale[..., None, None]
        require_one_device({"the inputs": left, "the kernel's parameters": scale})
        scale = scale.unsqueeze(-1) if params.get("last_dim_is_batch") else scale
        # This kernel took over the base's active_dims, so the features are selected already.
        return Product.of(self.base_kernel._covary_covariance(left, right, params), Constant(scale))


class _Combination(Kernel):
    _covary_lazy_forward = True
    _node: ClassVar[type[Sum | Product]]

    def __init__(self, *kernels: Kernel) -> None:
        super().__init__()
        self.kernels = torch.nn.ModuleList(kernels)

    @classmethod
    def _of(cls, *kernels: Kernel) -> Self:
        if not all(isinstance(kernel, Kernel) for kernel in kernels):
            raise TypeError("A kernel can only be combined with another kernel. ScaleKernel multiplies by a number.")

        def parts(kernel: Any) -> Iterable[Kernel]:
            is_plain = type(kernel) is cls and kernel.active_dims is None and not has_custom_call(kernel)
            return kernel._parts() if is_plain else (kernel,)

        return cls(*[part for kernel in kernels for part in parts(kernel)])

    def _parts(self) -> Iterator[Kernel]:
        return (cast(Kernel, kernel) for kernel in self.kernels)

    @property
    def is_stationary(self) -> bool:
        return all(kernel.is_stationary for kernel in self._parts())

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> Any:
        first = next(self._parts())
        return first.num_outputs_per_input(first._selected(x1), first._selected(x2))

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        return self._node.of(*[as_covariance(kernel(left, right, **params)) for kernel in self._parts()])


class AdditiveKernel(_Combination):
    """The sum of its ``kernels``, which ``a + b`` builds."""

    _node = Sum

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        if has_derivatives(self):
            require_same_derivatives(list(self._parts()), feature_count(left))
        return super().build_covariance(left, right, params)


class ProductKernel(_Combination):
    """The product of its ``kernels``, which ``a * b`` builds. Rows of derivatives follow the product rule."""

    _node = Product

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        parts = list(self._parts())
        if len(parts) < 2 or not has_derivatives(self):
            return super().build_covariance(left, right, params)
        return ProductRule(parts, common_order(parts, feature_count(left)), self.training)._covary_covariance(
            left, right, params
        )
