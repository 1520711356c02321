"""Only the names that GPyTorch users import from its ``utils``."""

from covary.compat.utils import (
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
from covary.compat.utils.memoize import cached
from covary.compat.utils.nearest_neighbors import NNUtil
from covary.compat.utils.sum_interaction_terms import sum_interaction_terms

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
