"""Priors that torch has no distribution for."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

from covary.priors.prior import Prior, Transform, store_parameters
from covary.priors.torch_priors import NormalPrior, Value


class HorseshoePrior(Prior):
    """The horseshoe of Carvalho, Polson and Scott (2010): ``x ~ N(0, (scale c)^2)``, with c half-Cauchy.

    Its density has no closed form. ``log_prob`` takes the midpoint of their two bounds on it:
    ``(log(1 + 4 t) / 2 + log(1 + 2 t)) / (2 sqrt(2 pi^3))``, with ``t = (scale / x)^2``.

    Args:
        scale: A positive number, or a tensor that broadcasts against the hyperparameter.
        validate_args: Accepted for compatibility.
        transform: A function of the hyperparameter, to which the prior then applies.
    """

    arg_constraints = {"scale": constraints.positive}  # noqa: RUF012
    _covary_density_support = constraints.real
    has_rsample = True
    scale: Tensor

    def __init__(self, scale: Value, validate_args: bool = False, transform: Transform | None = None):
        store_parameters(self, transform, scale=scale)

    def log_prob(self, X: Tensor) -> Tensor:
        t = (self.scale / self.transform(X)).square()
        return torch.log(torch.log1p(4 * t) / 2 + torch.log1p(2 * t)) - math.log(2 * math.sqrt(2 * math.pi**3))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(torch.Size(sample_shape))
        return self.scale * self.scale.new_empty(shape).cauchy_().abs() * self.scale.new_empty(shape).normal_()


class SmoothedBoxPrior(Prior):
    """Flat in a box, with Gaussian tails: ``p(x) ∝ exp(-(distance from x to [a, b])^2 / (2 sigma^2))``.

    The last dimension is the event, so ``log_prob`` sums over it.

    Args:
        a: The lower end: a number or ``[..., k]``.
        b: The upper end, likewise.
        sigma: The width of the tails, likewise.
        validate_args: Accepted for compatibility.
        transform: A function of the hyperparameter, to which the prior then applies.
    """

    arg_constraints = {"sigma": constraints.positive, "a": constraints.real, "b": constraints.real}  # noqa: RUF012
    _covary_density_support = constraints.real
    has_rsample = True
    a: Tensor
    b: Tensor
    sigma: Tensor

    def __init__(
        self, a: Value, b: Value, sigma: Value = 0.01, validate_args: bool = False, transform: Transform | None = None
    ):
        low, high, width = torch.atleast_1d(*torch.distributions.utils.broadcast_all(a, b, sigma))
        if not (low < high).all():
            raise ValueError(f"The interval from {a} to {b} is empty.")
        store_parameters(self, transform, event_shape=low.shape[-1:], a=low, b=high, sigma=width)
        self.tails = NormalPrior(torch.zeros_like(self.sigma), self.sigma)

    def log_prob(self, x: Tensor) -> Tensor:
        value = self.transform(x)
        outside = (self.a - value).clamp_min(0) + (value - self.b).clamp_min(0)
        return (-0.5 * (outside / self.sigma).square() - _normalizer(self).log()).sum(-1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        along = self.a + _normalizer(self) * self.a.new_empty(self._extended_shape(torch.Size(sample_shape))).uniform_()
        tail = self.sigma * torch.randn_like(along)
        return torch.where(along < self.b, along, tail + torch.where(tail < 0, self.a, self.b))


def _normalizer(prior: SmoothedBoxPrior) -> Tensor:
    return prior.b - prior.a + math.sqrt(2 * math.pi) * prior.sigma
