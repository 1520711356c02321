"""GPyTorch's class for a kernel matrix that has not been evaluated. Other lazy matrices are in `covary.operators`."""

from typing import Any

from torch import Tensor

from covary.covariance import Covariance, Formula, KernelCall, Radial
from covary.kernels import Kernel
from covary.kernels.base import kernel_covariance

__all__ = ["LazyEvaluatedKernelTensor"]


class _OfKernels(type):
    def __instancecheck__(cls, matrix: Any) -> bool:
        leaves = matrix.leaves() if isinstance(matrix, Covariance) else ()
        return any(isinstance(leaf, Radial | Formula | KernelCall) for leaf in leaves)


class LazyEvaluatedKernelTensor(metaclass=_OfKernels):
    """The lazy matrix ``kernel(x1, x2)``, ``[..., n, m]``.

    For ``isinstance``, a lazy matrix counts as one if any part of it has yet to be computed from points.

    Args:
        x1: ``[..., n, d]``, with the kernel's ``active_dims`` selected already.
        x2: ``[..., m, d]``, likewise.
        kernel: The kernel.
        last_dim_is_batch: Whether to give one matrix for each feature.
        **params: Passed to the kernel's ``forward``.
    """

    def __new__(cls, x1: Tensor, x2: Tensor, kernel: Kernel, last_dim_is_batch: bool = False, **params: Any) -> Any:
        # As in GPyTorch, the features have been selected already.
        params |= {"last_dim_is_batch": True} if last_dim_is_batch else {}
        return kernel_covariance(kernel, x1, None if x2 is x1 else x2, params)
