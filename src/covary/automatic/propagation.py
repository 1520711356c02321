"""Expectation propagation for class labels (Rasmussen and Williams 2006, 3.6), with one latent function for each class.

Each row's label is replaced by a site: a Gaussian observation of each class's function. A GP regression on the sites is
the posterior, and its leave-one-out predictions are the cavities, from which all sites are renewed at once.

Tensors are ``[classes, n]``. Two classes have one function, ``[n]``, and the first class's is zero.
"""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from covary.automatic.observations import Link

_STEEPNESS = math.pi / 8  # E[sigmoid(f)] is near sigmoid(mean / sqrt(1 + this * variance)) (MacKay 1992)
_LEAST_CURVATURE = 1e-6
_DAMPING = 0.7  # sites that move together overshoot by up to a factor of two
_LOG_DEVIATIONS = 0.15, 1.0  # of the link's slope and caution, a priori
_OPTIMISM_NATS = 2.0  # the hyperparameters have seen the row that is left out


class Cavity(NamedTuple):
    """The latent moments at each row, given the other rows."""

    mean: Tensor
    variance: Tensor


class Sites(NamedTuple):
    """The observations that stand for the labels."""

    targets: Tensor
    noise: Tensor

    def toward(self, other: "Sites") -> "Sites":
        """A damped step in the natural parameters."""
        noise = 1 / self.noise.reciprocal().lerp(other.noise.reciprocal(), _DAMPING)
        return Sites(noise * (self.targets / self.noise).lerp(other.targets / other.noise, _DAMPING), noise)

    def cavity(self, mean: Tensor, variance: Tensor) -> Cavity:
        """From the leave-one-out moments of the sites themselves."""
        return Cavity(mean, (variance - self.noise).clamp_min(0))


class Labels:
    """The classes ``codes [n]`` of some rows, under ``softmax(f + bias)``. The bias is the log of their shares."""

    def __init__(self, codes: Tensor) -> None:
        self.codes, self.counts = codes, torch.bincount(codes).double()
        self.bias = (self.counts / len(codes)).log()
        self.shape = codes.shape if len(self.counts) == 2 else (len(self.counts), len(codes))

    def _contest(self, cavity: Cavity) -> tuple[Tensor, Tensor]:
        """The log class probabilities under the cavity, and the factors that shrink each logit's gap to the label's."""
        mean, variance = _for_each_class(cavity.mean) + self.bias.unsqueeze(-1), _for_each_class(cavity.variance)
        own = self.codes.unsqueeze(0)
        shrink = (1 + _STEEPNESS * (variance + variance.gather(0, own))).rsqrt().scatter(0, own, 0)
        return ((mean - mean.gather(0, own)) * shrink).log_softmax(0), shrink

    def sites(self, cavity: Cavity) -> Sites:
        """The sites that match the mean and the variance of the tilted distribution, cavity times likelihood."""
        log_p, shrink = self._contest(cavity)
        p, own = log_p.exp(), self.codes.unsqueeze(0)
        pull, squares = p * shrink, p * shrink.square()
        total = pull.sum(0, keepdim=True)
        slope = (-pull).scatter(0, own, total)
        curvature = (squares - pull.square()).scatter(0, own, squares.sum(0, keepdim=True) - total.square())
        slope, curvature = (each[1] if len(each) == 2 else each for each in (slope, curvature))
        curvature = curvature.maximum(_LEAST_CURVATURE / (1 + cavity.variance))
        return Sites(cavity.mean + slope / curvature, 1 / curvature - cavity.variance)

    def log_evidence(self, sites: Sites, cavity: Cavity, of_sites: float) -> float:
        """The labels' log evidence, from that of the regression on the sites."""
        variance = cavity.variance + sites.noise
        misfit = (sites.targets - cavity.mean).square() / variance + torch.log(2 * math.pi * variance)
        return of_sites + (self._contest(cavity)[0].gather(0, self.codes.unsqueeze(0)).sum() + misfit.sum() / 2).item()


class Softmax(Link):
    """``E[softmax(f + bias)]`` in closed form, mixed with the classes' shares ``exp(bias)``.

    Each class is set against the likely ones, and the gap is shrunk by its variance. That is too cautious where many
    classes are well apart, so the variance is multiplied by ``caution``, and the evidence of f by ``slope``. The shares
    get the weight ``doubt``.
    """

    bias: Tensor
    slope: Tensor
    caution: Tensor
    doubt: Tensor

    def __init__(self, bias: Tensor, slope: Any = 1.0, caution: Any = 1.0, doubt: Any = 0.0) -> None:
        super().__init__(bias=bias, slope=slope, caution=caution, doubt=doubt)

    def forward(self, mean: Tensor, variance: Tensor) -> Tensor:
        mean, variance = (_for_each_class(each).transpose(0, 1) for each in (mean, variance))
        logits = mean + self.bias
        likely = logits.softmax(-1)
        gaps, weights = logits - (likely * logits).sum(-1, keepdim=True), likely + 1e-9  # avoids 0 / 0 below
        rivals = _of_others(weights * variance) / _of_others(weights)
        shrunk = gaps / (1 + _STEEPNESS * self.caution * (variance + rivals)).sqrt()
        sharp = (self.bias + self.slope * (shrunk - self.bias)).softmax(-1)
        return sharp + self.doubt * (self.bias.exp() - sharp)

    @classmethod
    def fitted(cls, labels: Labels, cavity: Cavity, bias: Tensor) -> Self:
        """The link that leave-one-out predictions bear out, for a population whose shares are ``exp(bias)``.

        The doubt is the chance that the inputs say nothing, and at least that of a row unlike the n seen.
        """
        least, own = 1 / (len(labels.codes) + 2), labels.codes.unsqueeze(-1)
        grid = torch.cartesian_prod(*[bias.new_tensor([-2, -1, 0, 1, 2])] * 2)  # in standard deviations of the prior
        logs, prior = grid * bias.new_tensor(_LOG_DEVIATIONS), (-grid.square().sum(-1) / 2).log_softmax(0)
        links = (cls(labels.bias, slope, caution, least).to(bias.device) for slope, caution in logs.exp())
        scores = prior + torch.stack([link(*cavity).gather(-1, own).log().sum() for link in links])
        gain = scores.logsumexp(0) - labels.counts @ labels.bias
        slope, caution = (scores.softmax(0) @ logs).exp()
        return cls(bias, slope, caution, torch.sigmoid(_OPTIMISM_NATS - gain).clamp_min(least))


def _of_others(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True) - values


def _for_each_class(moment: Tensor) -> Tensor:
    return torch.stack([torch.zeros_like(moment), moment]) if moment.dim() == 1 else moment
