"""Priors over hyperparameters. Each is a distribution and a module, so it is cast, moved and saved with its model."""

from covary.priors.lkj import LKJCholeskyFactorPrior, LKJCovariancePrior, LKJPrior
from covary.priors.prior import Prior
from covary.priors.shrinkage import HorseshoePrior, SmoothedBoxPrior
from covary.priors.torch_priors import (
    GammaPrior,
    HalfCauchyPrior,
    HalfNormalPrior,
    LogNormalPrior,
    MultivariateNormalPrior,
    NormalPrior,
    UniformPrior,
)

__all__ = [
    "GammaPrior",
    "HalfCauchyPrior",
    "HalfNormalPrior",
    "HorseshoePrior",
    "LKJCholeskyFactorPrior",
    "LKJCovariancePrior",
    "LKJPrior",
    "LogNormalPrior",
    "MultivariateNormalPrior",
    "NormalPrior",
    "Prior",
    "SmoothedBoxPrior",
    "UniformPrior",
]
