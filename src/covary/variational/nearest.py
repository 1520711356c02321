"""Finding nearest neighbors, and solving their small systems, in forms that reach every export format."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime import sizes
from covary._runtime.capture import capturing, static_shape, transforming
from covary._runtime.tensors import broadcast_shapes, cast_like, feature_count, to_float64
from covary.covariance import Pairs, squared_distance
from covary.linalg import ClosedForm


def nearest(x: Tensor, points: Tensor, k: int) -> Tensor:
    """The positions ``[..., n, k]`` of the ``points [..., M, d]`` nearest to each of ``x [..., n, d]``."""
    return _search(x, points, k, earlier=False)


def nearest_earlier(points: Tensor, k: int) -> Tensor:
    """The same for each point after the first k, among those before it: ``[..., M - k, k]``."""
    return _search(points[..., k:, :], points, k, earlier=True)


def _search(x: Tensor, points: Tensor, k: int, earlier: bool) -> Tensor:
    # In float64, and with ties going to the earlier point, so that every dtype and runtime picks the same neighbors.
    like = x
    x, points = to_float64(x.detach()), to_float64(points.detach())
    centre = points.mean(-2, keepdim=True) if feature_count(points) > 3 else None
    position = torch.ones_like(points[..., :1]).cumsum(-2).transpose(-1, -2)
    handicap, unit = 1 + position * 2.0 ** -(27 + static_shape(points)[-2].bit_length()), points.new_ones(1, 1)
    if capturing():
        distance = squared_distance(Pairs(x, points, False), unit, centre) * handicap
        return cast_like(distance.topk(k, largest=False).indices, like)
    batch, count = broadcast_shapes(x.shape[:-2], points.shape[:-2]), x.shape[-2]
    found = x.new_empty((*batch, count, k), dtype=torch.long)
    step = max(sizes.NEAREST_BLOCK_ENTRIES // max(batch.numel() * points.shape[-2], 1), 16)
    for start in range(0, count, step):
        rows, seen = slice(start, start + step), slice(start + step + k if earlier else None)
        pairs = Pairs(x[..., rows, :], points[..., seen, :], False)
        distance = squared_distance(pairs, unit, centre) * handicap[..., seen]
        if earlier:
            ahead = distance[..., start + k :]
            ahead.masked_fill_(torch.ones_like(ahead, dtype=torch.bool).triu(), torch.inf)
        found[..., rows, :] = distance.topk(k, largest=False).indices
    return cast_like(found, like)


def solved(matrix: Tensor, column: Tensor) -> Tensor:
    """``matrix^-1 column`` for a positive definite ``[..., k, k]`` and ``[..., k, 1]``."""
    if not capturing():
        return _by_factor(matrix, column) if transforming() else _Solve.apply(None, matrix, column)
    # Gauss-Jordan elimination, unrolled. Each step moves its pivot's row to the end, and drops its column.
    work = torch.cat([matrix, column], -1)
    for _ in range(feature_count(matrix)):
        row = work[..., :1, 1:] / work[..., :1, :1]
        work = torch.cat([work[..., 1:, 1:] - work[..., 1:, :1] * row, row], -2)
    return work


def _by_factor(matrix: Tensor, column: Tensor) -> Tensor:
    return linalg.solve_factored(linalg.cholesky(matrix), column)


class _Solve(ClosedForm):
    """Its gradient costs k^2, and that of a factorization k^3."""

    @staticmethod
    def reference(fixed: None, matrix: Tensor, column: Tensor) -> Tensor:
        return _by_factor(matrix, column)

    @staticmethod
    def forward(ctx: Any, fixed: None, matrix: Tensor, column: Tensor) -> Tensor:
        factor = linalg.cholesky(matrix)
        result = linalg.solve_factored(factor, column)
        ctx.save_for_backward(factor, result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]) -> Any:
        factor, result = saved
        of_column = linalg.solve_factored(factor, upstream)
        return -of_column * result.mT, of_column
