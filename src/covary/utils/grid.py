"""Keeping features within a range."""

import torch
from torch import Tensor

__all__ = ["ScaleToBounds"]


class ScaleToBounds(torch.nn.Module):
    """Rescales features to start at the lower bound and fill 95% of the way to the upper.

    In training mode it takes the range from its input. In eval mode it clips to the last range that it took.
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
        return 0.95 * ((x - low) / (high - low) * (self.upper_bound - self.lower_bound) + self.lower_bound)
