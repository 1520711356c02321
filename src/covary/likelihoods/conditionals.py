"""Versions of torch's distributions and functions that the exporters can translate."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, distributions
from torch.distributions.utils import broadcast_all

from covary._runtime.capture import capturing
from covary._runtime.tensors import exact_constant
from covary.distributions import Distribution


class _UnlessCapturing:
    def __bool__(self) -> bool:
        return not capturing()


@contextmanager
def unvalidated() -> Iterator[None]:
    """While capturing, switch off torch's validation of distributions, which branches on values as no graph can."""
    if not (capturing() and distributions.Distribution._validate_args):
        yield
        return
    # The flag is global, so it is replaced by an object that is false only in a capturing thread.
    distributions.Distribution._validate_args = _UnlessCapturing()  # type: ignore[assignment]
    try:
        yield
    finally:
        distributions.Distribution.set_default_validate_args(True)


def normal_cdf(z: Tensor) -> Tensor:
    """``Phi(z)``, with its relative accuracy kept in the lower tail."""
    x = z * exact_constant(-math.sqrt(0.5), z)
    if not capturing():
        return 0.5 * torch.erfc(x)
    # ONNX Runtime has no float64 Erf. This is the midpoint rule, at step 1/2, for erfc's integral over the real line,
    # plus the residue at its pole: it is off by exp(-4 pi^2), below float64's precision.
    x = x.clamp(-30, 30)
    nodes = (0.5 * z.new_ones(13).cumsum(0) - 0.25).square()
    rule = (torch.exp(-nodes) / (nodes + x.square().unsqueeze(-1))).sum(-1)
    residue = 1 / (1 + torch.exp((exact_constant(4 * math.pi, z) * x).clamp_max(80)))
    return x * torch.exp(-x.square()) * rule / exact_constant(2 * math.pi, z) + residue.masked_fill(x > 6.25, 0)


class StudentT(distributions.StudentT, Distribution):
    """Torch's own validates a sampler at construction and takes moments by boolean indexing, which no graph can."""

    def __init__(self, df: Tensor, loc: Tensor, scale: Tensor) -> None:
        self.df, self.loc, self.scale = broadcast_all(df, loc, scale)
        distributions.Distribution.__init__(self, self.loc.shape, validate_args=False)

    @property
    def _chi2(self) -> distributions.Chi2:  # type: ignore[override]
        return distributions.Chi2(self.df, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "StudentT":
        return StudentT(self.df, self.loc.expand(batch_shape), self.scale)

    @property
    def mean(self) -> Tensor:
        return self.loc.masked_fill(self.df <= 1, torch.nan)

    @property
    def variance(self) -> Tensor:
        finite = self.scale.square() * self.df / (self.df - 2)
        return finite.masked_fill(self.df <= 2, torch.inf).masked_fill(self.df <= 1, torch.nan)


class NegativeBinomial(distributions.NegativeBinomial, Distribution):
    """Torch's own takes moments by way of the logits, which it computes under a switch of the gradient mode."""

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs / (1 - self.probs)

    @property
    def variance(self) -> Tensor:
        return self.mean / (1 - self.probs)


class Categorical(distributions.Categorical, Distribution):
    """Its moments, which torch leaves as NaN, are those of the one-hot label: the mean is the class probabilities."""

    @property
    def mean(self) -> Tensor:
        return self.logits.softmax(-1)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean)
