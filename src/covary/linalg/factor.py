"""Cholesky factorization, and what is built directly on it."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from covary import settings
from covary._runtime.capture import capturing, exporting_onnx, needs_plain_autograd, uncaptured, unwrapped
from covary._runtime.checks import require_finite
from covary._runtime.modes import jitter_log
from covary._runtime.speculation import read_flag
from covary.errors import NotPSDError, NumericalWarning
from covary.linalg.triangular import inverse_from_factor_, invert_lower

# The extra matrices that a decomposition holds at its peak, without autograd and with it. Jitter takes one.
FACTOR_COPIES = 2, 4
SPECTRUM_COPIES = 3, 5


def cholesky(matrix: Tensor) -> Tensor:
    """The lower factor L of ``matrix [..., n, n]``, with ``L L^T = matrix``. It is differentiable.

    A member of the batch that fails gets growing jitter on its diagonal, with a `NumericalWarning`. If the largest
    jitter fails too, it raises `NotPSDError`.
    """
    if torch.jit.is_tracing() and not exporting_onnx():
        # A traced loss meets other matrices at every step, so the decision on jitter must stay in its graph.
        jitter, tries = settings.cholesky_jitter.value(matrix.dtype), settings.cholesky_max_tries.value()
        return _scripted()(matrix, jitter, tries, settings.explicit(settings.cholesky_jitter, matrix.dtype) is None)
    if capturing():
        return torch.linalg.cholesky(matrix)
    return _factorize(lambda: matrix, torch.linalg.cholesky_ex, matrix.dtype, Tensor.clone)


def jitters(diagonal: Tensor, precision: torch.dtype) -> list[Tensor]:
    """The amounts ``[..., 1]`` to try in turn on a ``diagonal [..., n]`` that carries the rounding of ``precision``."""
    relative = settings.explicit(settings.cholesky_jitter, precision) is None
    return _jitters(diagonal, settings.cholesky_jitter.value(precision), settings.cholesky_max_tries.value(), relative)


def _jitters(diagonal: Tensor, first: float, tries: int, relative: bool) -> list[Tensor]:
    size = diagonal.detach().abs().mean(-1, keepdim=True)
    # The nearest power of 100, so that a matrix of about unit size gets the very amounts of the setting.
    exponent = 2 * (size.log10() / 2).round().nan_to_num(0.0, 0.0, 0.0) * float(relative)
    # A posterior's diagonal can be far below the rounding of its prior, so a small matrix gets further tries.
    readable = exponent
    if not torch.jit.is_scripting():
        readable = unwrapped(exponent)
    further = int(-readable.min().clamp_max(0).item()) if tries > 0 else 0
    last = exponent.clamp_min(0) + (tries - 1)
    return [first * torch.pow(10.0, torch.minimum(exponent + step, last)) for step in range(tries + further)]


def _with_retries(matrix: Tensor, jitter: float, tries: int, relative: bool) -> Tensor:
    """`_factorize`, as far as TorchScript can express it."""
    factor, failed_at = torch.linalg.cholesky_ex(matrix)
    if bool(failed_at.any()):
        warnings.warn("The covariance matrix is numerically singular: added jitter to its diagonal.", stacklevel=2)
        added = torch.zeros_like(matrix[..., 0])
        for amount in _jitters(matrix.diagonal(0, -2, -1), jitter, tries, relative):
            added = torch.where(failed_at.unsqueeze(-1) > 0, amount, added)
            failed_at = torch.linalg.cholesky_ex(matrix.detach() + torch.diag_embed(added))[1]
        factor = torch.linalg.cholesky(matrix + torch.diag_embed(added))
    return factor


@cache
def _scripted() -> Callable[[Tensor, float, int, bool], Tensor]:
    with uncaptured(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that TorchScript is deprecated, which whoever traces has been told
        return torch.jit.script(_with_retries)


class NeedsSaferPath(Exception):
    """A deferred check failed, so the caller must compute again without its shortcut."""


def cholesky_in_place(
    build: Callable[[], Tensor], precision: torch.dtype, deferred_checks: Sequence[Tensor] = ()
) -> Tensor:
    """The lower Cholesky factor, in the memory of the matrix, with the jitter policy of `cholesky`.

    Args:
        build: Returns a contiguous ``[..., n, n]``, of which only the lower triangle need be filled. A failure
            destroys the matrix, so it may be called again.
        precision: The dtype whose rounding the entries carry, which sets the jitter.
        deferred_checks: Flags that are read along with the outcome, so that a GPU is waited for once. If one is
            false, it raises `NeedsSaferPath`.
    """
    return _factorize(build, try_cholesky_, precision, lambda matrix: matrix, deferred_checks)


def try_cholesky_(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """``cholesky_ex`` in place, on the lower triangle of a contiguous matrix."""
    # The transpose is column-major, the one layout that LAPACK takes without a copy.
    info = matrix.new_empty(matrix.shape[:-2], dtype=torch.int32)
    torch.linalg.cholesky_ex(matrix.mT, upper=True, out=(matrix.mT, info))
    return matrix, info


def _factorize(
    build: Callable[[], Tensor],
    attempt: Callable[[Tensor], tuple[Tensor, Tensor]],
    precision: torch.dtype,
    make_writable: Callable[[Tensor], Tensor],
    deferred_checks: Sequence[Tensor] = (),
) -> Tensor:
    """Try without jitter, then with growing jitter on the members of the batch that failed.

    ``make_writable`` makes what ``build`` returns safe to overwrite. In place, no second matrix is ever held.
    """
    factor, failed_at = _checked(*attempt(build()))
    failed = unwrapped(failed_at).any()
    if not read_flag(reduce(torch.logical_or, map(torch.logical_not, deferred_checks), failed), usually=False):
        return factor
    if not all(deferred_checks):
        raise NeedsSaferPath
    del factor
    matrix = make_writable(build())
    matrix = matrix.tril() if needs_plain_autograd() else matrix.tril_()
    require_finite({"The covariance matrix": matrix}, "Check the kernel, its parameters and its inputs.")
    jitter, amounts = torch.zeros_like(matrix[..., 0]), jitters(matrix.diagonal(0, -2, -1), precision)
    del matrix
    for amount in amounts:
        jitter = torch.where(failed_at.unsqueeze(-1) > 0, amount, jitter)
        jittered = make_writable(build())
        jittered.diagonal(dim1=-2, dim2=-1).add_(jitter)
        factor, failed_at = _checked(*attempt(jittered))
        if not unwrapped(failed_at).any():
            report_jitter(unwrapped(jitter).max().item())
            return factor
        del factor, jittered
    row, largest = int(unwrapped(failed_at).max()) - 1, unwrapped(jitter).max().item()
    raise NotPSDError(
        "The covariance matrix is not positive definite: its factorisation fails at row "
        f"{row}, even with jitter of {largest:.0e} on the diagonal.\n"
        "Check that the kernel is valid for these inputs, raise the noise's lower bound, or use float64."
    )


def report_jitter(amount: float) -> None:
    """Warn of jitter, unless a search is collecting the amounts to report only on its result."""
    if (collected := jitter_log.value()) is not None:
        collected.add(amount)
    elif amount:
        message = f"The covariance matrix is numerically singular: added jitter of {amount:.0e} to its diagonal."
        warnings.warn(message, NumericalWarning, stacklevel=3)


def _checked(factor: Tensor, info: Tensor) -> tuple[Tensor, Tensor]:
    # CUDA reports success on NaN input, so info alone is not enough.
    finite = factor.diagonal(0, -2, -1).sum(-1) < torch.inf
    return factor, info.maximum(~finite)


def square_root(matrix: Tensor) -> Tensor:
    """An ``A`` with ``A A^T = matrix``, for sampling: the Cholesky factor, unless rounding has ruled that out."""
    try:
        return cholesky(matrix)
    except NotPSDError:
        spectrum, basis = torch.linalg.eigh(matrix)
        # A posterior covariance is a small difference of large matrices, so its rounding errors are large too.
        if unwrapped(spectrum[..., 0] < -0.1 * spectrum[..., -1]).any():
            raise
        warnings.warn(
            "Rounded the covariance matrix's negative eigenvalues up to zero.", NumericalWarning, stacklevel=2
        )
        return basis * spectrum.clamp_min(torch.finfo(matrix.dtype).tiny).sqrt().unsqueeze(-2)


def inverse(matrix: Tensor) -> Tensor:
    """The inverse of a positive definite ``[..., n, n]``."""
    if needs_plain_autograd():
        root = invert_lower(cholesky(matrix))
        return root.mT @ root
    return _Inverse.apply(matrix)


class _Inverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        result = inverse_from_factor_(cholesky(matrix), whole=True)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (result,) = ctx.saved_tensors
        return -result @ upstream @ result
