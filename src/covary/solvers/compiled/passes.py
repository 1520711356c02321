r"""The compiled dense log density: one pass fills the matrix, and after its inversion another gives the gradient.

With $\alpha = K^{-1} r$ and $W = (\alpha \alpha^T - K^{-1}) / 2$, the gradient is $\sum_{ij} W_{ij}\, dK_{ij}$
(Rasmussen and Williams 2006, eq. 5.9). This file sees the matrix by rows, so it works on the lower triangle.
"""

import ctypes
import math
import sys
from typing import Any

import numpy as np

from covary._runtime.jit import at, compiled, doubles_at, external, fetch_add, floats_at, pointer, routine
from covary.solvers.compiled.pairs import INPUTS, PARAMETERS, VALUES, evaluate_pairs
from covary.solvers.compiled.schedule import FACTOR, FILL, INVERT, SOLVE
from covary.solvers.compiled.tiles import ITEM, PITCH, SIDE, SIZE, START, factor_tile, invert_tile, solve_with_factor

DIRECTIONS = INPUTS + 1
"""A further mode: the gradient in the parameters, and ``dK alpha`` for each of them."""

_system = ctypes.windll.kernel32.SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
_yield_the_core = external("covary.yield", ctypes.cast(_system, ctypes.c_void_p).value or 0, "i")


@routine("IiiiFi")
def _transfer(m: Any, row: int, column: int, count: int, values: Any, is_write: int) -> None:
    """Copy part of a row of the matrix from or to float64."""
    start = m[START] + row * m[PITCH] + column * m[ITEM]
    narrow, wide = floats_at(start), doubles_at(start)
    if m[ITEM] == 8:
        source, target = (values, wide) if is_write else (wide, values)
        for j in range(count):
            target[j] = source[j]
    elif is_write:
        for j in range(count):
            narrow[j] = values[j]
    else:
        for j in range(count):
            values[j] = narrow[j]


@routine("iFFF")
def _add_dot(count: int, left: Any, right: Any, out: Any) -> None:
    total = 0.0
    for j in range(count):
        total += left[j] * right[j]
    out[0] += total


