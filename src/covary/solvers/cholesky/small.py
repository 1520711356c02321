"""The dense log density of the commonest model when it is small: one scaled radial kernel plus noise, on the CPU.

At that size a step is mostly the overhead of calling torch. So this computes the formulas of `density.py` in a third of
the calls, and leaves the small ones to NumPy. Matrix products stay with torch, since NumPy's would wake a second pool
of threads. Optimizers and samplers that know their model call `evidence` directly, without autograd.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import from_numpy

from covary import linalg
from covary._runtime.workspace import pooled_matmul, pooled_out
from covary.covariance import Profile
from covary.covariance.distance import max_expandable_r2, moments_by_differences, r2_by_differences, zero_clamped_slopes
from covary.errors import NotPSDError


class Gradient(NamedTuple):
    """Of the log density. The lengthscale has an entry per feature and the noise one per point, even if shared."""

    residual: np.ndarray
    points: np.ndarray | None
    lengthscale: np.ndarray
    scale: float
    noise: np.ndarray


@np.errstate(all="ignore")
def evidence(
    profile: Profile,
    points: np.ndarray,
    lengthscale: np.ndarray,
    scale: float,
    noise: np.ndarray | float,
    residual: np.ndarray,
    with_gradient: bool = True,
    with_input_gradient: bool = False,
) -> tuple[float, Any]:
    """``log N(residual | 0, scale * profile(|x - x'|^2 / lengthscale^2) + noise I)``.

    Args:
        profile: The kernel as a function of the squared distance. It must have a slope.
        points: ``[n, d]``.
        lengthscale: ``[d]`` or ``[1]``.
        scale: The kernel's variance.
        noise: A variance, or ``[n]`` of them.
        residual: ``[n]``.
        with_gradient: Whether to compute the gradient.
        with_input_gradient: Whether that includes the points'.

    Returns:
        The value, and its `Gradient` or None.

    Raises:
        NotPSDError: If the factorization fails. No jitter is tried.
        linalg.NeedsFloat64: If the arrays are float32, and the result would be inaccurate.
    """
    assert profile.slope is not None
    size, count = points.shape
    # The two sides of `distance.augmented`. With the points along the rows, NumPy's inner loops are long.
    sides = np.ones((2, count + 2, size), points.dtype)
    a, norms, (left, right) = sides[0, :count], sides[0, count], from_numpy(sides).unbind()
    a[:] = points.T
    a -= a.sum(1, keepdims=True) / size
    a /= lengthscale[:, None]
    sides[1, :count], sides[1, -1] = a * -2, (a * a).sum(0, out=norms)
    by_matmul = norms.max() <= max_expandable_r2(count, profile.rough, left.dtype)
    if by_matmul:
        r2 = pooled_matmul(left.T, right)
        _diagonal(r2.numpy())[:] = 0
    else:
        arguments = from_numpy(points), from_numpy(points), from_numpy(lengthscale[None])
        r2 = r2_by_differences(*arguments)
    kernel, slope, factor = profile.slope(r2)

    # Its transpose is the same matrix in the layout that LAPACK overwrites: with its factor, and then its inverse.
    matrix = torch.mul(kernel, scale, out=pooled_out(kernel))
    diagonal, columns = _diagonal(matrix.numpy()), matrix.T
    diagonal += noise
    variances = diagonal.copy() if diagonal.itemsize == 4 else None
    failed = torch.linalg.cholesky_ex(columns, upper=True, out=(columns, from_numpy(np.empty((), np.int32))))[1]
    half_logdet = np.log(diagonal).sum()
    if failed.item() or not math.isfinite(half_logdet):
        raise NotPSDError("The covariance matrix is not positive definite.")
    whitened = torch.linalg.solve_triangular(matrix, from_numpy(residual[:, None]), upper=False)
    value = -0.5 * (np.square(whitened.numpy()).sum() + size * math.log(2 * math.pi)) - half_logdet
    if not with_gradient and variances is None:
        return value, None
    alpha = torch.linalg.solve_triangular(columns, whitened, upper=True)
    if variances is not None and not linalg.float32_suffices(variances * (diagonal**-2 + alpha.numpy()[:, 0] ** 2)):
        raise linalg.NeedsFloat64
    if not with_gradient:
        return value, None

    linalg.inverse_from_factor_(matrix, whole=True)
    twice_w = matrix.addmm_(alpha, alpha.T, beta=-1)  # the gradient is sum(twice_w * dK) / 2
    grad_noise, grad_scale = diagonal / 2, torch.dot(twice_w.view(-1), kernel.view(-1)).item() / 2
    if by_matmul:
        sums = torch.mm(left, twice_w.mul_(slope)).numpy()
        pulls = a * sums[-1] - sums[:count]
        squares, by_row = 2 * (a * pulls).sum(1), pulls.T
    else:
        moments = moments_by_differences(twice_w.mul_(zero_clamped_slopes(slope)), *arguments, with_input_gradient)
        squares, by_row = moments.squares.numpy()[0], moments.by_row
    rate = -scale * factor / lengthscale
    grad_points = np.asarray(by_row) * (-2 * rate) if with_input_gradient else None
    return value, Gradient(-alpha.numpy()[:, 0], grad_points, squares * rate, grad_scale, grad_noise)


def _diagonal(matrix: np.ndarray) -> np.ndarray:
    """A view that can be written to."""
    return matrix.reshape(-1)[:: len(matrix) + 1]
