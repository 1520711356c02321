"""Only the names that GPyTorch users import from its ``utils``."""

from covary.utils import (
    cholesky,
    errors,
    grid,
    interpolation,
    memoize,
    nearest_neighbors,
    quadrature,
    transforms,
    warnings,
)
from covary.utils.memoize import cached
from covary.utils.nearest_neighbors import NNUtil
from covary.utils.sum_interaction_terms import sum_interaction_terms

__all__ = [
    "NNUtil",
    "cached",
    "cholesky",
    "errors",
    "grid",
    "interpolation",
    "memoize",
    "nearest_neighbors",
    "quadrature",
    "sum_interaction_terms",
    "transforms",
    "warnings",
]
