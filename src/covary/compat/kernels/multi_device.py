"""The wrapper with which GPyTorch spreads a kernel over several GPUs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary.covariance import Covariance, as_covariance
from covary.kernels.base import Kernel


class MultiDeviceKernel(Kernel):
    """``base_kernel`` itself, evaluated on the device that holds the model.

    Args:
        base_kernel: The kernel to evaluate.
        device_ids: Stored, and without effect.
        output_device: Stored, and without effect.
        create_cuda_context: Unused.
        **kwargs: Passed to `Kernel`.
    """

    _covary_lazy_forward = True

    def __init__(
        self,
        base_kernel: Kernel,
        device_ids: Sequence[torch.device | int],
        output_device: torch.device | int | None = None,
        create_cuda_context: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.module = base_kernel  # the name that it has in a state dict
        self.device_ids, self.output_device = list(device_ids), output_device

    @property
    def base_kernel(self) -> Kernel:
        return self.module

    @property
    def is_stationary(self) -> bool:
        return self.module.is_stationary

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> Any:
        return self.module.num_outputs_per_input(x1, x2)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        return as_covariance(self.module(left, right, **params))
