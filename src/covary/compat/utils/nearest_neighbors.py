"""Exact nearest neighbours, a block of points at a time, on the points' own device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary._runtime.checks import require_finite
from covary._runtime.tensors import as_points
from covary.errors import ShapeError
from covary.linalg import nearest_neighbors

__all__ = ["NNUtil"]


class NNUtil(torch.nn.Module):
    """An exact search for each point's nearest neighbors, by Euclidean distance. It gives indices, nearest first.

    Args:
        k: How many neighbors to find.
        dim: The number of features.
        batch_shape: The batch shape of the points.
        preferred_nnlib: Unused.
        device: Unused. The search runs where the points are.
    """

    _points: Tensor | None

    def __init__(
        self, k: int, dim: int, batch_shape: Sequence[int] = (), preferred_nnlib: str = "faiss", device: Any = "cpu"
    ) -> None:
        super().__init__()
        self.k, self.dim, self.batch_shape = k, dim, torch.Size(batch_shape)
        self.register_buffer("_points", None, persistent=False)

    @property
    def train_n(self) -> int | None:
        return None if self._points is None else self._points.shape[-2]

    def _checked(self, x: Tensor) -> Tensor:
        x = as_points(x).detach()
        if x.shape[-1] != self.dim:
            raise ShapeError(f"NNUtil was built for {self.dim} features, but got points of shape {tuple(x.shape)}.")
        require_finite({"The points": x}, "Drop those rows, or fill in the missing features.")
        return x.expand(*torch.broadcast_shapes(self.batch_shape, x.shape[:-2]), -1, -1)

    def set_nn_idx(self, train_x: Tensor) -> None:
        """Set the ``[..., n, dim]`` points to search among."""
        self._points = self._checked(train_x).clone()

    def find_nn_idx(self, test_x: Tensor, k: int | None = None) -> Tensor:
        """``[..., m, k]``, for ``test_x [..., m, dim]``."""
        if self._points is None:
            raise RuntimeError("There are no points to search among. Call set_nn_idx first.")
        return _nearest(self._checked(test_x), self._points, self.k if k is None else k)

    def build_sequential_nn_idx(self, x: Tensor) -> Tensor:
        """``[..., n - k, k]``: for each point after the first k, its neighbours among those before it."""
        x = self._checked(x)
        return _nearest(None, x, self.k)


def _nearest(queries: Tensor | None, points: Tensor, k: int) -> Tensor:
    if not 0 < k <= points.shape[-2]:
        raise ValueError(f"k must be between 1 and the number of points, {points.shape[-2]}, not {k}.")
    return nearest_neighbors(queries, points, k, by_differences=True)
