"""From the GPs' standardised latent moments to what an estimator predicts, in Python and in exported files alike."""

import math
from typing import Self

import torch
from torch import Tensor

from covary.deploy.members import Head, Outputs
from covary.training.optimizers.lbfgs import minimize


class Units(Head):
    """Maps a latent mean m and variance v to an observation's: ``level + spread * m`` and ``spread^2 (v + noise)``.

    ``level`` and ``spread`` are the targets' mean and standard deviation, under the names that model files give them.
    Each buffer is ``[]`` for one target, or else ``[t]``.
    """

    level: Tensor
    spread: Tensor
    noise: Tensor

    def __init__(self, level: Tensor, spread: Tensor, noise: Tensor) -> None:
        super().__init__(level=level.squeeze(0), spread=spread.squeeze(0), noise=noise.squeeze(0))

    def of_target(self, position: int) -> "Units":
        """The head for one of the targets alone."""
        return Units(*(each.reshape(-1)[position] for each in (self.level, self.spread, self.noise)))

    def forward(self, moments: list[Tensor], outputs: Outputs) -> list[Tensor]:
        found = [self.level + self.spread * moments[0]]
        if outputs.variance:
            found.append((moments[1] + self.noise) * self.spread.square())
        if outputs.covariance:
            spread, noise = (each.expand_as(moments[0]).flatten() for each in (self.spread, self.noise))
            place = torch.ones_like(spread).cumsum(0)  # for an identity matrix whose size a graph leaves free
            found.append((moments[-1] + (place.unsqueeze(-1) == place) * noise) * spread.unsqueeze(-1) * spread)
        return found


class Probabilities(Head):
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

    def names(self, outputs: Outputs) -> list[str]:
        if outputs != Outputs(variance=True, covariance=False, gradients=False):
            raise ValueError("A classifier gives probabilities alone. Leave out variance, covariance and gradients.")
        return ["probabilities"]

    def forward(self, moments: list[Tensor], outputs: Outputs) -> list[Tensor]:
        return [self.of_observations(moments[0], moments[1] + self.noise)]

    def of_observations(self, mean: Tensor, variance: Tensor) -> Tensor:
        """The probabilities ``[n, classes]``, from the indicators' predictive moments with the noise included."""
        sharp = torch.softmax(self.slope * _scores(mean, variance) + self.bias, -1)
        return sharp + self.doubt * (sharp.mean(-1, keepdim=True) - sharp)

    @classmethod
    def calibrated(cls, mean: Tensor, variance: Tensor, labels: Tensor, noise: Tensor) -> Self:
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
