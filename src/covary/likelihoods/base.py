"""The base class of likelihoods."""

import copy
import math
from typing import Any, Self

import torch
from torch import Tensor

from covary import settings
from covary.distributions import MultivariateNormal
from covary.module import Module


class Likelihood(Module):
    """``p(y | f)``. A subclass defines ``forward``; whatever has no closed form is estimated from samples of f."""

    has_analytic_marginal = False

    def __init__(self, max_plate_nesting: int = 1) -> None:
        super().__init__()
        self.max_plate_nesting = max_plate_nesting

    def __call__(self, input: Tensor | MultivariateNormal, *args: Any, **kwargs: Any) -> Any:
        """``p(y | f)`` for function values, or `marginal` for a distribution over them."""
        if isinstance(input, Tensor):
            return super().__call__(input, *args, **kwargs)
        if isinstance(input, torch.distributions.Distribution):
            return self.marginal(input, *args, **kwargs)
        raise TypeError(f"A likelihood takes function values or their distribution, not {type(input).__name__}.")

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> torch.distributions.Distribution:
        raise NotImplementedError(f"{type(self).__name__} must define forward(function_samples).")

    def marginal(self, function_dist: MultivariateNormal, *args: Any, **kwargs: Any) -> Any:
        """The distribution of observations: here ``p(y | f)`` with samples of f on a new leading dimension."""
        source = function_dist.to_data_independent_dist() if self.training else function_dist
        samples = source.rsample(torch.Size([settings.num_likelihood_samples.value()]))
        return self.forward(samples, *args, **kwargs)

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        """``E[log p(y | f)]`` for each observation."""
        return Likelihood.marginal(self, function_dist, *args, **kwargs).log_prob(observations).mean(0)

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        """``log E[p(y | f)]`` for each observation."""
        log_probs = Likelihood.marginal(self, function_dist, *args, **kwargs).log_prob(observations)
        return log_probs.logsumexp(0) - math.log(log_probs.shape[0])

    def get_fantasy_likelihood(self, **kwargs: Any) -> Self:
        """The likelihood of a model that has been given further observations."""
        return copy.deepcopy(self)
