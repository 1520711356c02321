"""How large the float32 rounding error of a covariance's entries is, and how to evaluate them in float64."""

from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.capture import capturing, unwrapped
from covary._runtime.speculation import read_flag
from covary._runtime.tensors import cast_like, to_float64
from covary.covariance import Covariance, Radial
from covary.covariance.calls import KernelCall
from covary.covariance.features import Mapped
from covary.covariance.pairwise import Formula

_USUAL_ERROR = 4 * torch.finfo(torch.float32).eps
_LARGE_MULTIPLE = 256.0  # covers thousands of periods, since the errors of different entries mostly cancel


def _may_oscillate(leaf: Covariance) -> bool:
    if isinstance(leaf, Radial):
        return leaf.profile.slope is None  # the profiles with a slope all decay
    return isinstance(leaf, Formula | Mapped | KernelCall)


def entry_errors(covariance: Covariance) -> Iterator[Tensor | float]:
    """Estimates of the error of its float32 entries, in units of the usual error: a cheap bound, then a tighter one.

    Only oscillating kernels exceed the usual: a phase of a hundred periods has lost three digits before its sine is
    taken. The tighter estimate measures that, by evaluating one row in float64.
    """
    if any(map(_may_oscillate, covariance.leaves())) and covariance.shape.numel():
        yield _LARGE_MULTIPLE
        yield _measured_error(covariance)
    else:
        yield 1.0


@torch.no_grad()
def _measured_error(covariance: Covariance) -> Tensor | float:
    try:
        row = covariance.submatrix(slice(covariance.shape[-1] - 1, None), slice(None))
        rounded = row.to_dense()
    except RuntimeError:  # a user's kernel with an argument for each point cannot be split
        return 1.0
    exact = cast_like(in_float64(row, to_float64(rounded)).to_dense(), rounded)
    return ((rounded - exact).abs().max() / (_USUAL_ERROR * exact.abs().max())).nan_to_num(1).clamp_min(1)


@torch.no_grad()
def bound_suits_float32(priors: Sequence[Covariance], noise: Covariance) -> bool:
    """Whether float32 suffices for a sparse GP's bound, given the exact kernels ``priors`` that it approximates.

    The trace term ``(Kxx - Qxx) / noise`` cancels when the inducing points explain nearly all of the prior variance.
    """
    if capturing():
        return False
    variances = reduce(torch.add, [prior.compute_diagonal() for prior in priors])
    return read_flag(unwrapped(linalg.float32_suffices(variances / noise.compute_diagonal())).all())


def in_float64(covariance: Covariance, like: Tensor) -> Covariance:
    """``covariance.to(like)``, in which a user's kernel computes in float64 too."""

    def widened(leaf: Covariance) -> Covariance:
        return leaf.replace(wide=True) if isinstance(leaf, KernelCall) and leaf.left.dtype == torch.float32 else leaf

    return covariance.to(like).map_leaves(widened)
