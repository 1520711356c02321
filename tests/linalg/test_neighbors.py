"""The neighbor searches against sorting all distances in NumPy."""

import numpy as np
import pytest
import torch

from covary.linalg import NeighborIndex, nearest_neighbors


def by_sorting(queries, points, k):
    return (
        np.square(queries.numpy()[..., None, :] - points.numpy()[..., None, :, :])
        .sum(-1)
        .argsort(-1, "stable")[..., :k]
    )


@pytest.mark.parametrize("features", [1, 5, 20])
def test_each_search_finds_the_nearest_points_in_order(features, set_sizes):
    set_sizes(NEAREST_BLOCK_ENTRIES=1, NEIGHBOR_INDEX_ENTRIES=1)
    queries, points = torch.randn(40, features).double(), torch.randn(2, 50, features).double()
    expected = by_sorting(queries, points, 4)
    assert np.array_equal(nearest_neighbors(queries, points, 4), expected)
    assert np.array_equal(NeighborIndex(points[1]).query(queries, 4), expected[1])
    earlier = [by_sorting(points[:, i : i + 1], points[:, :i], 4) for i in range(4, 50)]
    assert np.array_equal(nearest_neighbors(None, points, 4), np.concatenate(earlier, 1))


def test_a_tie_goes_to_the_earlier_point():
    grid = torch.cartesian_prod(torch.arange(6.0), torch.arange(6.0))
    assert np.array_equal(nearest_neighbors(grid, grid, 7), by_sorting(grid, grid, 7))


def test_differences_tell_near_points_apart_in_distant_clusters():
    points = torch.randn(30, 5).double() + 1e10 * (torch.arange(30) % 2).double().unsqueeze(-1)
    assert np.array_equal(nearest_neighbors(points, points, 3, by_differences=True), by_sorting(points, points, 3))


@pytest.mark.parametrize("seed", range(24))
def test_the_index_finds_the_least_distances_whatever_the_points(seed, set_sizes):
    random = np.random.default_rng(seed)
    set_sizes(KD_TREE_LEAF_POINTS=int(random.integers(1, 20)), KD_TREE_TASK_QUERIES=7)
    count, features = int(random.integers(1, 200)), [1, 2, 3, 7, 18][seed % 5]
    k, points = int(random.integers(1, count + 1) ** 0.8), random.normal(size=(count, features))
    points = [points, points.round(), points * 10.0 ** random.integers(-3, 2, (count, 1)), 0 * points][seed % 4]
    index, rows = NeighborIndex(torch.from_numpy(points)), np.arange(k, count)[:: 1 + seed % 3].copy()
    distances = np.square(points[:, None] - points).sum(-1)
    earlier = (distances + np.triu(np.full_like(distances, np.inf)))[rows]
    for found, among in ((index.query(index.points, k), distances), (index.earlier(torch.tensor(rows), k), earlier)):
        assert all(len(set(row)) == k for row in found.tolist())
        np.testing.assert_allclose(np.take_along_axis(among, found.numpy(), -1), np.sort(among)[:, :k], atol=1e-10)
