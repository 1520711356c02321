"""Exact nearest neighbors in Euclidean distance.

`NeighborIndex` is a k-d tree, for many points on the CPU. `nearest_neighbors` compares all pairs in torch, for
what a tree cannot do: batches, other devices, exported graphs, and a fixed rule for ties.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import capturing, static_shape
from covary._runtime.tensors import broadcast_shapes, cast_like, exact_product, feature_count, to_float64
from covary._runtime.threads import map_ranges

_MAX_DEPTH = 64


class NeighborIndex:
    """Finds the nearest among fixed ``points [M, d]``, which are on the CPU in float64. Ties fall either way.

    Examples:
        >>> points = torch.tensor([[0.0], [1.0], [3.0]], dtype=torch.float64)
        >>> NeighborIndex(points).query(points[2:], 2)
        tensor([[2, 1]])
    """

    def __init__(self, points: Tensor) -> None:
        self.points = points
        self.tree = _Tree.of(points.numpy()) if points.shape[-1] <= sizes.KD_TREE_MAX_DIMENSIONS else None

    def query(self, queries: Tensor, k: int) -> Tensor:
        """The positions ``[n, k]`` of the points nearest to each of ``queries [n, d]``, nearest first."""
        return self._nearest(queries, torch.full((len(queries),), len(self.points), device="cpu"), k).long()

    def earlier(self, rows: Tensor, k: int) -> Tensor:
        """For each of the positions ``rows [n]``, none below ``k``, the nearest points before it: int32 ``[n, k]``."""
        if self.tree is None:
            return self._nearest(self.points[rows], rows, k)
        # Queries in the tree's own order find its nodes in the cache.
        order = torch.from_numpy(self.tree.leaf_of(len(self.points))[rows.numpy()].argsort())
        found = self._nearest(self.points[rows[order]], rows[order], k)
        return torch.empty_like(found).index_copy_(0, order, found)

    def _nearest(self, queries: Tensor, limits: Tensor, k: int) -> Tensor:
        """The k nearest among the first ``limits [n]`` points."""
        found = limits.new_zeros(len(queries), k, dtype=torch.int32)
        if self.tree is not None:
            self.tree.search(queries.contiguous().numpy(), limits.contiguous().numpy(), found.numpy())
            return found
        norms, step = self.points.square().sum(-1), max(sizes.NEIGHBOR_INDEX_ENTRIES // len(self.points), 16)
        for start in range(0, len(queries), step):
            rows = slice(start, start + step)
            least, most = (int(limit) for limit in limits[rows].aminmax())
            distances = torch.addmm(norms[:most], queries[rows], self.points[:most].T, alpha=-2)
            distances[:, least:].masked_fill_(torch.arange(least, most, device="cpu") >= limits[rows, None], torch.inf)
            found[rows] = distances.topk(k, largest=False).indices
        return found


class _Tree(NamedTuple):
    """A balanced k-d tree. Node 1 is the root, and node i has the children 2 i and 2 i + 1."""

    boxes: np.ndarray
    """``[nodes, 2, d]``: the least and the greatest coordinates under each node."""
    earliest: np.ndarray
    """``[nodes]``: the least position under each node."""
    coordinates: np.ndarray
    """``[leaves, d, size]``."""
    positions: np.ndarray
    """``[leaves, size]``, ascending in each leaf. Copies that only fill the leaves up come after all real points."""

    @classmethod
    def of(cls, points: np.ndarray) -> "_Tree":
        count, features = points.shape
        leaves = 1 << (math.ceil(count / sizes.KD_TREE_LEAF_POINTS) - 1).bit_length()
        positions = np.arange(leaves * math.ceil(count / leaves))[None]
        padded = points.T.take(positions[0], 1, mode="wrap")
        while len(positions) < leaves:  # halve all nodes of a level at once, each along the widest side of a sample
            sample = padded[:, positions[:, :: max(positions.shape[1] // 16, 1)].T]
            keys = padded.take(positions + np.ptp(sample, axis=1).argmax(0)[:, None] * positions.size)
            halves = keys.argpartition(positions.shape[1] // 2, -1)
            positions = np.take_along_axis(positions, halves, -1).reshape(2 * len(positions), -1)
        positions.sort(-1)
        coordinates = padded.take(positions.T, 1)
        boxes, earliest = np.zeros((2 * leaves, 2, features)), np.zeros(2 * leaves, np.int64)
        boxes[leaves:, 0], boxes[leaves:, 1] = coordinates.min(1).T, coordinates.max(1).T
        earliest[leaves:] = positions[:, 0]
        for level in (leaves >> up for up in range(1, leaves.bit_length())):
            for array, combine in ((boxes[:, 0], np.minimum), (boxes[:, 1], np.maximum), (earliest, np.minimum)):
                array[level : 2 * level] = combine(
                    array[2 * level : 4 * level : 2], array[2 * level + 1 : 4 * level : 2]
                )
        return cls(boxes, earliest, coordinates.transpose(2, 0, 1).copy(), positions)

    def leaf_of(self, count: int) -> np.ndarray:
        """The leaf ``[count]`` that each point is in."""
        found = np.empty(self.positions.size, np.int64)
        found[self.positions] = np.arange(len(self.positions))[:, None]
        return found[:count]

    def search(self, queries: np.ndarray, limits: np.ndarray, found: np.ndarray) -> None:
        from covary.linalg.tree_search import search

        def task(start: int, stop: int) -> None:
            work = np.empty((3, max(found.shape[1], self.positions.shape[1], _MAX_DEPTH)))
            search(tuple(self), queries, limits, start, stop, found, work, np.empty(_MAX_DEPTH, np.int64))

        map_ranges(task, len(queries), sizes.KD_TREE_TASK_QUERIES)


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
    width = max(batch.numel() * points.shape[-2], 1)
    step = max(sizes.block_entries(sizes.NEAREST_BLOCK_ENTRIES, x.device, count * width) // width, 16)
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
