"""Going through a large matrix a block of rows at a time, so that memory stays bounded."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from covary._capture import capturing, transforming
from covary.covariance.base import Covariance

_BLOCK_ENTRIES = 2**20
_MIN_ROWS = 256  # fewer would starve the matrix products


def map_blocks(function: Callable[[slice], Tensor], count: int, step: int, dim: int) -> Tensor:
    """``function`` on consecutive slices of ``range(count)``, joined along a dimension counted from the end."""
    spans = [slice(start, min(start + step, count)) for start in range(0, count, step)]
    if transforming():
        return torch.cat([function(span) for span in spans], dim)
    first = _recomputed(function, spans[0])
    if first.requires_grad:
        return torch.cat([first, *(_recomputed(function, span) for span in spans[1:])], dim)
    # Small results kept between large temporaries would fragment the heap, so they go straight to their place.
    shape = list(first.shape)
    per_item = shape[dim] // spans[0].stop
    shape[dim] = count * per_item
    result = first.new_empty(shape)
    for span in spans:
        part = first if span is spans[0] else function(span)
        result.narrow(dim, span.start * per_item, part.shape[dim]).copy_(part)
    return result


def _recomputed(function: Callable[[slice], Tensor], span: slice) -> Tensor:
    """The result, with its intermediates dropped now and rebuilt if a gradient is ever asked for."""
    return checkpoint(function, span, use_reentrant=False) if torch.is_grad_enabled() else function(span)


def _block_rows(matrix: Covariance) -> int:
    *batch, _, columns = matrix.shape
    members = max(torch.Size(batch).numel(), 1)
    return max(_BLOCK_ENTRIES // max(members * columns, 1), _MIN_ROWS // members, 1)


def fits_one_block(matrix: Covariance) -> bool:
    return capturing() or matrix.shape[-2] <= _block_rows(matrix)


def map_rows(matrix: Covariance, function: Callable[[Tensor], Tensor]) -> Tensor:
    """``function(matrix.to_dense())``, for a function from ``[..., r, m]`` to ``[..., r, k]`` that keeps rows apart."""
    if fits_one_block(matrix):
        return function(matrix.to_dense())
    settled = matrix._rewrite(lambda leaf: leaf._settled())
    return map_blocks(
        lambda rows: function(settled._take(rows, slice(None)).to_dense()),
        matrix.shape[-2],
        _block_rows(matrix),
        dim=-2,
    )
