"""The Gaussian likelihood that reads a NaN target as missing, whatever the policy."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from covary import settings
from covary._runtime.overrides import refuse_uncalled
from covary.likelihoods.gaussian import GaussianLikelihood


class GaussianLikelihoodWithMissingObs(GaussianLikelihood):
    """`GaussianLikelihood` for which a NaN target is missing: it scores zero, and an exact GP is not conditioned on it.

    Args:
        **kwargs: The arguments of `GaussianLikelihood`.
    """

    MISSING_VALUE_FILL = -999.0  # only for code that reads it: nothing is filled in here

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def expected_log_prob(self, *args: Any, **kwargs: Any) -> Tensor:
        with nan_policy(self):
            return super().expected_log_prob(*args, **kwargs)

    def log_marginal(self, *args: Any, **kwargs: Any) -> Tensor:
        with nan_policy(self):
            return super().log_marginal(*args, **kwargs)


def nan_policy(likelihood: object) -> AbstractContextManager[Any]:
    """The context in which to use a model's targets: NaN is masked if the likelihood reads it as missing."""
    if not isinstance(likelihood, GaussianLikelihoodWithMissingObs):
        return nullcontext()
    refuse_uncalled(likelihood, "Set the missing targets to NaN instead.")
    return settings.observation_nan_policy("mask")
