"""An even mixture of normals at each point."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, MixtureSameFamily, Normal

_HALVINGS = 50
TWO_SIGMA = 0.02275013194817921  # the mass of a normal beyond two standard deviations


class NormalMixture(MixtureSameFamily):
    """``p(y) = mean_s N(y | means_s, variances_s)`` at each point: the marginals under S equally likely normals.

    Args:
        means: ``[..., S]``.
        variances: ``[..., S]``.
    """

    def __init__(self, means: Tensor, variances: Tensor) -> None:
        weights = Categorical(logits=torch.zeros_like(means), validate_args=False)
        super().__init__(weights, Normal(means, variances.sqrt(), validate_args=False), validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "NormalMixture":
        each = self.component_distribution
        return NormalMixture(each.mean.expand(*batch_shape, -1), each.variance.expand(*batch_shape, -1))

    def quantile(self, q: Tensor | float) -> Tensor:
        """The value below which the share ``q`` lies. For k levels ``[k]`` the result is ``[k, ...]``."""
        levels = torch.as_tensor(q, dtype=self.mean.dtype, device=self.mean.device)
        return self.icdf(levels.reshape((*levels.shape, *[1] * len(self.batch_shape))))

    def icdf(self, value: Tensor) -> Tensor:
        """The quantiles at the levels ``value``, which broadcast against the batch. Bisection finds them."""
        if not ((value > 0) & (value < 1)).all():
            raise ValueError("The level of a quantile must be between 0 and 1.")
        with torch.no_grad():
            low, high = self.component_distribution.icdf(value.unsqueeze(-1)).aminmax(dim=-1)
            for _ in range(_HALVINGS):
                middle = (low + high) / 2
                below = self.cdf(middle) < value
                low, high = torch.where(below, middle, low), torch.where(below, high, middle)
            density = self.log_prob(high).exp().clamp_min(torch.finfo(high.dtype).tiny)
        shortfall = value - self.cdf(high)
        return high + (shortfall - shortfall.detach()) / density  # adds nothing but the implicit gradient

    def confidence_region(self) -> tuple[Tensor, Tensor]:
        """The quantiles that for a normal lie two standard deviations from the mean."""
        return self.quantile(TWO_SIGMA), self.quantile(1 - TWO_SIGMA)
