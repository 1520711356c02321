r"""The compiled dense log density: one pass fills the matrix, and after its inversion another gives the gradient.

With $\alpha = K^{-1} r$ and $W = (\alpha \alpha^T - K^{-1}) / 2$, the gradient is $\sum_{ij} W_{ij}\, dK_{ij}$
(Rasmussen and Williams 2006, eq. 5.9). This file sees the matrix by rows, so it works on the lower triangle.
"""

import ctypes
import math
import sys
from typing import Any

import numpy as np

from covary._runtime.jit import at, compiled, doubles_at, external, fetch_add, floats_at, is_set, pointer, routine
from covary.solvers.compiled.pairs import INPUTS, PARAMETERS, VALUES, evaluate_pairs
from covary.solvers.compiled.schedule import CONTRACT, FACTOR, FILL, INVERT, SOLVE, SQUARE
from covary.solvers.compiled.tiles import (
    ITEM,
    PITCH,
    SIDE,
    SIZE,
    START,
    factor_tile,
    invert_tile,
    solve_with_factor,
    square_tile,
)

DIRECTIONS = INPUTS + 1
"""A further mode: the gradient in the parameters, and ``dK alpha`` for each of them."""

if sys.platform == "win32":
    _system = ctypes.windll.kernel32.SwitchToThread
else:
    _system = ctypes.CDLL(None).sched_yield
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
    """From the factor, compute -alpha, and as ``totals`` the log density and its sensitivity to rounding."""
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
        alpha[i] = -alpha[i]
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
    """Add a block of rows' share to ``sums``: the gradient [P], and then that in the inputs or the directions.

    ``alpha`` has either sign, which the directions follow.
    """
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


@routine("iiFFI")
def _gather(count: int, length: int, sums: Any, out: Any, failed: Any) -> None:
    """Add up ``count`` partial sums, in order."""
    for j in range(length):
        total = 0.0
        for k in range(count):
            total += sums[k * length + j]
        out[j] = total
        if not abs(total) < math.inf:
            failed[0] = 1


@routine("iIIIII")
def _claim(count: int, tasks: Any, waits: Any, claimed: Any, done: Any, cursor: Any) -> None:
    """Take the first task that is ready, and put it in ``cursor[1]``; or ``count`` if none is left.

    ``cursor[0]`` is this thread's own: all tasks before it have been taken.
    """
    while True:
        while cursor[0] < count and is_set(at(claimed, cursor[0])):
            cursor[0] += 1
        cursor[1] = count
        if cursor[0] == count:
            return
        for task in range(cursor[0], count):
            i, stop = tasks[5 * task + 3], tasks[5 * task + 4]
            while i < stop and is_set(at(done, waits[i])):
                i += 1
            if i == stop and not is_set(at(claimed, task)) and not fetch_add(at(claimed, task), 1):
                cursor[1] = task
                return
        _yield_the_core(0)  # Numba cannot call it without an argument


@compiled
def run_tasks(
    memory: np.ndarray,
    header: np.ndarray,
    width: int,
    work_start: int,
    progress: np.ndarray,
    tasks: np.ndarray,
    waits: np.ndarray,
    program: np.ndarray,
    points: np.ndarray,
    records: np.ndarray,
    sums: np.ndarray,
    mode: int,
    max_sensitivity: float,
    quota: int,
) -> bool:
    """Take tickets: for whole members of a batch, or for the tasks of a single matrix that threads share.

    Args:
        memory: The matrix. For a batch, each thread has its own.
        header: This thread's copy of its `matrix_header`, followed by two zeros for the cursor of `_claim`.
        width: That of the ``[1 + work_rows, width]`` numbers that this thread works in.
        work_start: Where those start in ``memory``.
        progress: Zeros that the threads share: the next member, a flag of failure, and for each task whether it has
            been claimed and whether it is done. After those is room for LAPACK's reports.
        tasks: The `schedule`.
        waits: Its second part.
        program: The kernel.
        points: ``[members or 1, D, n]``.
        records: A row for each member. It starts with the parameters, the noise and the residual. After those go the
            variances, the two totals of `_solve`, the gradients in the residual and noise, and the sums.
        sums: ``[members, partial sums, :]``, zeros for `_contract` to add to.
        mode: What to compute.
        max_sensitivity: Above this, the rounding is too large, which counts as a failure.
        quota: The most tickets to take.

    Returns:
        Whether there may be more.
    """
    members, size, side, length = len(records), header[SIZE], header[SIDE], sums.shape[2]
    matrix, kernel, work, flags = pointer(header), pointer(program), at(pointer(memory), work_start), pointer(progress)
    matrix[START], failed, cursor = memory.ctypes.data, at(flags, 1), at(matrix, len(header) - 2)
    claimed, done = at(flags, 2), at(flags, 2 + len(tasks))
    for _ in range(quota):
        if members > 1:
            cursor[1] = fetch_add(flags, 1)
        else:
            _claim(len(tasks), pointer(tasks), pointer(waits), claimed, done, cursor)
        ticket = cursor[1]
        if ticket >= (members if members > 1 else len(tasks)):
            return False
        member, first, stop = (ticket, 0, len(tasks)) if members > 1 else (0, ticket, ticket + 1)
        x = at(pointer(points), member % len(points) * points.shape[1] * size)
        theta, shares = (
            at(pointer(records), member * records.shape[1]),
            at(pointer(sums), member * sums.shape[1] * length),
        )
        noise, info = at(theta, kernel[1]), at(done, len(tasks) + ticket)
        variances, totals, alpha = at(noise, 2 * size), at(noise, 3 * size), at(noise, 3 * size + 2)
        for task in range(first, stop):
            stage, k, j = tasks[task, 0], tasks[task, 1], tasks[task, 2] * side
            if is_set(failed):
                pass
            elif stage == FILL:
                _fill(matrix, j, kernel, theta, x, noise, variances, work, width)
            elif stage == FACTOR:
                factor_tile(matrix, k * side, j, info)
            elif stage == SOLVE:
                _solve(matrix, at(noise, size), variances, alpha, totals)
                info[0] = not (abs(totals[0]) < math.inf and totals[1] <= max_sensitivity)
            elif stage == INVERT:
                invert_tile(matrix, k * side, j, info)
            elif stage == SQUARE:
                square_tile(matrix, k * side, j, info)
            elif stage == CONTRACT:
                _contract(
                    matrix, j, kernel, theta, x, alpha, at(alpha, size), at(shares, k * length), work, width, mode
                )
            else:
                _gather(sums.shape[1], length, shares, at(alpha, 2 * size), info)
            if info[0]:
                fetch_add(failed, 1)
            if members == 1:
                fetch_add(at(done, task), 1)
    return True
