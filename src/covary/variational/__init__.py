"""Variational inference: a distribution over inducing values, and a strategy that carries it to other points."""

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
