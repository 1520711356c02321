"""Going through a large matrix a block of rows at a time, so that memory stays bounded, gradients or not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import capturing, transforming
from covary._runtime.entry import keeps_settings
from covary._runtime.workspace import pooled_empty
from covary.linalg import KeptInputs, replay

if TYPE_CHECKING:
    from covary.covariance.base import Covariance


def map_blocks(function: Callable[..., Tensor], tensors: Sequence[Tensor], count: int, step: int, dim: int) -> Tensor:
    """``function(span, *tensors)`` on consecutive slices of ``range(count)``, joined along a negative ``dim``.

    The gradient recomputes each block instead of keeping it, unless it flows to more than the ``tensors``.
    """
    spans = [slice(start, min(start + step, count)) for start in range(0, count, step)]
    if transforming() or (torch.is_grad_enabled() and function(spans[0], *map(Tensor.detach, tensors)).requires_grad):
        return torch.cat([function(span, *tensors) for span in spans], dim)
    return _Blocks.apply(function, spans, dim, *tensors)


@keeps_settings
class _Blocks(torch.autograd.Function):
    # Torch's checkpoint leaves small allocations between the large ones, and the fragmented heap grows without bound.

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], spans: list[slice], dim: int, *tensors: Tensor) -> Tensor:
        first = function(spans[0], *tensors)
        shape, width = list(first.shape), first.shape[dim] // spans[0].stop
        shape[dim] = spans[-1].stop * width
        result = pooled_empty(first, shape)
        ctx.function, ctx.spans, ctx.dim, ctx.step = function, spans, dim, first.shape[dim]
        for span, place in zip(spans, result.split(ctx.step, dim), strict=True):
            place.copy_(first if span is spans[0] else function(span, *tensors))
        ctx.inputs = KeptInputs(*tensors)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.inputs.unchanged()
        totals: list[Tensor | None] = [None] * len(tensors)
        for span, part in zip(ctx.spans, upstream.split(ctx.step, ctx.dim), strict=True):
            found = replay(partial(ctx.function, span), tensors, part)
            totals = [
                new if old is None else old if new is None else old + new
                for old, new in zip(totals, found, strict=True)
            ]
        return None, None, None, *totals


def _block_rows(matrix: Covariance) -> int:
    *batch, _, columns = matrix.shape
    members = max(torch.Size(batch).numel(), 1)
    entries = sizes.block_entries(sizes.ROW_BLOCK_ENTRIES, matrix.device, matrix.shape.numel())
    return max(entries // max(members * columns, 1), sizes.MIN_BLOCK_ROWS // members, 1)


def fits_one_block(matrix: Covariance) -> bool:
    """Whether `map_rows` evaluates it whole: it is small, is being captured, or cannot be split."""
    if capturing() or matrix.shape[-2] <= _block_rows(matrix):
        return True
    return matrix.is_square and not all(leaf.is_splittable for leaf in matrix.leaves())


def map_rows(matrix: Covariance, function: Callable[..., Tensor], *others: Tensor) -> Tensor:
    """``function(matrix.to_dense(), *others)``, a block of rows at a time.

    The function maps ``[..., r, m]`` to ``[..., r, k]``, and must treat each row on its own.
    """
    if fits_one_block(matrix):
        return function(matrix.to_dense(), *others)
    prepared = matrix.prepared()

    def block(rows: slice, *tensors: Tensor) -> Tensor:
        part = prepared.with_tensors(tensors[len(others) :]).submatrix(rows, slice(None))
        return function(part.to_dense(), *tensors[: len(others)])

    return map_blocks(block, [*others, *prepared.tensors()], matrix.shape[-2], _block_rows(matrix), dim=-2)
