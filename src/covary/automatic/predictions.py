"""A target's predictive distribution: a weighted mixture of its members'. Exported files run the same code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import capturing
from covary._runtime.tensors import constant_like
from covary.automatic.observations import Normal, Support
from covary.deploy.quantiles import checked_levels, inverted, normal_cdf, normal_scores


class Component(NamedTuple):
    """One member at m points: its weight, the moments ``[..., m]`` of its latent function, and its noise or None."""

    observation: Normal
    weight: Tensor
    mean: Tensor
    variance: Tensor
    noise: Tensor | None

    @property
    def normal(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.mean, self.variance, self.noise

    def rows(self, index: slice) -> "Component":
        noise = None if self.noise is None else self.noise[..., index]
        return self._replace(mean=self.mean[..., index], variance=self.variance[..., index], noise=noise)


@dataclass(frozen=True)
class Prediction:
    """The distribution of one target at each of m points, in its own units."""

    components: Sequence[Component]
    support: Support

    def _in_blocks(self, function: Callable[["Prediction"], Tensor], dim: int) -> Tensor:
        """The function of a few rows at a time, since it holds many numbers for each."""
        step = sizes.PREDICTION_BLOCK_ROWS
        if capturing() or (count := self.components[0].mean.shape[-1]) <= step:
            return function(self)
        blocks = ([each.rows(slice(i, i + step)) for each in self.components] for i in range(0, count, step))
        return torch.cat([function(Prediction(block, self.support)) for block in blocks], dim)

    def _average(self, values: Sequence[Tensor]) -> Tensor:
        return reduce(torch.add, (each.weight * value for each, value in zip(self.components, values, strict=True)))

    def _each_moments(self) -> list[tuple[Tensor, Tensor]]:
        return [each.observation.moments(*each.normal, self.support) for each in self.components]

    def _mixed_moments(self) -> tuple[Tensor, Tensor]:
        each = self._each_moments()
        if len(each) == 1:
            return each[0]
        mean = self._average([own for own, _ in each])
        return mean, self._average([variance + (own - mean).square() for own, variance in each])

    @cached_property
    def _moments(self) -> Sequence[Tensor]:
        if capturing():
            return self._mixed_moments()
        return self._in_blocks(lambda block: torch.stack(block._mixed_moments()), -1).unbind()

    @property
    def mean(self) -> Tensor:
        """``[..., m]``."""
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        """``[..., m]``, by the law of total variance."""
        return self._moments[1]

    def covariance(self, latent: Sequence[Tensor]) -> Tensor:
        """``[m, m]``, given that of each member's latent function."""
        parts = []
        for each, own, (mean, _) in zip(self.components, latent, self._each_moments(), strict=True):
            assert each.noise is not None
            within = each.observation.covariance(each.mean, own, each.variance, each.noise, self.support)
            parts.append(within + (mean - self.mean).unsqueeze(-1) * (mean - self.mean).unsqueeze(-2))
        place = torch.ones_like(self.mean).cumsum(-1)  # for an identity matrix whose size a graph leaves free
        is_diagonal = place.unsqueeze(-1) == place.unsqueeze(-2)
        return torch.where(is_diagonal, self.variance.unsqueeze(-1), self._average(parts))

    def sample(self, latent: Sequence[Tensor], count: int, random: np.random.RandomState) -> Tensor:
        """Joint draws ``[m, count]``, given the covariance of each member's latent function."""
        weights = [each.weight.item() for each in self.components]
        chosen, draws = random.choice(len(weights), count, p=weights), self.mean.new_empty(len(self.mean), count)
        for position in np.unique(chosen):
            each, columns = self.components[position], np.flatnonzero(chosen == position).tolist()
            assert each.noise is not None
            spectrum, basis = torch.linalg.eigh(latent[position])
            normals = basis.new_tensor(random.standard_normal((len(basis), len(columns))))
            values = each.mean.unsqueeze(-1) + (basis * spectrum.clamp_min(0).sqrt()) @ normals
            noise = each.observation.noise_draws(each.noise, len(columns), random)
            draws[:, columns] = each.observation.target(values + noise)
        return self.support.nearest(draws)

    def cdf(self, y: Tensor) -> Tensor:
        """The probability of at most ``y [..., m, q]``, before any clipping or rounding to the support."""
        scores, shares = zip(*(each.observation.scores(y, *each.normal) for each in self.components), strict=True)
        weights = torch.cat([each.weight * own for each, own in zip(self.components, shares, strict=True)])
        return (normal_cdf(torch.cat(scores, -2)) * weights.unsqueeze(-1)).sum(-2)

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """The values ``[..., m, q]`` below which the shares ``levels`` lie."""
        checked = checked_levels(levels, "levels")
        return self.support.nearest(self._in_blocks(lambda block: block._quantiles(checked), -2))

    def _quantiles(self, levels: Sequence[float]) -> Tensor:
        first, scores = self.components[0], normal_scores(levels, self.components[0].mean)
        lows, highs = zip(*(c.observation.quantile_bounds(scores, *c.normal) for c in self.components), strict=True)
        if len(lows) == 1 and (first.noise is None or first.observation.scales is None):
            return lows[0]
        low, high = (self.support.clipped(reduce(*ends)) for ends in ((torch.minimum, lows), (torch.maximum, highs)))
        bulk, _ = first.observation.quantile_bounds(constant_like([0.0, 1.0], scores), *first.normal)  # the heaviest's
        return inverted(
            self.cdf, constant_like(levels, scores), low, high, bulk[..., :1], bulk[..., 1:] - bulk[..., :1]
        )
