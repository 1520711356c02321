"""The dense log density and its gradient for NumPy arrays. Importing this file loads Numba."""

import math
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from covary._runtime import sizes
from covary._runtime.threads import in_parallel, one_blas_thread, thread_count
from covary._runtime.workspace import pooled_array
from covary.linalg.precision import max_float32_sensitivity
from covary.solvers.compiled.description import Node
from covary.solvers.compiled.pairs import INPUTS, PARAMETERS, VALUES, program, work_rows
from covary.solvers.compiled.passes import DIRECTIONS, run_tasks
from covary.solvers.compiled.schedule import schedule
from covary.solvers.compiled.tiles import layout, matrix_header


class Gradient(NamedTuple):
    """The log density, and its derivatives in each argument."""

    value: float
    parameters: np.ndarray
    noise: np.ndarray
    residual: np.ndarray
    directions: np.ndarray | None
    """``[P, n]``: each parameter's ``dK alpha``."""


class Plan:
    """All that one computation needs besides its numbers, and where those lie in a record.

    A record is one member's row of float64: ``parameters``, ``noise`` and ``residual`` go in, and ``value`` and
    ``gradient`` come out. In the last lie ``by_residual``, ``by_noise``, ``by_parameter`` and ``by_point``.
    """

    def __init__(
        self, expression: tuple[Node, ...], size: int, item: int, mode: int, side: int, lead: int, work: int
    ) -> None:
        self.size, self.mode, self.program = size, mode, program(expression, mode == INPUTS)
        _, count, features = self.program[0, :3].tolist()
        self.lead = lead
        self.header, self.blocks = np.r_[matrix_header(size, side, lead, item), 0, 0], -(-size // side)
        self.max_sensitivity = max_float32_sensitivity(size) if item == 4 else math.inf
        by_point = size * (count if mode == DIRECTIONS else features if mode == INPUTS else 0)
        # The partial sums stay small beside the matrix.
        self.sums = mode and min(self.blocks, max(size**2 // (16 * by_point + 1), 2)), count + by_point
        self.schedule = schedule(self.blocks, self.sums[0])
        rows = 1 + work_rows(self.program)
        self.width = min(max(work // rows // 16, 4), 32) * 16 + 8
        self.work_entries, self.matrix_entries = rows * self.width, (self.lead + 1) * self.lead * item // 8
        self.parameters, self.noise, self.residual = _consecutive(count, size, size)
        self.value = count + 3 * size
        self.gradient = slice(self.value + 2, self.value + 2 + 2 * size + count + by_point)
        self.by_residual, self.by_noise, self.by_parameter, self.by_point = _consecutive(size, size, count, by_point)

    def records(self, *batch: int) -> np.ndarray:
        """An empty record for each member of a batch."""
        return np.empty((*batch, self.gradient.stop))

    def run(self, points: np.ndarray, records: np.ndarray) -> np.ndarray | None:
        """Complete the ``records [members, :]``, at float64 ``points [members or 1, D, n]``.

        Returns:
            The memory of a single member's matrix. None if a matrix is not positive definite, a result is not finite,
            or float32 is too inexact.
        """
        members, size = len(records), self.size
        threads = thread_count() if members * size**2 >= sizes.COMPILED_PARALLEL_ENTRIES else 1
        is_uneven = self.blocks >= 2 * threads and members % threads and members < 4 * threads
        with one_blas_thread():
            if members == 1 or not (is_uneven or size**2 > sizes.COMPILED_MEMBER_ENTRIES):
                return self._run(points, records, min(threads, members if members > 1 else self.blocks))
            # A few large matrices go one after another, with all the threads on each.
            for i in range(members):
                if self.run(points[i % len(points)][None], records[i][None]) is None:
                    return None
            return records

    def _run(self, points: np.ndarray, records: np.ndarray, threads: int) -> np.ndarray | None:
        members, (tasks, waits) = len(records), self.schedule
        progress, sums = np.zeros(2 + 3 * len(tasks) + members, np.int64), np.zeros((members, *self.sums))
        own = self.work_entries + self.matrix_entries * (members > 1)
        memory = pooled_array((self.matrix_entries + self.work_entries + own * (threads - 1),), np.float64)
        shared = progress, tasks, waits, self.program, points, records, sums, self.mode, self.max_sensitivity
        quota = 1 + sizes.COMPILED_UNINTERRUPTED_OPERATIONS * (len(tasks) if members == 1 else 1) // self.size**3
        offsets = list(range(0, own * threads, own))

        def work() -> None:
            offset = offsets.pop()
            matrix, start = (memory[offset:], 0) if members > 1 else (memory, offset)
            header = self.header.copy()
            try:
                while run_tasks(matrix, header, self.width, self.matrix_entries + start, *shared, quota):
                    pass
            except BaseException:
                progress[1] = 1  # so that the other threads skip what is left
                raise

        in_parallel(work, threads)
        return None if progress[1] else memory


def plan(expression: tuple[Node, ...], size: int, item: int, mode: int) -> Plan:
    """The `Plan` for this many points, in a matrix whose entries have ``item`` bytes."""
    return _plans(expression, size, item, mode, *layout(size, thread_count()), sizes.COMPILED_WORK_ENTRIES)


_plans = lru_cache(maxsize=64)(Plan)


def _consecutive(*lengths: int) -> list[slice]:
    return [slice(stop - length, stop) for stop, length in zip(accumulate(lengths), lengths, strict=True)]


class Evidence:
    r"""$\log N(r \mid 0, K_\theta + \text{diag}(\text{noise}))$ at fixed points, without jitter.

    It keeps the inverse from the last `gradient`, so it serves one thread.

    Args:
        expression: The kernel, from a `Description`.
        points: ``[D, n]``.
    """

    def __init__(self, expression: tuple[Node, ...], points: np.ndarray) -> None:
        self.expression, self.size = expression, points.shape[-1]
        self.points = np.array(points, np.float64, order="C")[None]
        if points.shape != ((features := program(expression)[0, 2]), self.size) or not self.size:
            raise ValueError(f"The kernel needs points of shape [{features}, n], not {list(points.shape)}.")
        self._plans: dict[int, Plan] = {}
        self._inverse: np.ndarray | None = None

    def value(self, parameters: np.ndarray, noise: np.ndarray | float, residual: np.ndarray) -> float:
        """The log density for ``parameters [P]``, and ``noise`` and ``residual [n]``; or NaN on failure."""
        steps, record = self._record(VALUES, parameters, noise, residual)
        return math.nan if steps.run(self.points, record[None]) is None else record.item(steps.value)

    def gradient(
        self, parameters: np.ndarray, noise: np.ndarray | float, residual: np.ndarray, directions: bool = False
    ) -> Gradient | None:
        """The same with its derivatives, and on request the ``directions``; or None on failure."""
        steps, record = self._record(DIRECTIONS if directions else PARAMETERS, parameters, noise, residual)
        self._inverse = None  # so that two matrices are never held
        if (memory := steps.run(self.points, record[None])) is None:
            return None
        self._inverse, self._lead, found = memory, steps.lead, record[steps.gradient]
        by_point = -found[steps.by_point].reshape(-1, self.size) if directions else None
        parts = found[steps.by_parameter], found[steps.by_noise], found[steps.by_residual]
        return Gradient(record.item(steps.value), *parts, by_point)

    def information(self, directions: np.ndarray) -> np.ndarray:
        """The average information ``U K^-1 U^T / 2`` for ``U [m, n]``, where `gradient` last succeeded."""
        if self._inverse is None:
            raise RuntimeError("The information needs a gradient that succeeded.")
        # BLAS would copy a matrix whose rows are padded, unless it is told that they have that length.
        inverse = self._inverse[: self._lead**2].reshape(self._lead, -1)
        padded = np.zeros((len(directions), self._lead))
        padded[:, : self.size], inverse[self.size :] = directions, 0
        with one_blas_thread():
            return padded @ blas.dsymm(0.5, inverse.T, padded.T)

    def _record(
        self, mode: int, parameters: np.ndarray, noise: np.ndarray | float, residual: np.ndarray
    ) -> tuple[Plan, np.ndarray]:
        if (steps := self._plans.get(mode)) is None:
            steps = self._plans[mode] = plan(self.expression, self.size, 8, mode)
        record = steps.records()
        record[steps.parameters], record[steps.noise], record[steps.residual] = parameters, noise, residual
        return steps, record
