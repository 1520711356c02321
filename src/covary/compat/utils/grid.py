"""Making grids, and keeping features within one."""

import torch
from torch import Tensor

from covary.kernels.grid import convert_legacy_grid, create_data_from_grid, create_grid

__all__ = [
    "ScaleToBounds",
    "choose_grid_size",
    "convert_legacy_grid",
    "create_data_from_grid",
    "create_grid",
    "scale_to_bounds",
]


def choose_grid_size(train_inputs: Tensor, ratio: float = 1.0, kronecker_structure: bool = True) -> float:
    """A grid size for structured kernel interpolation: ``ratio * n^(1/d)`` nodes on each axis, rounded down.

    Args:
        train_inputs: ``[n]`` or ``[..., n, d]``.
        ratio: The grid has about ``ratio^d`` nodes for each point.
        kronecker_structure: If false, the axes are gridded separately, and each gets ``ratio * n`` nodes.

    Returns:
        The number of nodes on each axis. It is at least 5, which cubic interpolation needs to cover the data.
    """
    count, dimensions = (len(train_inputs), 1) if train_inputs.dim() == 1 else train_inputs.shape[-2:]
    return max(int(ratio * count ** (1 / dimensions)) if kronecker_structure else ratio * count, 5)


def scale_to_bounds(x: Tensor, lower_bound: float, upper_bound: float) -> Tensor:
    """``0.95 (a + (b - a) (x - min x) / (max x - min x))``. Unlike `ScaleToBounds`, it stores no range.

    Args:
        x: A tensor of any shape. The minimum and maximum are over all its entries.
        lower_bound: The bound a.
        upper_bound: The bound b.

    Returns:
        A tensor of the same shape.
    """
    return _rescaled(x, x.min(), x.max(), lower_bound, upper_bound)


def _rescaled(x: Tensor, low: Tensor, high: Tensor, lower_bound: float, upper_bound: float) -> Tensor:
    return 0.95 * ((x - low) / (high - low) * (upper_bound - lower_bound) + lower_bound)


class ScaleToBounds(torch.nn.Module):
    """Rescales features so that they stay inside a grid: ``0.95 (a + (b - a) (x - min) / (max - min))``.

    In training mode, min and max are those of the input, and are stored. In eval mode, the input is clipped to the
    stored range. The output has the input's shape.

    Args:
        lower_bound: The bound a.
        upper_bound: The bound b.
    """

    min_val: Tensor
    max_val: Tensor

    def __init__(self, lower_bound: float, upper_bound: float) -> None:
        super().__init__()
        self.lower_bound, self.upper_bound = float(lower_bound), float(upper_bound)
        self.register_buffer("min_val", torch.tensor(self.lower_bound))
        self.register_buffer("max_val", torch.tensor(self.upper_bound))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            low, high = x.min(), x.max()
            self.min_val, self.max_val = low.detach(), high.detach()
        else:
            low, high = self.min_val, self.max_val
            x = x.clamp(low, high)
        return _rescaled(x, low, high, self.lower_bound, self.upper_bound)
