"""The compiled walk through the k-d tree of `neighbors.py`. Nothing imports this file before it is needed."""

from typing import Any

import numpy as np

from covary._runtime.jit import compiled


@compiled
def search(tree: Any, queries: Any, limits: Any, start: int, stop: int, found: Any, work: Any, stack: Any) -> None:
    """For the ``queries`` from start to stop, write the nearest points with a position below the query's limit.

    ``found [queries, k]`` gets them, nearest first. ``work [3, *]`` and ``stack`` are scratch space.
    """
    boxes, earliest, coordinates, positions = tree
    (leaves, features, size), k = coordinates.shape, found.shape[1]
    best, distances, bounds = work[0], work[1], work[2]
    for q in range(start, stop):
        limit, nearest, count, worst, depth = limits[q], found[q], 0, np.inf, 1
        stack[0], bounds[0] = 1, 0.0
        while depth:
            depth -= 1
            node = stack[depth]
            if bounds[depth] >= worst:
                continue
            if node < leaves:
                left = right = 0.0
                for f in range(features):
                    x = queries[q, f]
                    gap = max(boxes[2 * node, 0, f] - x, x - boxes[2 * node, 1, f], 0.0)
                    other = max(boxes[2 * node + 1, 0, f] - x, x - boxes[2 * node + 1, 1, f], 0.0)
                    left, right = left + gap * gap, right + other * other
                closer = 2 * node + (right < left)
                stack[depth], bounds[depth] = closer ^ 1, max(left, right)
                depth += earliest[closer ^ 1] < limit
                stack[depth], bounds[depth] = closer, min(left, right)
                depth += earliest[closer] < limit
                continue
            leaf = node - leaves
            for j in range(size):
                distances[j] = 0.0
            for f in range(features):
                x = queries[q, f]
                for j in range(size):
                    gap = coordinates[leaf, f, j] - x
                    distances[j] += gap * gap
            for j in range(size):
                if positions[leaf, j] >= limit:  # they ascend
                    break
                distance = distances[j]
                if distance < worst:
                    count = min(count + 1, k)
                    place = np.uint64(count - 1)  # unsigned, so that no index is tested for wrapping around
                    while place > 0 and best[place - _ONE] > distance:
                        best[place], nearest[place] = best[place - _ONE], nearest[place - _ONE]
                        place -= _ONE
                    best[place], nearest[place] = distance, positions[leaf, j]
                    if count == k:
                        worst = best[k - 1]


_ONE = np.uint64(1)
