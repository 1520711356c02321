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

    Threads take the tasks in order. That puts other work between a task and the next that needs it.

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

    def factor(k: int, j: int) -> None:
        add((FACTOR, k, j), [(FACTOR, k - 1, j) if k else (FILL, 0, j), *[(FACTOR, k, k)] * (k < j)])

    def invert(k: int, j: int) -> None:
        add((INVERT, k, j), [(INVERT, k - 1, j)] * (k > 0) + [(INVERT, k, j - 1)] * (k < j) or [(SOLVE, 0, 0)])

    def square(k: int, j: int) -> None:
        after = [(SQUARE, k, j - 1)] if k < j else [(SQUARE, i, j) for i in range(j)]
        add((SQUARE, k, j), [(INVERT, j, last), *after])

    def contract(j: int) -> None:
        add((CONTRACT, j % sums, j), [(SQUARE, j, j), *[(CONTRACT, j % sums, j - sums)] * (j >= sums)])

    last = blocks - 1
    add((FILL, 0, 0))
    factor(0, 0)
    for j in range(last, 0, -1):
        add((FILL, 0, j))
    for k in range(last):
        for j in range(k + 1, blocks):
            factor(k, j)
            if j == (k + blocks + 1) // 2:
                factor(k + 1, k + 1)
    add((SOLVE, 0, 0), [(FACTOR, last, last)])
    if sums:
        for diagonal in range(2 * last + 1):
            for k in range(max(diagonal - last, 0), diagonal // 2 + 1):
                invert(k, diagonal - k)
        for j in range(blocks):
            for k in range(j):
                if k == (j - 1) // 2:
                    square(j - 1, j - 1)
                square(k, j)
            if j:
                contract(j - 1)
        square(last, last)
        contract(last)
        add((GATHER, 0, 0), [(CONTRACT, j % sums, j) for j in range(blocks - sums, blocks)])
    return np.array(rows, np.int64), np.array(waits, np.int64)
