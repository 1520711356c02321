"""The Gaussian likelihood that reads a NaN target as missing, whatever the policy."""

from typing import Any

from torch import Tensor

from covary import settings
from covary.likelihoods.gaussian import GaussianLikelihood


class GaussianLikelihoodWithMissingObs(GaussianLikelihood):
    """A NaN target scores zero. For an exact GP, use ``settings.observation_nan_policy("mask")`` instead."""

    MISSING_VALUE_FILL = -999.0  # only for code that reads it: nothing is filled in here

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def expected_log_prob(self, *args: Any, **kwargs: Any) -> Tensor:
        with settings.observation_nan_policy("mask"):
            return super().expected_log_prob(*args, **kwargs)

    def log_marginal(self, *args: Any, **kwargs: Any) -> Tensor:
        with settings.observation_nan_policy("mask"):
            return super().log_marginal(*args, **kwargs)
