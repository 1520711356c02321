"""Exact nearest neighbors in Euclidean distance.

`NeighborIndex` is SciPy's k-d tree, for many points on the CPU. `nearest_neighbors` compares all pairs in torch, for
what a tree cannot do: batches, other devices, exported graphs, and a fixed rule for ties.
"""

import math

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import capturing, static_shape
from covary._runtime.tensors import broadcast_shapes, cast_like, exact_product, feature_count, to_float64

_GROWTH = 1.3  # how far past a row the tree of `earlier_neighbors` reaches


class NeighborIndex:
    """Finds the nearest among fixed ``points [M, d]``, which are on the CPU in float64. Ties fall either way.

    Examples:
        >>> points = torch.tensor([[0.0], [1.0], [3.0]], dtype=torch.float64)
        >>> NeighborIndex(points).query(points[2:], 2)
        tensor([[2, 1]])
    """

    def __init__(self, points: Tensor) -> None:
        from scipy.spatial import KDTree  # slow to import

        self.points, has_tree = points, points.shape[-1] <= sizes.KD_TREE_MAX_DIMENSIONS
        self.tree = KDTree(points.numpy(), balanced_tree=False) if has_tree else None

    def query(self, queries: Tensor, k: int) -> Tensor:
        """The positions ``[n, k]`` of the points nearest to each of ``queries [n, d]``, nearest first."""
        if self.tree is not None:
            found = self.tree.query(queries.numpy(), k, workers=torch.get_num_threads())[1]
            return torch.from_numpy(found).reshape(-1, k)
        blocks = queries.split(max(sizes.NEIGHBOR_INDEX_ENTRIES // len(self.points), 16))
        norms = self.points.square().sum(-1)
        return torch.cat([torch.addmm(norms, x, self.points.T, alpha=-2).topk(k, largest=False)[1] for x in blocks])


def earlier_neighbors(points: Tensor, rows: Tensor, k: int) -> Tensor:
    """For each of ``rows [n]``, the ``k`` nearest of the points before it, as int32 ``[n, k]``, by `NeighborIndex`.

    ``rows`` are positions in ``points [M, d]``. They ascend, and none is below ``k``.
    """
    found, start = rows.new_empty(len(rows), k, dtype=torch.int32), 0
    step = max(sizes.NEIGHBOR_INDEX_ENTRIES // (8 * k), 1) if len(rows) else 1
    while start < len(rows):
        # Among the points up to a little beyond a row, most of the nearest do come before it.
        size = min(math.ceil(_GROWTH * int(rows[start])) + 1, len(points))
        stop, index = int(torch.searchsorted(rows, size)), NeighborIndex(points[:size])
        for pending in torch.arange(start, stop, device="cpu").split(step):
            asked = math.ceil(_GROWTH * k) + 4
            while len(pending):
                near = index.query(points[rows[pending]], min(asked, size))
                earlier = near < rows[pending, None]
                rank = earlier.cumsum(-1)
                done = rank[:, -1] >= k
                found[pending[done]] = near[earlier & (rank <= k) & done[:, None]].view(-1, k).int()
                pending, asked = pending[~done], 2 * asked
        start = stop
    return found


def nearest_neighbors(queries: Tensor | None, points: Tensor, k: int, *, by_differences: bool = False) -> Tensor:
    """The ``k`` nearest points to each query. Every dtype, device and runtime picks the same ones.

    For that, distances are taken in float64, and a tie goes to the earlier point.

    Args:
        queries: ``[..., n, d]``. With None, each point after the first ``k`` is a query among the points before it.
        points: ``[..., M, d]``.
        k: The number of neighbors, at most M.
        by_differences: Whether to avoid the faster matrix product even with more than three features. The product
            cannot tell apart distances below about 1e-8 of the data's extent.

    Returns:
        The positions ``[..., n, k]`` in ``points``, nearest first, on the device of the queries.
    """
    earlier, like = queries is None, points[..., k:, :] if queries is None else queries
    x, points = to_float64(like.detach()), to_float64(points.detach())
    center = None if by_differences or feature_count(points) <= 3 else points.mean(-2, keepdim=True)
    position = torch.ones_like(points[..., :1]).cumsum(-2).transpose(-1, -2)
    tie_breaker = 1 + position * 2.0 ** -(27 + static_shape(points)[-2].bit_length())
    if capturing() and not earlier:
        return cast_like((_squared_distances(x, points, center) * tie_breaker).topk(k, largest=False).indices, like)
    batch, count = broadcast_shapes(x.shape[:-2], points.shape[:-2]), x.shape[-2]
    found = x.new_empty((*batch, count, k), dtype=torch.long)
    step = max(sizes.NEAREST_BLOCK_ENTRIES // max(batch.numel() * points.shape[-2], 1), 16)
    for start in range(0, count, step):
        rows, seen = slice(start, start + step), slice(start + step + k if earlier else None)
        distances = _squared_distances(x[..., rows, :], points[..., seen, :], center) * tie_breaker[..., seen]
        if earlier:
            later = distances[..., start + k :]
            later.masked_fill_(torch.ones_like(later, dtype=torch.bool).triu(), torch.inf)
        found[..., rows, :] = distances.topk(k, largest=False).indices
    return cast_like(found, like)


def _squared_distances(x: Tensor, points: Tensor, center: Tensor | None) -> Tensor:
    # Not torch.cdist, which does not reach every export format.
    if center is None:
        sides = (side.transpose(-1, -2).contiguous().unbind(-2) for side in (x, points))
        gaps = (a.unsqueeze(-1) - b.unsqueeze(-2) for a, b in zip(*sides, strict=True))
        total = next(gaps)
        total = total * total
        for gap in gaps:
            total = torch.addcmul(total, gap, gap)
        return total
    a, b = x - center, points - center
    a_norm, b_norm = (a * a).sum(-1, keepdim=True), (b * b).sum(-1, keepdim=True)
    left = torch.cat([a, a_norm, torch.ones_like(a_norm)], -1)
    return exact_product(left, torch.cat([b * -2, torch.ones_like(b_norm), b_norm], -1).transpose(-1, -2))
