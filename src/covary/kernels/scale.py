"""The kernel that gives another its variance."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from covary._runtime.checks import require_one_device
from covary._runtime.overrides import warn_of_unused
from covary.constraints import Interval
from covary.covariance import Constant, Covariance, Product
from covary.kernels.base import Kernel, kernel_covariance
from covary.module import Constrained
from covary.priors import Prior


class ScaleKernel(Kernel):
    """``k = outputscale * base_kernel``, with a learned variance ``outputscale [*batch]``.

    Args:
        base_kernel: The kernel to scale. Its ``active_dims`` become this kernel's.
        outputscale_prior: A prior on ``outputscale``.
        outputscale_constraint: Its constraint, by default positive.
        **kwargs: The arguments of `Kernel`.

    Examples:
        >>> import torch
        >>> from covary.kernels import RBFKernel, ScaleKernel
        >>> kernel = ScaleKernel(RBFKernel())
        >>> kernel.outputscale = 3.0
        >>> kernel(torch.rand(2, 4), diag=True).round().tolist()
        [3.0, 3.0]
    """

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
        return Product.of(kernel_covariance(self.base_kernel, left, right, params), Constant(scale))
