"""The levels of the quantiles that a prediction is asked for."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from torch import Tensor

from covary._runtime.tensors import constant_like


def checked_levels(levels: Any, name: str) -> tuple[float, ...]:
    """The levels as plain numbers. An error calls them ``name``."""
    try:
        values = np.array(levels.tolist() if isinstance(levels, Tensor) else levels, dtype=np.float64)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not values.size or not ((values > 0) & (values < 1)).all():
        raise ValueError(f"{name} must be a list of numbers between 0 and 1, such as [0.025, 0.5, 0.975].")
    return tuple(values.tolist())


def normal_scores(levels: Sequence[float], like: Tensor) -> Tensor:
    """The standard normal's quantiles ``[q]``, with the dtype and device of ``like``."""
    return constant_like([NormalDist().inv_cdf(level) for level in levels], like)
