"""The tasks of one dense log density, and which must wait for which.

The matrix is cut into tiles (k, j) with k <= j. Each task adds up in a fixed order, so the result does not depend on
which thread takes it, or when.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

FILL, FACTOR, SOLVE, INVERT, SQUARE, CONTRACT, GATHER = range(7)
_Task = tuple[int, int, int]


@lru_cache(maxsize=64)
def schedule(blocks: int, sums: int) -> tuple[np.ndarray, np.ndarray]:
    """The tasks as rows ``(stage, k, j, start, stop)``, and the list in which ``start:stop`` are those to wait for.

    A thread takes the first task that is ready, so those on which most depends come first.

    Args:
        blocks: The tiles along one side.
        sums: The partial sums of the gradient, to each of which one task adds at a time. 0 leaves the gradient out.
    """
    positions: dict[_Task, int] = {}
    rows: list[tuple[int, ...]] = []
    waits: list[int] = []

    def add(task: _Task, needs: Iterable[_Task] = ()) -> None:
        start = len(waits)
        waits.extend(positions[other] for other in needs)
        positions[task] = len(rows)
        rows.append((*task, start, len(waits)))

    last = blocks - 1
    for j in range(blocks):
        add((FILL, 0, j))
    add((FACTOR, 0, 0), [(FILL, 0, 0)])
    for k in range(last):
        for j in range(k + 1, blocks):
            add((FACTOR, k, j), [(FACTOR, k - 1, j) if k else (FILL, 0, j), (FACTOR, k, k)])
            if j == k + 1:
                add((FACTOR, j, j), [(FACTOR, k, j)])
    add((SOLVE, 0, 0), [(FACTOR, last, last)])
    if sums:
        for k in range(blocks):
            for j in range(k, blocks):
                needs = [(INVERT, k - 1, j)] * (k > 0) + [(INVERT, k, j - 1)] * (k < j)
                add((INVERT, k, j), needs or [(SOLVE, 0, 0)])
        for j in range(blocks):
            for k in range(j):
                add((SQUARE, k, j), [(SQUARE, k, j - 1), (INVERT, j, last)])
            add((SQUARE, j, j), [(SQUARE, k, j) for k in range(j)] or [(INVERT, 0, last)])
        for j in range(last, -1, -1):  # the largest first
            add((CONTRACT, j % sums, j), [(SQUARE, j, j), *[(CONTRACT, j % sums, j + sums)] * (j + sums < blocks)])
        add((GATHER, 0, 0), [(CONTRACT, j, j) for j in range(sums)])
    return np.array(rows, np.int64), np.array(waits, np.int64)