@routine("IiIFFFFFi")
def _fill(
    m: Any, row: int, program: Any, parameters: Any, points: Any, noise: Any, variances: Any, work: Any, width: int
) -> None:
    """Write the block of rows that starts at ``row``, and its part of the diagonal to ``variances`` too."""
    stop, column = min(row + m[SIDE], m[SIZE]), 0
    while row < stop:
        count, done = min((stop * (stop + 1) - row * (row + 1)) // 2 - column, width), 0
        evaluate_pairs(program, parameters, points, m[SIZE], row, column, count, work, width, VALUES)
        while done < count:
            run = min(row + 1 - column, count - done)
            if column + run > row:
                variances[row] = work[done + run - 1] = work[done + run - 1] + noise[row]
            _transfer(m, row, column, run, at(work, done), 1)
            done, column = done + run, column + run
            if column > row:
                row, column = row + 1, 0


@routine("IFFFF")
def _solve(m: Any, residual: Any, variances: Any, alpha: Any, totals: Any) -> None:
    """From the factor, compute alpha, and as ``totals`` the log density and its sensitivity to rounding."""
    size = m[SIZE]
    _transfer(m, size, 0, size, residual, 1)
    solve_with_factor(m, 1)
    _transfer(m, size, 0, size, alpha, 0)
    totals[0] = size * math.log(2 * math.pi)
    _add_dot(size, alpha, alpha, totals)
    solve_with_factor(m, 0)
    _transfer(m, size, 0, size, alpha, 0)
    value, sensitivity = -0.5 * totals[0], 0.0
    for i in range(size):
        _transfer(m, i, i, 1, totals, 0)
        pivot = totals[0]
        value -= math.log(pivot)
        sensitivity += variances[i] * (1 / (pivot * pivot) + alpha[i] * alpha[i])
    totals[0], totals[1] = value, sensitivity


@routine("IiIFFFFFFii")
def _contract(
    m: Any,
    row: int,
    program: Any,
    parameters: Any,
    points: Any,
    alpha: Any,
    by_noise: Any,
    sums: Any,
    work: Any,
    width: int,
    mode: int,
) -> None:
    """Add a block of rows' share to ``sums``: the gradient [P], and then that in the inputs or the directions."""
    size, parameter_count, feature_count = m[SIZE], program[1], program[2]
    weights, work, by_point = work, at(work, width), at(sums, parameter_count)
    stop, column, asked = min(row + m[SIDE], size), 0, PARAMETERS if mode == DIRECTIONS else mode
    while row < stop:
        count, done = min((stop * (stop + 1) - row * (row + 1)) // 2 - column, width), 0
        evaluate_pairs(program, parameters, points, size, row, column, count, work, width, asked)
        while done < count:
            run, w, own, others = min(row + 1 - column, count - done), at(weights, done), alpha[row], at(alpha, column)
            ends_row = column + run > row
            _transfer(m, row, column, run, w, 0)
            for j in range(run):
                w[j] = own * others[j] - w[j]  # each entry stands for its mirror image too
            if ends_row:
                by_noise[row] = w[run - 1] = w[run - 1] / 2
            for f in range(feature_count if mode == INPUTS else 0):
                slopes, out = at(work, (1 + parameter_count + 2 * f) * width + done), at(by_point, f * size + column)
                _add_dot(run, w, slopes, at(by_point, f * size + row))
                for j in range(run):
                    out[j] += w[j] * slopes[width + j]
            for p in range(parameter_count if mode == DIRECTIONS else 0):
                slopes, out = at(work, (1 + p) * width + done), at(by_point, p * size + column)
                _add_dot(run, others, slopes, at(by_point, p * size + row))
                for j in range(run - ends_row):
                    out[j] += own * slopes[j]
            done, column = done + run, column + run
            if ends_row:
                row, column = row + 1, 0
        for p in range(parameter_count):
            _add_dot(count, weights, at(work, (1 + p) * width), at(sums, p))


@compiled
def run_tasks(
    m: np.ndarray,
    work: np.ndarray,
    progress: np.ndarray,
    tasks: np.ndarray,
    waits: np.ndarray,
    program: np.ndarray,
    parameters: np.ndarray,
    points: np.ndarray,
    vectors: np.ndarray,
    totals: np.ndarray,
    sums: np.ndarray,
    mode: int,
    max_sensitivity: float,
) -> None:
    """Take work until none is left: whole members of a batch, or the tasks of a single matrix that threads share.

    Args:
        m: The matrix, as `tiles.as_matrix` gives it. For a batch, each thread has its own.
        work: This thread's ``[1 + work_rows, width]``.
        progress: Zeros that the threads share: the next ticket, a flag of failure, and one for each task that is done.
        tasks: The `schedule`.
        waits: Its second part.
        program: The kernel.
        parameters: ``[members, P]``.
        points: ``[members or 1, D, n]``.
        vectors: ``[members, 5, n]``. Given the noise and the residual, it gets the variances, alpha, and W's diagonal.
        totals: ``[members, 2]``, which gets the log density and its sensitivity.
        sums: ``[members, partial sums, :]``, zeros for `_contract` to add to.
        mode: What to compute.
        max_sensitivity: Above this, the rounding is too large, which counts as a failure.
    """
    members, size, side, width = len(totals), m[SIZE], m[SIDE], work.shape[1]
    matrix, kernel, scratch, flags = pointer(m), pointer(program), pointer(work), pointer(progress)
    failed, done = at(flags, 1), at(flags, 2)
    while True:
        ticket = fetch_add(flags, 1)
        if ticket >= (members if members > 1 else len(tasks)):
            return
        member, first, stop = (ticket, 0, len(tasks)) if members > 1 else (0, ticket, ticket + 1)
        theta = at(pointer(parameters), member * parameters.shape[1])
        x = at(pointer(points), member % len(points) * points.shape[1] * size)
        noise, total = at(pointer(vectors), member * 5 * size), at(pointer(totals), 2 * member)
        variances, alpha = at(noise, 2 * size), at(noise, 3 * size)
        for task in range(first, stop):
            for i in range(tasks[task, 3], tasks[task, 4] if members == 1 else 0):
                while not fetch_add(at(done, waits[i]), 0):
                    _yield_the_core(0)  # Numba cannot call it without an argument
            stage, k, j = tasks[task, 0], tasks[task, 1], tasks[task, 2] * side
            info = at(done, len(tasks) + (member if members > 1 else task))
            if fetch_add(failed, 0):
                pass
            elif stage == FILL:
                _fill(matrix, j, kernel, theta, x, noise, variances, scratch, width)
            elif stage == FACTOR:
                factor_tile(matrix, k * side, j, mode, info)
            elif stage == SOLVE:
                _solve(matrix, at(noise, size), variances, alpha, total)
                info[0] = not (abs(total[0]) < math.inf and total[1] <= max_sensitivity)
            elif stage == INVERT:
                invert_tile(matrix, k * side, j)
            else:
                share = at(pointer(sums), (member * sums.shape[1] + k) * sums.shape[2])
                _contract(matrix, j, kernel, theta, x, alpha, at(alpha, size), share, scratch, width, mode)
            if info[0]:
                fetch_add(failed, 1)
            if members == 1:
                fetch_add(at(done, task), 1)
