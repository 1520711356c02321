"""The dense log density and its gradient for NumPy arrays. Importing this file loads Numba."""

import math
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
from covary.solvers.compiled.tiles import as_matrix, layout


class Gradient(NamedTuple):
    """The log density and its derivatives. Each has the batch's dimension first, if there is one."""

    value: np.ndarray
    parameters: np.ndarray
    noise: np.ndarray
    residual: np.ndarray
    directions: np.ndarray | None
    """``[P, n]``: each parameter's ``dK alpha``."""
    points: np.ndarray | None
    """``[D, n]``."""


class Evidence:
    r"""$\log N(r \mid 0, K_\theta + \text{diag}(\text{noise}))$ at fixed points, without jitter.

    It keeps its matrix between calls, so it serves one thread.

    Args:
        expression: The kernel, from a `Description`.
        points: ``[D, n]`` or ``[members, D, n]``, in float64.
        dtype: That of the matrix. In float32, a result that would be inaccurate counts as a failure.
    """

    def __init__(self, expression: tuple[Node, ...], points: np.ndarray, dtype: type = np.float64) -> None:
        self.expression, self.dtype, self.size = expression, dtype, points.shape[-1]
        self.points = np.ascontiguousarray(points, np.float64).reshape(-1, *points.shape[-2:])
        self._program = program(expression)
        _, self._parameter_count, features = self._program[0, :3].tolist()
        if features != points.shape[-2] or not points.size:
            raise ValueError(f"The kernel needs points of shape [{features}, n], not {list(points.shape)}.")
        self._side, self._lead = layout(self.size)
        self._max_sensitivity = max_float32_sensitivity(self.size) if dtype is np.float32 else math.inf
        self._memory, self._matrix = self._new_matrix()
        rows = 1 + work_rows(self._program)
        self._work_shape = rows, min(max(sizes.COMPILED_WORK_ENTRIES // rows // 16, 4), 32) * 16 + 8

    def value(self, parameters: np.ndarray, noise: np.ndarray | float, residual: np.ndarray) -> float:
        """The log density for ``parameters [P]``, and ``noise`` and ``residual [n]``; or NaN on failure."""
        found = self.evaluate(parameters[None], noise, residual, VALUES)
        return math.nan if found is None else found.value.item()

    def gradient(
        self, parameters: np.ndarray, noise: np.ndarray | float, residual: np.ndarray, directions: bool = False
    ) -> Gradient | None:
        """The same with its derivatives, and on request the ``directions``; or None on failure."""
        found = self.evaluate(parameters[None], noise, residual, DIRECTIONS if directions else PARAMETERS)
        return found and Gradient._make([None if part is None else part[0] for part in found])

    def information(self, directions: np.ndarray) -> np.ndarray:
        """The average information ``U K^-1 U^T / 2`` for ``U [m, n]``, where `gradient` was last called."""
        # BLAS would copy a matrix whose rows are padded, unless it is told that they have that length.
        padded = np.zeros((len(directions), self._lead), self.dtype)
        padded[:, : self.size] = directions
        self._memory[self.size : self._lead] = 0
        with one_blas_thread():
            symm = blas.ssymm if self.dtype is np.float32 else blas.dsymm
            return padded @ symm(0.5, self._memory[: self._lead].T, padded.T)

    def evaluate(
        self, parameters: np.ndarray, noise: np.ndarray | float, residual: np.ndarray, mode: int
    ) -> Gradient | None:
        """All that ``mode`` asks for, for each row of ``parameters [members, P]``.

        It returns None if any matrix is not positive definite, or any result not finite.
        """
        members, count = parameters.shape
        if count != self._parameter_count or len(self.points) not in (1, members):
            raise ValueError(f"The kernel has {self._parameter_count} parameters for each member, not {count}.")
        size, blocks = self.size, -(-self.size // self._side)
        rows = count if mode == DIRECTIONS else self.points.shape[1] if mode == INPUTS else 0
        # The partial sums stay small beside the matrix.
        partial_sums = mode and min(blocks, max(size // (16 * rows + 1), 2))
        tasks, waits = schedule(blocks, partial_sums)
        kernel = program(self.expression, True) if mode == INPUTS else self._program
        parameters = np.array(parameters, np.float64, order="C")
        vectors, totals = np.empty((members, 5, size)), np.empty((members, 2))
        vectors[:, 0], vectors[:, 1] = noise, residual
        sums = np.zeros((members, partial_sums, count + rows * size))
        threads = thread_count() if members * size**2 >= sizes.COMPILED_PARALLEL_ENTRIES else 1
        # A few large matrices are quicker one after another, with all the threads on each.
        step = 1 if blocks >= 2 * threads and members % threads and members < 4 * threads else members
        step = 1 if threads > 1 and size**2 > sizes.COMPILED_MEMBER_ENTRIES else step

        def run(part: slice) -> bool:
            progress, spare = np.zeros(2 + 2 * len(tasks) + step, np.int64), [(self._memory, self._matrix)]
            x = self.points[part] if len(self.points) > 1 else self.points
            shared = progress, tasks, waits, kernel, parameters[part], x, vectors[part], totals[part], sums[part]
            team = min(threads, step if step > 1 else blocks)
            spare = spare * team if step == 1 else spare + [self._new_matrix() for _ in range(team - 1)]

            def work() -> None:
                _memory, matrix = spare.pop()
                run_tasks(matrix, np.empty(self._work_shape), *shared, mode, self._max_sensitivity)

            in_parallel(work, team)
            return not progress[1]

        with one_blas_thread():
            if not all(run(slice(start, start + step)) for start in range(0, members, step)):
                return None
        with np.errstate(all="ignore"):
            total = np.add.reduce(sums, 1)
        if not np.isfinite(total).all():
            return None
        by_point = total[:, count:].reshape(members, rows, size)
        extras = by_point if mode == DIRECTIONS else None, by_point if mode == INPUTS else None
        return Gradient(totals[:, 0], total[:, :count], vectors[:, 4], -vectors[:, 3], *extras)

    def _new_matrix(self) -> tuple[np.ndarray, np.ndarray]:
        memory = pooled_array((self._lead + 1 + self._side, self._lead), self.dtype)
        return memory, as_matrix(memory, self.size, self._side)
