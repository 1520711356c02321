"""Dense factorizations and their policy on jitter and precision, hand-written gradients, and neighbors. Internal."""

from covary.linalg.closed_form import ClosedForm, KeptInputs, replay
from covary.linalg.factor import (
    FACTOR_COPIES,
    SPECTRUM_COPIES,
    NeedsSaferPath,
    cholesky,
    cholesky_in_place,
    inverse,
    jitters,
    report_jitter,
    square_root,
    try_cholesky_,
)
from covary.linalg.neighbors import NeighborIndex, nearest_neighbors
from covary.linalg.precision import NeedsFloat64, float32_suffices
from covary.linalg.roots import inverse_square_root, pivoted_cholesky, symmetric_root
from covary.linalg.triangular import inverse_from_factor_, invert_lower, invert_lower_, solve_factored, solve_lower

__all__ = [
    "FACTOR_COPIES",
    "SPECTRUM_COPIES",
    "ClosedForm",
    "KeptInputs",
    "NeedsFloat64",
    "NeedsSaferPath",
    "NeighborIndex",
    "cholesky",
    "cholesky_in_place",
    "float32_suffices",
    "inverse",
    "inverse_from_factor_",
    "inverse_square_root",
    "invert_lower",
    "invert_lower_",
    "jitters",
    "nearest_neighbors",
    "pivoted_cholesky",
    "replay",
    "report_jitter",
    "solve_factored",
    "solve_lower",
    "square_root",
    "symmetric_root",
    "try_cholesky_",
]
