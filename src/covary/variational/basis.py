"""The two large products of a training step, with gradients that skip the zeros of their triangular factors."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._capture import plain_autograd
from covary._tensors import broadcast_shapes

_PANEL = 128


def whiten(cross: Tensor, matrix: Tensor, factor: Tensor) -> Tensor:
    """``cross L^-T`` in the dtype of ``cross [..., n, M]``, where ``factor`` is the L of ``matrix``."""
    if plain_autograd():
        return _solved(factor, cross)
    return _folded(lambda rows: _Whiten.apply(matrix, rows, factor.detach()), cross, factor.dim())


def times_lower(rows: Tensor, lower: Tensor) -> Tensor:
    """``rows @ lower``. Only the lower triangle of ``lower`` is sure to get its gradient."""
    if plain_autograd():
        return rows @ lower
    product = _TimesLower.apply if lower.shape[-1] > _PANEL else torch.matmul
    return _folded(lambda folded: product(folded, lower), rows, lower.dim())


def _folded(function: Callable[[Tensor], Tensor], rows: Tensor, rank: int) -> Tensor:
    """Treat dimensions before the last ``rank`` as more rows. Broadcasting would copy the M x M side for each."""
    if rows.dim() <= rank:
        return function(rows)
    lead = rows.shape[:-rank]
    result = function(rows.flatten(0, -rank - 1).movedim(0, -3).flatten(-3, -2))
    return result.unflatten(-2, (lead.numel(), rows.shape[-2])).movedim(-3, 0).unflatten(0, lead)


def _solved(factor: Tensor, cross: Tensor) -> Tensor:
    return linalg.solve_lower(factor.to(cross), cross.mT).mT


def _product(left: Tensor, right: Tensor, spans: Callable[[slice], tuple[slice, slice]]) -> Tensor:
    """``left @ right`` by panels of columns. ``spans`` gives the rows to fill, and the terms that are not zero."""
    size = right.shape[-1]
    if size <= _PANEL:
        return left @ right
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    result = left.new_empty((*batch, left.shape[-2], size))
    # One member at a time, because only a plain product writes into a slice without a copy.
    sides = left.expand(*batch, -1, -1), right.expand(*batch, -1, -1), result
    for member in itertools.product(*map(range, batch)):
        first, second, out = (side[member] for side in sides)
        for columns in (slice(start, start + _PANEL) for start in range(0, size, _PANEL)):
            rows, terms = spans(columns)
            out[rows, columns].addmm_(first[rows, terms], second[terms, columns], beta=0)
    return result


def _with_lower(rows: Tensor, lower: Tensor) -> Tensor:
    return _product(rows, lower, lambda columns: (slice(None), slice(columns.start, None)))


def _with_upper(rows: Tensor, upper: Tensor) -> Tensor:
    return _product(rows, upper, lambda columns: (slice(None), slice(columns.stop)))


def _lower_of(left: Tensor, right: Tensor) -> Tensor:
    """The lower triangle of ``left^T right``."""
    return _product(left.mT, right, lambda columns: (slice(columns.start, None), slice(None))).tril_()


class _Whiten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, cross: Tensor, factor: Tensor) -> Tensor:
        # Matrix products are much quicker than triangular solves, and the inverse serves for four of them.
        inverse = linalg.invert_lower_(factor.clone()).to(cross)
        basis = _with_upper(cross, inverse.mT)
        ctx.save_for_backward(matrix, cross, inverse, basis)
        return basis

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        matrix, cross, inverse, basis = ctx.saved_tensors
        if linalg.must_replay(upstream):
            return *linalg.replay(lambda k, c: _solved(linalg.cholesky(k), c), (matrix, cross), upstream), None
        of_matrix = None
        if ctx.needs_input_grad[0]:
            # Murray (2016), with L^T dL already at hand as -upstream^T basis.
            inner = _lower_of(upstream, basis).sum_to_size(inverse.shape)
            inner.diagonal(dim1=-2, dim2=-1).mul_(0.5)
            half = _with_lower(_with_lower(inner, inverse).mT, inverse)
            of_matrix = (half + half.mT).mul_(-0.5).to(matrix)
        return of_matrix, _with_lower(upstream, inverse) if ctx.needs_input_grad[1] else None, None


class _TimesLower(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, lower: Tensor) -> Tensor:
        ctx.save_for_backward(rows, lower)
        return _with_lower(rows, lower)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, lower = ctx.saved_tensors
        if linalg.must_replay(upstream):
            return upstream @ lower.mT, rows.mT @ upstream
        for_rows, for_lower = ctx.needs_input_grad
        return _with_upper(upstream, lower.mT) if for_rows else None, _lower_of(rows, upstream) if for_lower else None
