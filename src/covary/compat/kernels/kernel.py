"""What the authors of kernels import from GPyTorch's ``kernels.kernel``."""

from collections.abc import Callable

import torch
from torch import Tensor

from covary.kernels.base import AdditiveKernel, Kernel, ProductKernel

__all__ = ["AdditiveKernel", "Distance", "Kernel", "ProductKernel", "dist", "sq_dist"]

_ANY_KERNEL = Kernel()


def sq_dist(x1: Tensor, x2: Tensor, x1_eq_x2: bool = False) -> Tensor:
    """Squared Euclidean distances between two sets of points.

    Args:
        x1: ``[..., n, d]``.
        x2: ``[..., m, d]``.
        x1_eq_x2: Unused.

    Returns:
        ``[..., n, m]``.
    """
    return _ANY_KERNEL.covar_dist(x1, x2, square_dist=True)


def dist(x1: Tensor, x2: Tensor, x1_eq_x2: bool = False) -> Tensor:
    """Euclidean distances between two sets of points, with finite gradients at zero.

    Args:
        x1: ``[..., n, d]``.
        x2: ``[..., m, d]``.
        x1_eq_x2: Unused.

    Returns:
        ``[..., n, m]``.
    """
    return _ANY_KERNEL.covar_dist(x1, x2)


class Distance(torch.nn.Module):
    """`sq_dist` and `dist`, as the methods ``_sq_dist`` and ``_dist`` of a module.

    Args:
        postprocess: Applied to the distances if a method is called with ``postprocess=True``.
    """

    def __init__(self, postprocess: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self._postprocess = torch.nn.Identity() if postprocess is None else postprocess

    def _sq_dist(self, x1: Tensor, x2: Tensor, x1_eq_x2: bool = False, postprocess: bool = False) -> Tensor:
        return self._postprocess(sq_dist(x1, x2)) if postprocess else sq_dist(x1, x2)

    def _dist(self, x1: Tensor, x2: Tensor, x1_eq_x2: bool = False, postprocess: bool = False) -> Tensor:
        return self._postprocess(dist(x1, x2)) if postprocess else dist(x1, x2)
