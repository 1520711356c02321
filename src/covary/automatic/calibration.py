"""The class probabilities of version 1 model files, from regression on the classes' indicators."""

import torch
from torch import Tensor

from covary.automatic.observations import Link


class Calibrated(Link):
    """``softmax(slope * mean / std + bias)``, from regression on the classes' indicators ``[classes, n]``.

    This is probabilistic least-squares classification (Rasmussen and Williams 2006, 6.5). Two classes need one row.
    The result is mixed with the uniform distribution, with the weight ``doubt``, since n rows cannot justify odds much
    beyond n to one.
    """

    slope: Tensor
    bias: Tensor
    noise: Tensor
    doubt: Tensor

    def __init__(self, slope: Tensor, bias: Tensor, noise: Tensor, doubt: Tensor) -> None:
        super().__init__(slope=slope, bias=bias, noise=noise, doubt=doubt)

    def forward(self, mean: Tensor, variance: Tensor) -> Tensor:
        sharp = torch.softmax(self.slope * _scores(mean, variance + self.noise) + self.bias, -1)
        return sharp + self.doubt * (sharp.mean(-1, keepdim=True) - sharp)


def _scores(mean: Tensor, variance: Tensor) -> Tensor:
    """``mean / std`` as ``[n, classes]``. The one row of two classes gives a column of each sign."""
    scores = mean / variance.sqrt()
    return torch.stack([-scores, scores], -1) if scores.dim() == 1 else scores.transpose(0, 1)
