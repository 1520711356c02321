"""Wild targets: the few that are too far from their leave-one-out predictions to be noise."""

import torch
from torch import Tensor

_DEVIATIONS = 6.0  # Student's t with four degrees of freedom puts one row in 500 this far out
_MAX_SHARE = 0.05  # more than this are a feature of the data, and no accident
_QUANTILE, _NORMAL_QUANTILE = 0.8, 1.2816  # of |z|. The median would be zero where most rows are fitted exactly.


def robust_deviation(residuals: Tensor) -> Tensor:
    """The standard deviation of normal ``residuals [n]`` about zero, ignoring the largest fifth."""
    return residuals.abs().kthvalue(max(int(_QUANTILE * len(residuals)), 1)).values / _NORMAL_QUANTILE


def wild_rows(scores: Tensor) -> Tensor:
    """Which rows are wild, as a mask ``[n]``.

    A wild row also drags its neighbors' predictions, so drop the worst, and ask again.

    Args:
        scores: ``[n]``, each row's leave-one-out residual over its predicted deviation.
    """
    count = len(scores)
    distance = (scores - scores.median()).abs()
    limit = _DEVIATIONS * (1 + 5 / count) * robust_deviation(distance)  # few rows leave the deviation uncertain
    worst = distance.topk(max(int(_MAX_SHARE * count), 1)).indices
    return torch.zeros_like(scores, dtype=torch.bool).index_fill(0, worst, True) & (distance > limit) & (limit > 0)
