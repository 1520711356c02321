"""The dense log density of the commonest model when it is small: one scaled radial kernel and noise, on the CPU.

There a step is mostly the cost of calling torch, so this does what `density` does in a third of the calls, and leaves
the small ones to NumPy. Products stay with torch, since NumPy's would wake a second pool of threads.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from covary import linalg
from covary._capture import suits_numpy, unwatched
from covary._tensors import rounds_products
from covary._workspace import product, spare
from covary.covariance import Constant, Covariance, Diagonal, Product, Radial, Sum
from covary.covariance.distance import by_differences, expandable_reach, moments_by_differences, vanishing
from covary.solvers.density import by_autograd

_MOST_POINTS = 640


class _Failed(Exception):
    pass


def small_log_density(covariance: Covariance, residual: Tensor) -> Tensor | None:
    """None for any other problem, and for one that needs jitter or is not finite."""
    if type(covariance) is not Sum or len(covariance.parts) != 2 or residual.dim() != 1 or not unwatched():
        return None
    signal, noise = covariance.parts
    leaf, *scales = signal.parts if type(signal) is Product else (signal,)
    if not (type(leaf) is Radial and leaf.profile.slope and leaf.right is None and type(noise) is Diagonal):
        return None
    if len(scales) > 1 or any(type(scale) is not Constant for scale in scales) or len(covariance.shape) > 2:
        return None
    tensors, size = covariance._tensors(), residual.shape[0]
    if not 1 < size <= _MOST_POINTS or not leaf.left.numel() or rounds_products(residual):
        return None
    if not all(t.dtype == residual.dtype and suits_numpy(t) for t in (residual, *tensors)):
        return None
    try:
        learns = torch.is_grad_enabled() and any(t.requires_grad for t in (residual, *tensors))
        return _LogDensity.apply((covariance, leaf.profile, learns), residual, *tensors)
    except _Failed:
        return None


class _LogDensity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, problem: Any, *tensors: Tensor) -> Tensor:
        ctx.covariance, profile, learns = problem
        ctx.save_for_backward(*tensors)
        with np.errstate(all="ignore"):
            value, ctx.gradients = _computed(profile, learns, *tensors)
        return from_numpy(np.asarray(value))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        if linalg.must_replay(upstream):

            def plain(residual: Tensor, *rest: Tensor) -> Tensor:
                return by_autograd(ctx.covariance._over(rest), residual.unsqueeze(-1)).squeeze(-1)

            return None, *linalg.replay(plain, tensors, upstream)
        weight = upstream.item()
        return None, *[None if gradient is None else from_numpy(gradient * weight) for gradient in ctx.gradients]


def _computed(
    profile: Any, learns: bool, residual: Tensor, points: Tensor, lengthscale: Tensor, *others: Tensor
) -> tuple[Any, list[Any]]:
    """The value, and its gradient in each of the tensors."""
    r, x, length, *scales, noise = [t.numpy(force=True) for t in (residual, points, lengthscale, *others)]
    size, scale = len(r), scales[0].item() if scales else 1.0
    a = (x - x.sum(0) / size) / length
    norms, ones = (a * a).sum(1, keepdims=True), np.ones_like(a[:, :1])
    expands = norms.max() <= expandable_reach(x.shape[1], profile.rough, points.dtype)
    if expands:
        right = from_numpy(np.concatenate([a, ones, norms], 1))
        r2 = product(from_numpy(np.concatenate([a * -2, norms, ones], 1)), right.T)
        _diagonal(r2.numpy())[:] = 0
    else:
        r2 = by_differences(points, points, lengthscale)
    kernel, slope, factor = profile.slope(r2)

    # Its transpose is the same matrix in the layout that LAPACK overwrites: with its factor, and then its inverse.
    held = torch.mul(kernel, scale, out=spare(kernel))
    matrix, columns = held.numpy(), held.T
    _diagonal(matrix)[:] += noise
    failed = torch.linalg.cholesky_ex(columns, out=(columns, from_numpy(np.empty((), np.int32))))[1]
    half_logdet = np.log(_diagonal(matrix)).sum()
    if failed.item() or not math.isfinite(half_logdet):
        raise _Failed
    whitened = torch.linalg.solve_triangular(columns, from_numpy(r[:, None]), upper=False)
    value = -0.5 * (np.square(whitened.numpy()).sum() + size * math.log(2 * math.pi)) - half_logdet
    if not learns:
        return r.dtype.type(value), []

    alpha = torch.linalg.solve_triangular(held, whitened, upper=True)
    torch.cholesky_inverse(columns, out=columns)
    doubled = held.addmm_(alpha, alpha.T, beta=-1)  # the gradient is sum(doubled * dK) / 2
    by_noise = _diagonal(matrix) / 2
    by_scale = [np.full_like(each, torch.dot(doubled.view(-1), kernel.view(-1)).item() / 2) for each in scales]
    if expands:
        sums = torch.mm(doubled.mul_(slope), right).numpy()
        by_row = a * sums[:, -2:-1] - sums[:, :-2]
        squares = 2 * (a * by_row).sum(0, keepdims=True)
    else:
        weight = doubled.mul_(vanishing(slope))
        moments = moments_by_differences(weight, points, points, lengthscale, points.requires_grad)
        squares, by_row = (each if each is None else each.numpy() for each in moments[:2])
    rate = -scale * factor / length
    by_points = by_row * (-2 * rate) if points.requires_grad else None
    return r.dtype.type(value), [-alpha.numpy()[:, 0], by_points, squares * rate, *by_scale, by_noise]


def _diagonal(matrix: np.ndarray) -> np.ndarray:
    """A view that can be written to."""
    return matrix.reshape(-1)[:: len(matrix) + 1]
