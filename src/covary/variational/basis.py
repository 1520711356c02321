"""The two large products of a training step, with gradients that skip the zeros of their triangular factors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime import sizes
from covary._runtime.capture import needs_plain_autograd
from covary._runtime.entry import keeps_settings
from covary._runtime.tensors import cast_like
from covary._runtime.workspace import pooled_copy, pooled_to
from covary.linalg import panels


def whiten(cross: Tensor, matrix: Tensor, factor: Tensor) -> Tensor:
    """``cross L^-T`` in the dtype of ``cross [..., n, M]``, where ``factor`` is the L of ``matrix``."""
    if needs_plain_autograd():
        return _solved(factor, cross)
    return _folded(lambda rows: _Whiten.apply(matrix, rows, factor.detach()), cross, factor.dim())


def times_lower(rows: Tensor, lower: Tensor) -> Tensor:
    """``rows @ lower``. Only the lower triangle of ``lower`` is sure to get its gradient."""
    if needs_plain_autograd():
        return rows @ lower
    product = _TimesLower.apply if lower.shape[-1] > sizes.PRODUCT_PANEL else torch.matmul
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


@keeps_settings
class _Whiten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, cross: Tensor, factor: Tensor) -> Tensor:
        # Matrix products are much quicker than triangular solves, and the inverse serves for four of them.
        inverse = pooled_to(linalg.invert_lower_(pooled_copy(factor)), cross)
        basis = panels.with_upper(cross, inverse.mT)
        ctx.save_for_backward(matrix, cross, inverse, basis)
        return basis

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        matrix, cross, inverse, basis = ctx.saved_tensors
        if linalg.must_replay(upstream):
            return *linalg.replay(lambda k, c: _solved(linalg.cholesky(k), c), (matrix, cross), upstream), None
        of_matrix = None
        if ctx.needs_input_grad[0]:
            moment = panels.lower_half(upstream.mT, basis).sum_to_size(inverse.shape)
            of_matrix = cast_like(panels.through_whitening(moment, inverse), matrix)
        return of_matrix, panels.with_lower(upstream, inverse) if ctx.needs_input_grad[1] else None, None


class _TimesLower(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, lower: Tensor) -> Tensor:
        ctx.save_for_backward(rows, lower)
        return panels.with_lower(rows, lower)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, lower = ctx.saved_tensors
        if linalg.must_replay(upstream):
            return upstream @ lower.mT, rows.mT @ upstream
        for_rows, for_lower = ctx.needs_input_grad
        of_lower = panels.lower_half(rows.mT, upstream).tril_() if for_lower else None
        return panels.with_upper(upstream, lower.mT) if for_rows else None, of_lower
