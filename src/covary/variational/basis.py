"""The two large products of a training step, with gradients that skip the zeros of their triangular factors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime import sizes
from covary._runtime.capture import needs_plain_autograd
from covary._runtime.tensors import cast_like
from covary._runtime.workspace import pooled_copy, pooled_to
from covary.linalg import ClosedForm, panels


def whiten(cross: Tensor, matrix: Tensor, factor: Tensor) -> Tensor:
    """``cross L^-T`` in the dtype of ``cross [..., n, M]``, where ``factor`` is the L of ``matrix``."""
    if needs_plain_autograd():
        return _solved(factor, cross)
    return _folded(lambda rows: _Whiten.apply(factor.detach(), matrix, rows), cross, factor.dim())


def times_lower(rows: Tensor, lower: Tensor) -> Tensor:
    """``rows @ lower``. Only the lower triangle of ``lower`` is sure to get its gradient."""
    if needs_plain_autograd():
        return rows @ lower
    product = partial(_TimesLower.apply, None) if lower.shape[-1] > sizes.PRODUCT_PANEL else torch.matmul
    return _folded(lambda folded: product(folded, lower), rows, lower.dim())


def _folded(function: Callable[[Tensor], Tensor], rows: Tensor, rank: int) -> Tensor:
    """Treat dimensions before the last ``rank`` as more rows. Broadcasting would copy the M x M side for each."""
    if rows.dim() <= rank:
        return function(rows)
    lead = rows.shape[:-rank]
    result = function(rows.flatten(0, -rank - 1).movedim(0, -3).flatten(-3, -2))
    return result.unflatten(-2, (lead.numel(), rows.shape[-2])).movedim(-3, 0).unflatten(0, lead)


def _solved(factor: Tensor, cross: Tensor) -> Tensor:
    return linalg.solve_lower(cast_like(factor, cross), cross.mT).mT


class _Whiten(ClosedForm):
    """``cross L^-T``, differentiated in ``matrix = L L^T`` and in ``cross``."""

    @staticmethod
    def reference(factor: None, matrix: Tensor, cross: Tensor) -> Tensor:
        return _solved(linalg.cholesky(matrix), cross)

    @staticmethod
    def forward(ctx: Any, factor: Tensor, matrix: Tensor, cross: Tensor) -> Tensor:
        # Matrix products are much quicker than triangular solves, and the inverse serves for four of them.
        inverse = pooled_to(linalg.invert_lower_(pooled_copy(factor)), cross)
        basis = panels.with_upper(cross, inverse.mT)
        ctx.save_for_backward(inverse, basis)
        ctx.fixed = None  # frees the factor
        return basis

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]) -> Any:
        (inverse, basis), (_, for_matrix, for_cross), of_matrix = saved, ctx.needs_input_grad, None
        if for_matrix:
            moment = panels.lower_half(upstream.mT, basis).sum_to_size(inverse.shape)
            of_matrix = cast_like(panels.through_whitening(moment, inverse), inputs[0])
        return of_matrix, panels.with_lower(upstream, inverse) if for_cross else None


class _TimesLower(ClosedForm):
    @staticmethod
    def reference(fixed: None, rows: Tensor, lower: Tensor) -> Tensor:
        return rows @ lower

    @staticmethod
    def forward(ctx: Any, fixed: None, rows: Tensor, lower: Tensor) -> Tensor:
        return panels.with_lower(rows, lower)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]) -> Any:
        (rows, lower), (_, for_rows, for_lower) = inputs, ctx.needs_input_grad
        of_lower = panels.lower_half(rows.mT, upstream).tril_() if for_lower else None
        return panels.with_upper(upstream, lower.mT) if for_rows else None, of_lower
