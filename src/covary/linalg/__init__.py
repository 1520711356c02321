"""Dense factorisations, with the one policy on finiteness and jitter. Internal."""

from covary.linalg.factor import (
    FACTOR_COPIES,
    LEAST_FLOAT32_SHARE,
    SPECTRUM_COPIES,
    Unmet,
    cholesky,
    cholesky_in_place,
    inverse,
    report_jitter,
    square_root,
)
from covary.linalg.replay import must_replay, replay
from covary.linalg.roots import inverse_square_root, pivoted
from covary.linalg.triangular import inverse_from_factor_, invert_lower_, inverted, solve_factored, solve_lower

__all__ = [
    "FACTOR_COPIES",
    "LEAST_FLOAT32_SHARE",
    "SPECTRUM_COPIES",
    "Unmet",
    "cholesky",
    "cholesky_in_place",
    "inverse",
    "inverse_from_factor_",
    "inverse_square_root",
    "invert_lower_",
    "inverted",
    "must_replay",
    "pivoted",
    "replay",
    "report_jitter",
    "solve_factored",
    "solve_lower",
    "square_root",
]
