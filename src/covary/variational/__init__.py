"""Variational inference: a distribution over inducing values, and a strategy that carries it to other points."""

from covary._runtime.aliases import alias_modules
from covary.variational.ciq import CiqVariationalStrategy
from covary.variational.decoupled import BatchDecoupledVariationalStrategy, OrthogonallyDecoupledVariationalStrategy
from covary.variational.distributions import (
    CholeskyVariationalDistribution,
    DeltaVariationalDistribution,
    MeanFieldVariationalDistribution,
    _VariationalDistribution,
)
from covary.variational.grid import AdditiveGridInterpolationVariationalStrategy, GridInterpolationVariationalStrategy
from covary.variational.inducing import (
    LargeBatchVariationalStrategy,
    UnwhitenedVariationalStrategy,
    VariationalStrategy,
)
from covary.variational.multitask import (
    IndependentMultitaskVariationalStrategy,
    LMCVariationalStrategy,
    MultitaskVariationalStrategy,
)
from covary.variational.natural import (
    NaturalVariationalDistribution,
    TrilNaturalVariationalDistribution,
    _NaturalVariationalDistribution,
)
from covary.variational.neighbors import NNVariationalStrategy
from covary.variational.strategy import _VariationalStrategy

__all__ = [
    "AdditiveGridInterpolationVariationalStrategy",
    "BatchDecoupledVariationalStrategy",
    "CholeskyVariationalDistribution",
    "CiqVariationalStrategy",
    "DeltaVariationalDistribution",
    "GridInterpolationVariationalStrategy",
    "IndependentMultitaskVariationalStrategy",
    "LMCVariationalStrategy",
    "LargeBatchVariationalStrategy",
    "MeanFieldVariationalDistribution",
    "MultitaskVariationalStrategy",
    "NNVariationalStrategy",
    "NaturalVariationalDistribution",
    "OrthogonallyDecoupledVariationalStrategy",
    "TrilNaturalVariationalDistribution",
    "UnwhitenedVariationalStrategy",
    "VariationalStrategy",
    "_NaturalVariationalDistribution",
    "_VariationalDistribution",
    "_VariationalStrategy",
]

alias_modules(
    __name__,
    "_variational_distribution _variational_strategy cholesky_variational_distribution delta_variational_distribution "
    "mean_field_variational_distribution natural_variational_distribution tril_natural_variational_distribution "
    "batch_decoupled_variational_strategy ciq_variational_strategy large_batch_variational_strategy "
    "nearest_neighbor_variational_strategy orthogonally_decoupled_variational_strategy "
    "independent_multitask_variational_strategy lmc_variational_strategy "
    "grid_interpolation_variational_strategy additive_grid_interpolation_variational_strategy "
    "unwhitened_variational_strategy variational_strategy",
)
