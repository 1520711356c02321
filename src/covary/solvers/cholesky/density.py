"""The Gaussian log density from a dense Cholesky factor, with its gradient in closed form.

With ``alpha = K^-1 r`` and ``W = (alpha alpha^T - K^-1) / 2``, the gradient is ``sum(W * dK)`` (Rasmussen and Williams
2006, eq. 5.9). K is built, factorized, inverted and contracted in one n x n matrix, at n^3 operations in all.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.capture import capturing, needs_plain_autograd, unwrapped
from covary._runtime.checks import require_finite
from covary._runtime.speculation import is_speculating
from covary._runtime.workspace import pooled_mul
from covary.covariance import Covariance, Dense
from covary.solvers.rounding import entry_errors
from covary.solvers.tiles import Triangle, lower_triangle, prepared

_AUTOGRAD_COPIES = 22  # at the peak of a second derivative


def log_density(covariance: Covariance, columns: Tensor, precision: torch.dtype) -> Tensor:
    """The log density ``[..., s]`` of each of the ``columns [..., n, s]``, which share the covariance's batch.

    In float32 it adds no jitter, and raises `linalg.NeedsFloat64` unless the result is accurate.
    """
    check_accuracy = columns.dtype == torch.float32 and not capturing()
    if needs_plain_autograd():
        return by_autograd(covariance, columns, check_accuracy)

    def computed(deferred_checks: list[Tensor] | None) -> Tensor:
        ready = prepared(covariance, 1.1, deferred_checks)
        options = (
            precision,
            torch.is_grad_enabled(),
            deferred_checks or (),
            entry_errors(covariance) if check_accuracy else None,
        )
        return _LogDensity.apply((ready, options), columns, *ready.tensors())

    # Each read stalls a GPU, so first try with all checks deferred to one, unless the caller gathers the reads itself.
    if columns.device.type != "cpu" and not is_speculating():
        with suppress(linalg.NeedsSaferPath):
            return computed([columns.detach().sum().isfinite()])
        require_finite({"The residual": columns}, "Check the targets and the mean.")
    return computed(None)


def _from_factor(factor: Tensor, whitened: Tensor) -> Tensor:
    half_logdet = factor.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)
    return -0.5 * ((whitened * whitened).sum(-2) + factor.shape[-1] * math.log(2 * math.pi)) - half_logdet


def by_autograd(covariance: Covariance, columns: Tensor, check_accuracy: bool = False) -> Tensor:
    """`log_density` by plain autograd. With ``check_accuracy`` it adds no jitter, and can raise `NeedsFloat64`."""
    matrix = covariance.to_dense_checked(_AUTOGRAD_COPIES, _AUTOGRAD_COPIES)
    factor, failed = torch.linalg.cholesky_ex(matrix) if check_accuracy else (linalg.cholesky(matrix), None)
    whitened = linalg.solve_lower(factor, columns)
    if check_accuracy:
        alpha = torch.linalg.solve_triangular(factor.mT, whitened, upper=True)
        _require_accuracy(entry_errors(covariance), matrix.diagonal(0, -2, -1), factor, failed, alpha)
    return _from_factor(factor, whitened)


def _require_accuracy(
    errors: Iterable[Tensor | float],
    variances: Tensor,
    factor: Tensor,
    failed: Any,
    alpha: Tensor,
    deferred_checks: Sequence[Tensor] = (),
) -> None:
    """Raise unless a float32 factorization is accurate enough, and all the ``deferred_checks`` hold.

    ``errors`` are ever tighter bounds on the rounding of K's entries. Each one tried costs one read of the device.
    """
    # A squared pivot is the variance given the earlier points, so its reciprocal is near the diagonal of K^-1.
    precisions = torch.addcmul(factor.diagonal(0, -2, -1).pow(-2).unsqueeze(-2), alpha.mT, alpha.mT)
    sensitivity, succeeded = variances.unsqueeze(-2) * precisions, ~failed.any()
    for error in errors:
        if unwrapped(
            reduce(torch.logical_and, deferred_checks, linalg.float32_suffices(error * sensitivity) & succeeded)
        ).all():
            return
        if not all(deferred_checks):
            raise linalg.NeedsSaferPath
    raise linalg.NeedsFloat64


class _LogDensity(linalg.ClosedForm):
    """``fixed`` is the prepared covariance and the options. A `Dense` one is dropped, since it would hold K."""

    @staticmethod
    def reference(fixed: Any, columns: Tensor, *tensors: Tensor) -> Tensor:
        return by_autograd(Dense(*tensors) if fixed[0] is None else fixed[0].with_tensors(tensors), columns)

    @staticmethod
    def forward(ctx: Any, fixed: Any, columns: Tensor, *tensors: Tensor) -> Tensor:
        covariance, options = fixed
        precision, with_grad, deferred_checks, errors = options
        with_gradient, whole = (
            with_grad and any(tensor.requires_grad for tensor in tensors),
            isinstance(covariance, Dense),
        )
        tiles = None if whole else Triangle(covariance)
        build = (
            partial(lower_triangle, covariance)
            if tiles is None
            else partial(tiles.matrix, with_gradient * tiles.affordable)
        )
        if errors is None:
            factor = linalg.cholesky_in_place(build, precision, deferred_checks)
        else:
            matrix = build()
            variances = matrix.diagonal(0, -2, -1).clone()
            factor, failed = linalg.try_cholesky_(matrix)
        whitened = linalg.solve_lower(factor, columns)
        result = _from_factor(factor, whitened)
        if with_grad or errors is not None:
            alpha = torch.linalg.solve_triangular(factor.mT, whitened, upper=True)
        if errors is not None:
            _require_accuracy(errors, variances, factor, failed, alpha, deferred_checks)
        if with_grad:
            # Saved tensors are freed by the backward pass; attributes would live as long as the loss does.
            inverse = linalg.inverse_from_factor_(factor, whole) if with_gradient else None
            ctx.save_for_backward(inverse, alpha)
            ctx.fixed, ctx.tiles = (None if whole else covariance, None), tiles
        return result

    @staticmethod
    def backward(
        ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        (inverse, alpha), tensors, template = saved, inputs[1:], ctx.fixed[0]
        upstream = -upstream.unsqueeze(-2)
        grad_columns, total = alpha * upstream, upstream.sum(-1, keepdim=True)
        if inverse is None:
            return grad_columns, *[None] * len(tensors)

        def twice_w(rows: slice, columns: slice) -> Tensor:
            result = pooled_mul(inverse[..., rows, columns], total)
            left, right = grad_columns[..., rows, :], alpha[..., columns, :].mT
            return result.addcmul_(left, right, value=-1) if alpha.shape[-1] == 1 else result.sub_(left @ right)

        if template is None:
            return grad_columns, twice_w(slice(None), slice(None)).mul_(0.5)
        tiles, ctx.tiles = ctx.tiles or Triangle(template.with_tensors(tensors)), None
        return grad_columns, *tiles.pull_all(twice_w)
