"""Distributions over function values."""

from covary.distributions import base_distributions
from covary.distributions.base import Distribution
from covary.distributions.delta import Delta
from covary.distributions.mixture import NormalMixture
from covary.distributions.multitask import MultitaskMultivariateNormal
from covary.distributions.multivariate_normal import MultivariateNormal
from covary.distributions.warped import Warped

__all__ = [
    "Delta",
    "Distribution",
    "MultitaskMultivariateNormal",
    "MultivariateNormal",
    "NormalMixture",
    "Warped",
    "base_distributions",
]
