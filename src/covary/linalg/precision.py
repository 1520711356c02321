"""The one criterion by which a float32 objective is computed in float64.

Rounding the entries of K by dK moves a Gaussian log density by ``tr((alpha alpha^T - K^-1) dK) / 2``. With errors of
about ``eps K_ii``, that is of the order of ``eps sum_i K_ii (K^-1_ii + alpha_i^2)``. Sparse and variational bounds
subtract two variances of the prior's size and divide by the noise, so the same sum holds for them, with the noise's
precision in place of the bracket. Measured errors reach three times this estimate.
"""

from typing import Any

import torch

_EPS32 = torch.finfo(torch.float32).eps
_MAX_ERROR, _MAX_ERROR_PER_POINT = 0.02, 4e-4  # in nats


class NeedsFloat64(Exception):
    """Float32 has too few digits for this problem."""


def float32_suffices(sensitivity: Any) -> Any:
    """Whether float32 leaves each log density right to 0.1, as a flag that has not been read from its device.

    Args:
        sensitivity: A tensor or array ``[..., n]``: each point's prior variance, times the precision with which the
            objective weighs it. NaN gives false.
    """
    return (sensitivity.sum(-1) <= max_float32_sensitivity(sensitivity.shape[-1])).all()


def max_float32_sensitivity(count: int) -> float:
    """The largest sum of the sensitivities of this many points for which `float32_suffices`."""
    return min(_MAX_ERROR, _MAX_ERROR_PER_POINT * count) / _EPS32
