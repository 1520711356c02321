"""The Kalman filter and its smoother, compiled by Numba. Nothing imports this file before it is needed.

Going forward, ``m`` is the state's mean given the earlier points, and ``S`` the covariance that they explain. The later
points then have a log density whose gradient is ``b`` in m, and ``(N - b b^T) / 2`` in S. So the loop back, which
gives b and N, is both the filter's adjoint and the Bryson-Frazier smoother.

``h`` and ``band`` have the lengths D and W. As tuples they make those constants, and the compiler unrolls the loops.
A point with infinite noise is missing.
"""

import math
from typing import Any

import numba
import numpy as np

from covary._runtime.jit import compiled, inlined
from covary.solvers.compiled.elementary import exp


@numba.extending.intrinsic
def _on_the_stack(typing: Any, h: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        number = context.get_value_type(numba.float64)
        return numba.core.cgutils.alloca_once(builder, number, size=(3 * h.count + 3) * h.count)

    return numba.types.CPointer(numba.float64)(h), build


def _workspace(h: Any) -> Any:
    """``[3 D + 3, D]`` numbers. Where D is a constant they are on the stack, from where they go to registers."""


@numba.extending.overload(_workspace, inline="always")
def _choose_workspace(h: Any) -> Any:
    def small(h: Any) -> Any:
        return numba.carray(_on_the_stack(h), (3 * len(h) + 3, len(h)))  # type: ignore[call-arg]

    def any_size(h: Any) -> Any:
        return np.empty((3 * len(h) + 3, len(h)))

    return small if isinstance(h, numba.types.UniTuple) else any_size


@inlined
def _propagate(D: int, W: int, start: Any, index: Any, table: Any, k: int, work: Any) -> None:
    """Replace the state's matrix X and vector x by ``A X A^T`` and ``A x``. The band of A is ``table[index, k]``."""
    half, band = D + 1, 2 * D + 2  # where A X and A x go, and A
    for i in range(D):
        first, moved = min(max(start[i], 0), D - W), 0.0  # this tells the compiler that no index is negative
        for c in range(D):
            work[half + i, c] = 0.0
        for j in range(W):
            a = work[band + i, j] = table[max(index[i, j], 0), k]
            moved += a * work[D, first + j]
            for c in range(D):
                work[half + i, c] += a * work[first + j, c]
        work[half + D, i] = moved
    for i in range(D):
        first, work[D, i] = min(max(start[i], 0), D - W), work[half + D, i]
        for c in range(D):
            if c <= i:
                total = 0.0
                for j in range(W):
                    total += work[band + i, j] * work[half + c, first + j]
                work[i, c] = work[c, i] = total


@inlined
def _copy(D: int, source: Any, target: Any) -> None:
    for i in range(D + 1):
        for j in range(D):
            target[i, j] = source[i, j]


@compiled
def tabulate(rates: Any, frequencies: Any, powers: int, gaps: Any, table: Any) -> None:
    """`system.entries` into a ``table`` that is used again. Torch's temporaries would cost as much as the filter."""
    blocks = len(rates)
    kind = powers * blocks
    for block in range(blocks):
        rate, frequency = rates[block], frequencies[block]
        for k in range(len(gaps)):  # apart from the rest, so that it vectorizes
            table[block, k] = exp(-min(rate * gaps[k], 150.0))
        for power in range(1, powers):
            lower, row = table[(power - 1) * blocks + block], table[power * blocks + block]
            for k in range(len(gaps)):
                row[k] = lower[k] * min(rate * gaps[k], 150.0) / power
        for k in range(len(gaps) if len(table) > kind + 1 else 0):
            cosine, sine = (math.cos(frequency * gaps[k]), math.sin(frequency * gaps[k])) if frequency else (1.0, 0.0)
            for at in range(block, kind, blocks):
                decay = table[at, k]
                table[at, k], table[kind + at, k], table[2 * kind + at, k] = decay * cosine, decay * sine, -decay * sine


@compiled
def filtered(
    h: Any, band: Any, start: Any, index: Any, table: Any, p: Any, noise: Any, residual: Any, state: Any, kept: Any
) -> tuple[float, int]:
    """Move ``state [D + 1, D]``, which is S above m, over some points. Returns their density, and any that failed.

    ``kept [k, D + 2, D]`` gets the state before each point above its gain, and ``[k, 2]`` its error and precision.
    """
    D, W, work, (before, innovations) = len(h), len(band), _workspace(h), kept
    m, g, total, determinant, floor = D, 3 * D + 2, 0.0, 1.0, 0.0  # m and g are rows of the workspace
    _copy(D, state, work)
    for i in range(D):
        floor += 1e-15 * h[i] * p[i]
    for k in range(len(residual)):
        _propagate(D, W, start, index, table, k, work)
        variance, error = noise[k], residual[k]
        for i in range(D):
            shared = p[i]
            for j in range(D):
                before[k, i, j] = work[i, j]
                shared -= work[i, j] * h[j]
            work[g, i], before[k, m, i] = shared, work[m, i]
            variance += h[i] * shared
            error -= h[i] * work[m, i]
        if not variance > floor:
            return total, k
        precision = 1 / variance
        innovations[k, 0], innovations[k, 1] = error, precision
        for i in range(D):
            gain = before[k, D + 1, i] = work[g, i] * precision
            work[m, i] += gain * error
            for j in range(D):
                work[i, j] += gain * work[g, j]
        if precision > 0:
            total += error * error * precision + math.log(2 * math.pi)
            determinant *= variance
            if not 1e-100 < determinant < 1e100:  # a logarithm at each point would be much of the work
                total, determinant = total + math.log(determinant), 1.0
    _copy(D, work, state)
    return -0.5 * (total + math.log(determinant)), -1


@compiled
def smoothed(
    h: Any, band: Any, start: Any, index: Any, table: Any, gaps: Any, F: Any, state: Any, kept: Any, out: Any
) -> None:
    """Move ``state``, which is N above b, back over the points that `filtered` has ``kept``.

    ``out`` gets the gradients in p and F (added), and in each point's residual, noise and gap, the last for each row
    of F. Then come b and N before each point. Those last three may be empty.
    """
    D, W, work, (before, innovations) = len(h), len(band), _workspace(h), kept
    grad_p, grad_F, grad_residual, grad_noise, grad_gaps, bs, Ns = out
    b, pulled, past = D, D + 1, 3 * D + 2  # rows of the workspace
    _copy(D, state, work)
    for back in range(len(gaps)):
        k = max(len(gaps) - 1 - back, 0)
        alpha, inverse_diagonal = (
            innovations[k, 0] * innovations[k, 1],
            innovations[k, 1],
        )  # K^-1 r, and K^-1's diagonal
        for i in range(D):
            total = 0.0
            for j in range(D):
                total += work[i, j] * before[k, D + 1, j]
            work[pulled, i] = total
            alpha -= before[k, D + 1, i] * work[b, i]
            inverse_diagonal += before[k, D + 1, i] * total
        slope = 0.5 * (alpha * alpha - inverse_diagonal)
        grad_residual[k], grad_noise[k] = -alpha, slope
        for i in range(D):
            grad_p[i] += h[i] * slope + work[b, i] * alpha + work[pulled, i]
            work[b, i] += h[i] * alpha
            for j in range(D):
                work[i, j] -= work[pulled, i] * h[j]
        # N becomes L^T N L + h h^T precision, with L = I - gain h^T. Multiplied out, that cancels under little noise.
        for j in range(D):
            work[pulled, j] = h[j] * innovations[k, 1]
        for i in range(D):
            for j in range(D):
                work[pulled, j] -= before[k, D + 1, i] * work[i, j]
        for i in range(D):
            for j in range(D):
                if j <= i:  # rounding has left it asymmetric, and favouring one triangle would amplify that
                    total = work[i, j] + work[j, i] + h[i] * work[pulled, j] + h[j] * work[pulled, i]
                    work[i, j] = work[j, i] = 0.5 * total
        for i in range(D):
            total = before[k, D, i]
            for j in range(D):
                total -= before[k, i, j] * work[b, j]
            work[past, i] = total
        for i in range(D):
            first, along = min(max(start[i], 0), D - W), 0.0
            for j in range(W):
                total = work[b, i] * work[past, first + j]
                for c in range(D):
                    total += work[i, c] * before[k, first + j, c]
                grad_F[i, j] += gaps[k] * total
                along += F[i, j] * total
            if len(grad_gaps):
                grad_gaps[k, i] = along
        if len(bs):
            for i in range(D):
                bs[k, i] = work[b, i]
                for j in range(D):
                    Ns[k, i, j] = work[i, j]
        _propagate(D, W, start, index, table, k, work)
    _copy(D, work, state)


@inlined
def _move(D: int, W: int, start: Any, index: Any, table: Any, k: int, work: Any, source: int, target: int) -> None:
    """Write A times one row of ``work`` to another."""
    for i in range(D):
        first, moved = min(max(start[i], 0), D - W), 0.0
        for j in range(W):
            moved += table[max(index[i, j], 0), k] * work[source, first + j]
        work[target, i] = moved


@compiled
def add_slopes(
    h: Any,
    band: Any,
    start: Any,
    index: Any,
    table: Any,
    gaps: Any,
    tangents: Any,
    alpha: Any,
    backward: bool,
    state: Any,
    out: Any,
    offset: int,
) -> None:
    """Add one triangle of ``dK alpha`` to ``out[direction, offset:]``. The ``backward`` one has the diagonal.

    F commutes with its derivative, so ``dk = h . A (dp + gap dF p)``, and ``tangents [2, k, D]`` are dp and dF p.
    ``state [2, D]`` sums ``alpha A^T h`` and ``gap alpha A^T h`` over the points passed, whatever the direction.
    """
    D, W, work = len(h), len(band), _workspace(h)
    for i in range(D):
        work[0, i], work[1, i] = state[0, i], state[1, i]
    for step in range(len(gaps)):
        k = max(len(gaps) - 1 - step if backward else step, 0)
        # A gap precedes its point. So going back, rows 0 and 1 are the state at the point, and going on, 2 and 3.
        for i in range(D):
            work[0, i] += backward * alpha[k] * h[i]
            work[4, i] = work[1, i] + gaps[k] * work[0, i]
        _move(D, W, start, index, table, k, work, 0, 2)
        _move(D, W, start, index, table, k, work, 4, 3)
        for row in range(tangents.shape[1]):
            total = 0.0
            for i in range(D):
                plain, lagged = (work[0, i], work[1, i]) if backward else (work[2, i], work[3, i])
                total += plain * tangents[0, row, i] + lagged * tangents[1, row, i]
            out[row, max(offset + k, 0)] += total
        for i in range(D):
            work[0, i], work[1, i] = work[2, i] + (not backward) * alpha[k] * h[i], work[3, i]
    for i in range(D):
        state[0, i], state[1, i] = work[0, i], work[1, i]


@compiled
def whiten(
    h: Any, band: Any, start: Any, index: Any, table: Any, gains: Any, means: Any, rows: Any, offset: int
) -> None:
    """Replace ``rows[:, offset:]`` by their standardized innovations, for as many points as have ``gains``.

    ``gains [k, D + 1]`` end with the innovation's precision. ``means [len(rows) + 1, D]`` holds each row's filtered
    state, above a spare row.
    """
    D, W, spare = len(h), len(band), len(rows)
    for k in range(len(gains)):
        root, at = math.sqrt(gains[k, D]), max(offset + k, 0)
        for row in range(spare):
            _move(D, W, start, index, table, k, means, row, spare)
            error = rows[row, at]
            for i in range(D):
                error -= h[i] * means[spare, i]
            for i in range(D):
                means[row, i] = means[spare, i] + gains[k, i] * error
            rows[row, at] = error * root
