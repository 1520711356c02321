"""Variational inference: a distribution over inducing values, and a strategy that carries it to other points."""

from covary._aliases import alias_modules
from covary.variational.distributions import (
    CholeskyVariationalDistribution,
    DeltaVariationalDistribution,
    MeanFieldVariationalDistribution,
    _VariationalDistribution,
)
from covary.variational.grid import AdditiveGridInterpolationVariationalStrategy, GridInterpolationVariationalStrategy
from covary.variational.inducing import UnwhitenedVariationalStrategy, VariationalStrategy
from covary.variational.multitask import IndependentMultitaskVariationalStrategy, LMCVariationalStrategy
from covary.variational.natural import NaturalVariationalDistribution, TrilNaturalVariationalDistribution
from covary.variational.strategy import _VariationalStrategy

__all__ = [
    "AdditiveGridInterpolationVariationalStrategy",
    "CholeskyVariationalDistribution",
    "DeltaVariationalDistribution",
    "GridInterpolationVariationalStrategy",
    "IndependentMultitaskVariationalStrategy",
    "LMCVariationalStrategy",
    "MeanFieldVariationalDistribution",
    "NaturalVariationalDistribution",
    "TrilNaturalVariationalDistribution",
    "UnwhitenedVariationalStrategy",
    "VariationalStrategy",
    "_VariationalDistribution",
    "_VariationalStrategy",
]

alias_modules(
    __name__,
    "_variational_distribution _variational_strategy cholesky_variational_distribution delta_variational_distribution "
    "mean_field_variational_distribution natural_variational_distribution tril_natural_variational_distribution "
    "independent_multitask_variational_strategy lmc_variational_strategy "
    "grid_interpolation_variational_strategy additive_grid_interpolation_variational_strategy "
    "unwhitened_variational_strategy variational_strategy",
)
