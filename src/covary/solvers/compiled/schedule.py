"""The tasks of one dense log density, and which must wait for which.

The matrix is cut into tiles (k, j) with k <= j. The cut depends on its size alone, and each task adds up in a fixed
order, so the result does not depend on the number of threads.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

FILL, FACTOR, SOLVE, INVERT, CONTRACT, GATHER = range(6)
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
        needs = [(INVERT, k + 1, j)] if k < j else [(INVERT, k, i) for i in range(k + 1, blocks)]
        add((INVERT, k, j), needs or [(SOLVE, 0, 0)])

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
        for k in range(last, 0, -1):
            for j in range(last, k - 1, -1):
                if j == max((k + last) // 2, k):
                    invert(k, k)
                invert(k - 1, j)
        for j in range(last, -1, -1):
            if j == last // 2:
                invert(0, 0)
            add((CONTRACT, j % sums, j), [(INVERT, 0, j), *[(CONTRACT, j % sums, j + sums)] * (j + sums < blocks)])
        add((GATHER, 0, 0), [(CONTRACT, j, j) for j in range(sums)])
    return np.array(rows, np.int64), np.array(waits, np.int64)
