"""Class probabilities from regression on the classes' indicators."""

import math
from typing import Self

import torch
from torch import Tensor

from covary.automatic.observations import Link
from covary.training.optimizers.lbfgs import minimize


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

    @classmethod
    def fitted(cls, mean: Tensor, variance: Tensor, labels: Tensor, noise: Tensor) -> Self:
        """Fitted to leave-one-out predictions, with targets smoothed so that it is never certain (Platt 1999)."""
        scores, labels = _scores(mean, variance).cpu(), labels.cpu()
        hits = torch.nn.functional.one_hot(labels, scores.shape[-1]).double()
        counts = hits.sum(0)
        doubt = 1 / (counts[labels, None] + 2)
        wanted, usual = hits * (1 - doubt) + (1 - hits) * doubt / (len(counts) - 1), (counts / len(labels)).log()

        tried: list[tuple[float, Tensor]] = []

        @torch.enable_grad()
        def loss(point: Tensor) -> tuple[float, Tensor]:
            point = point.clone().requires_grad_()
            log_slope, shifts = point[0], point[1:]  # with normal priors, of deviation 1 and 2
            fit = (wanted * torch.log_softmax(log_slope.exp() * scores + usual + shifts, -1)).sum()
            value = (log_slope.square() / 2 + shifts.square().sum() / 8 - fit) / len(labels)
            tried.append((value.item(), point.detach()))
            return value.item(), torch.autograd.grad(value, point)[0]

        start = usual.new_zeros(1 + len(counts))
        minimize(loss, start, start - math.inf, start + math.inf, max_iterations=200, tolerance=1e-9)
        best = min(tried, key=lambda each: each[0])[1]
        return cls(best[0].exp(), usual + best[1:], noise, best.new_tensor(1 / (len(labels) + 2))).to(mean.device)


def _scores(mean: Tensor, variance: Tensor) -> Tensor:
    """``mean / std`` as ``[n, classes]``. The one row of two classes gives a column of each sign."""
    scores = mean / variance.sqrt()
    return torch.stack([-scores, scores], -1) if scores.dim() == 1 else scores.transpose(0, 1)
