"""The compiled passes over blocks of k points, `LANES` blocks at a time. Nothing imports this before it is needed.

A ``table [n, columns]`` has a row for each point: its features, noise and residual, and then any tangents. An index
of -1 pads a short block at its front. Kernel entries are stored by diagonals, since each diagonal is then one long run
of matched pairs, and after each diagonal come its derivatives. The Cholesky factor is packed by rows, with its diagonal
inverted.
"""

import math
from typing import Any

import numpy as np

from covary._runtime.jit import at, compiled, inlined, pointer, routine
from covary.solvers.compiled.description import Description
from covary.solvers.compiled.pairs import PARAMETERS, VALUES, evaluate_pairs, program, work_rows
from covary.solvers.vecchia.lanes import LANES, as_lanes, empty_lanes, inverse_root, splat

_LOG_ROOT_2_PI = math.log(2 * math.pi) / 2


def kernel_of(description: Description, with_slopes: bool) -> tuple[np.ndarray, np.ndarray, int, int]:
    """The program, the parameters and the mode for `evaluate_pairs`, and the number of derivatives that it gives."""
    parameters, mode = description.parameters(), PARAMETERS if with_slopes else VALUES
    return program(description.expression, matched=True), parameters, mode, len(parameters) * with_slopes


def scratch_for(kernel: Any, table: np.ndarray, blocks: np.ndarray, directions: int) -> tuple[np.ndarray, ...]:
    """One task's memory: a mask above the gathered columns, the entries, the factor, u and a, weights, A and B."""
    k = blocks.shape[1]
    pairs = k * (k + 1) // 2
    entries = (1 + kernel[3]) * pairs + work_rows(kernel[0]) * k
    counts = (1 + table.shape[1]) * k, entries, pairs + 6 * (k + 3), 2 * k, 2 * pairs, 2 * directions + 2
    return tuple(map(empty_lanes, counts))


@routine("IFiiiiiFFF")
def _factorize(
    steps: Any,
    parameters: Any,
    mode: int,
    slopes: int,
    features: int,
    k: int,
    sides: int,
    gathered: Any,
    entries: Any,
    out: Any,
) -> None:
    """Evaluate and factorize. Rows k and on of L get L^-1 times each of the ``sides`` columns after the noise."""
    start, points = 0, at(gathered, k * LANES)
    for diagonal in range(k):
        count = (k - diagonal) * LANES
        evaluate_pairs(
            steps, parameters, points, k * LANES, diagonal * LANES, 0, count, at(entries, start), count, mode
        )
        start += (1 + slopes) * count  # the next diagonal overwrites this one's other rows of work
    mask, noise, K, L = as_lanes(gathered), as_lanes(at(points, features * k * LANES)), as_lanes(entries), as_lanes(out)
    for i in range(k + sides + 3):
        row, start = i * (i + 1) // 2, 0
        for j in range(min(i, k - 1), -1, -1):
            L[row + j] = K[start + j] * mask[j] if i < k else noise[min(1 + i - k, sides) * k + j]
            start += (1 + slopes) * (k - i + j)
        if i < k:
            L[row + i] += noise[i]
    # Four rows at a time, which stay in the nearest cache and share each load. The last three may be spare.
    for i in range(0, k + sides, 4):
        first = i * (i + 1) // 2
        second, third, fourth = first + i + 1, first + 2 * i + 3, first + 3 * i + 6
        for j in range(min(i + 4, k)):
            own = j * (j + 1) // 2
            a, b, c, d = L[first + j], L[second + j], L[third + j], L[fourth + j]
            for p in range(j):
                shared = L[own + p]
                a, b = a - L[first + p] * shared, b - L[second + p] * shared
                c, d = c - L[third + p] * shared, d - L[fourth + p] * shared
            if j >= i:
                L[own + j] = inverse_root(a if j == i else b if j == i + 1 else c if j == i + 2 else d)
            scale = L[own + j]
            if j < i:
                L[first + j] = a * scale
            if j < i + 1:
                L[second + j] = b * scale
            if j < i + 2:
                L[third + j] = c * scale
            if j < i + 3:
                L[fourth + j] = d * scale


@inlined
def _factorize_from(first: int, kernel: Any, table: Any, features: int, blocks: Any, sides: int, scratch: Any) -> None:
    """Gather the next blocks, and factorize them. Spare lanes repeat the last."""
    (count, k), (rows, columns), gathered = blocks.shape, table.shape, pointer(scratch[0])
    for lane in range(LANES):
        block = at(pointer(blocks), min(first + lane, count - 1) * k)
        for i in range(k):
            row = at(pointer(table), (block[i] if block[i] >= 0 else rows - 1) * columns)
            gathered[i * LANES + lane] = 1.0 if block[i] >= 0 else 0.0
            for column in range(columns):
                gathered[((1 + column) * k + i) * LANES + lane] = row[column]
    steps, parameters, entries, factor = (
        pointer(kernel[0]),
        pointer(kernel[1]),
        pointer(scratch[1]),
        pointer(scratch[2]),
    )
    _factorize(steps, parameters, kernel[2], kernel[3], features, k, sides, gathered, entries, factor)


@routine("iiiiFFFFFF")
def _differentiate(
    k: int,
    parameters: int,
    noises: int,
    directions: int,
    tangents: Any,
    entries: Any,
    factor: Any,
    solved: Any,
    products: Any,
    out: Any,
) -> None:
    """Write ``u / sqrt(v)`` and a, interleaved, to ``solved``. Then write each direction's A and B to ``out``."""
    moved, K, L, slopes = as_lanes(tangents), as_lanes(entries), as_lanes(factor), as_lanes(out)
    sides, weights, zero = as_lanes(solved), as_lanes(products), splat(0.0)
    for i in range(k):
        sides[2 * i], sides[2 * i + 1] = zero, L[k * (k + 1) // 2 + i]
    sides[2 * k - 2], sides[2 * k - 1] = splat(1.0), zero
    for i in range(k - 1, -1, -1):
        row = i * (i + 1) // 2
        sides[2 * i] = u = sides[2 * i] * L[row + i]
        sides[2 * i + 1] = a = sides[2 * i + 1] * L[row + i]
        for j in range(i):
            sides[2 * j] -= u * L[row + j]
            sides[2 * j + 1] -= a * L[row + j]
    entry = 0
    for diagonal in range(k):
        times = splat(1.0 if diagonal else 0.5)
        for j in range(k - diagonal):
            u, a, other = times * sides[2 * j], times * sides[2 * j + 1], 2 * (j + diagonal)
            weights[entry], weights[entry + 1] = (u + u) * sides[other], a * sides[other] + u * sides[other + 1]
            entry += 2
    for direction in range(directions):
        A, B, start = zero, zero, 0
        if direction < parameters:
            for length in range(k, 0, -1):
                row = (1 + parameters) * start + (1 + direction) * length
                for j in range(length):
                    A += K[row + j] * weights[2 * (start + j)]
                    B -= K[row + j] * weights[2 * (start + j) + 1]
                start += length
        else:
            for i in range(k):
                part = moved[(direction - parameters) * k + i] * sides[2 * i]
                if direction < parameters + noises:
                    A, B = A + part * sides[2 * i], B - part * sides[2 * i + 1]
                else:
                    B += part
        slopes[2 * direction], slopes[2 * direction + 1] = A, B


@compiled
def add_conditionals(
    kernel: Any,
    table: Any,
    features: int,
    noises: int,
    blocks: Any,
    scratch: Any,
    sums: Any,
    by_point: Any,
    failed: Any,
) -> float:
    """The sum of the log densities of each block's last point given the others. See `density.py` for u, a, e and v.

    The directions are the kernel's parameters, the table's first ``noises`` tangents, which move the noise, and its
    others, which move the residual. Along each, ``A = dv / v`` and ``B = de / sqrt(v)``. The information of a
    conditional, given its neighbors, is ``A A^T / 2 + B B^T``.

    ``sums [1 + directions, directions]`` gets the gradient above the information's lower triangle, and
    ``by_point [n, 2]`` the gradients in the noise and the residual. Either may be empty. A block that is not positive
    definite adds nothing, and is marked in ``failed``.
    """
    (count, k), directions, total = blocks.shape, sums.shape[1], 0.0
    pairs, tangents = k * (k + 1) // 2, at(pointer(scratch[0]), (features + 3) * k * LANES)
    entries, L, solved, slopes = pointer(scratch[1]), pointer(scratch[2]), pointer(scratch[3]), pointer(scratch[5])
    for first in range(0, count, LANES):
        _factorize_from(first, kernel, table, features, blocks, 1, scratch)
        if directions or len(by_point):
            _differentiate(k, kernel[3], noises, directions, tangents, entries, L, solved, pointer(scratch[4]), slopes)
        for lane in range(min(LANES, count - first)):
            error = L[(pairs + k - 1) * LANES + lane]  # in standard deviations
            excess, value = (error * error - 1) / 2, math.log(L[(pairs - 1) * LANES + lane]) - error * error / 2
            failed[first + lane] = not math.isfinite(value)
            if not math.isfinite(value):
                continue
            total += value - _LOG_ROOT_2_PI
            A, B, gradient = at(slopes, lane), at(slopes, LANES + lane), pointer(sums)
            for i in range(directions):
                own, information = 2 * LANES * i, at(gradient, (1 + i) * directions)
                gradient[i] += A[own] * excess - B[own] * error
                for j in range(i + 1):
                    information[j] += A[own] * A[2 * LANES * j] / 2 + B[own] * B[2 * LANES * j]
            for i in range(k if len(by_point) else 0):
                u, a = solved[2 * LANES * i + lane], solved[2 * LANES * i + LANES + lane]
                point = at(pointer(by_point), 2 * max(blocks[first + lane, i], 0))  # u is 0 in the padding
                point[0] += u * (u * excess + a * error)
                point[1] -= u * error
    return total


@compiled
def krige(kernel: Any, table: Any, features: int, blocks: Any, scratch: Any, out: Any) -> None:
    """``out [b, 2] = c^T K^-1 [r, c]`` for each block, where c is the table's last column."""
    (count, k), L, sums = blocks.shape, as_lanes(pointer(scratch[2])), pointer(scratch[5])
    for first in range(0, count, LANES):
        _factorize_from(first, kernel, table, features, blocks, 2, scratch)
        shift = explained = splat(0.0)
        for i in range(k * (k + 1) // 2, k * (k + 3) // 2):
            shift, explained = shift + L[i + k + 1] * L[i], explained + L[i + k + 1] * L[i + k + 1]
        as_lanes(sums)[0], as_lanes(sums)[1] = shift, explained
        for lane in range(min(LANES, count - first)):
            out[first + lane, 0], out[first + lane, 1] = sums[lane], sums[LANES + lane]
