"""The two loops over time, compiled by Numba. Nothing imports this file before it is needed.

Going forward, ``m`` is the state's mean given the earlier points, and ``S`` the covariance that they explain. The later
points then have a log density whose gradient is ``b`` in m, and ``(N - b b^T) / 2`` in S. So the loop back, which
gives b and N, is both the filter's adjoint and the Bryson-Frazier smoother.

``h`` and ``band`` have the lengths D and W. As tuples they make those constants, and the compiler unrolls the loops.
A point with infinite noise is missing.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from covary._extras import require

numba = require("numba", "state-space", "The StateSpace solver")

_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}}
_inlined = numba.njit(inline="always", **_OPTIONS)


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # neither the installation nor the user's cache can be written to
        return numba.njit(**_OPTIONS)(function)


@_inlined
def _carry(D: int, W: int, start: Any, index: Any, table: Any, k: int, vector: Any, matrix: Any, spare: Any) -> None:
    """``A vector`` and ``A matrix A^T`` in place, for the A whose band is ``table[index, k]``."""
    for i in range(D):
        first = min(max(start[i], 0), D - W)  # this tells the compiler that no index is negative
        for c in range(D + 1):
            spare[i, c] = 0.0
        for j in range(W):
            a = spare[i, D + 1 + j] = table[max(index[i, j], 0), k]
            spare[i, D] += a * vector[first + j]
            for c in range(D):
                spare[i, c] += a * matrix[first + j, c]
    for i in range(D):
        first, vector[i] = min(max(start[i], 0), D - W), spare[i, D]
        for c in range(i + 1):
            total = 0.0
            for j in range(W):
                total += spare[i, D + 1 + j] * spare[c, first + j]
            matrix[i, c] = matrix[c, i] = total


@_compiled
def filtered(
    h: Any, band: Any, start: Any, index: Any, table: Any, p: Any, noise: Any, residual: Any, state: Any, kept: Any
) -> tuple[float, int]:
    """Move ``state``, which is m and S, over some points. Returns their log density, and where it failed or -1.

    Row k of the ``kept`` arrays gets m and S before point k, and that point's gain and innovation.
    """
    D, W, (m, S), (ms, Ss, gains, innovations) = len(h), len(band), state, kept
    g, spare = np.empty(D), np.empty((D, D + 1 + W))
    total, determinant, floor = 0.0, 1.0, 0.0
    for i in range(D):
        floor += 1e-15 * h[i] * p[i]
    for k in range(len(residual)):
        _carry(D, W, start, index, table, k, m, S, spare)
        variance, error = noise[k], residual[k]
        for i in range(D):
            shared = p[i]
            for j in range(D):
                Ss[k, i, j] = S[i, j]
                shared -= S[i, j] * h[j]
            g[i], ms[k, i] = shared, m[i]
            variance += h[i] * shared
            error -= h[i] * m[i]
        if not variance > floor:
            return total, k
        precision = 1 / variance
        innovations[k, 0], innovations[k, 1] = error, precision
        for i in range(D):
            gain = gains[k, i] = g[i] * precision
            m[i] += gain * error
            for j in range(D):
                S[i, j] += gain * g[j]
        if precision > 0:
            total += error * error * precision + math.log(2 * math.pi)
            determinant *= variance
            if not 1e-100 < determinant < 1e100:  # a logarithm at each point would be much of the work
                total, determinant = total + math.log(determinant), 1.0
    return -0.5 * (total + math.log(determinant)), -1


@_compiled
def smoothed(
    h: Any, band: Any, start: Any, index: Any, table: Any, gaps: Any, F: Any, state: Any, kept: Any, out: Any
) -> None:
    """Move ``state``, which is b and N, back over the points that `filtered` has ``kept``.

    ``out`` gets the gradients in p and F (added), and in each point's residual, noise and gap, the last for each row
    of F. Then come b and N before each point. Those last three may be empty.
    """
    D, W, (b, N), (ms, Ss, gains, innovations) = len(h), len(band), state, kept
    of_p, of_F, of_residual, of_noise, of_gaps, bs, Ns = out
    pulled, past, spare = np.empty(D), np.empty(D), np.empty((D, D + 1 + W))
    for back in range(len(gaps)):
        k = max(len(gaps) - 1 - back, 0)
        alpha, sharpness = innovations[k, 0] * innovations[k, 1], innovations[k, 1]  # K^-1 r, and K^-1's diagonal
        for i in range(D):
            total = 0.0
            for j in range(D):
                total += N[i, j] * gains[k, j]
            pulled[i] = total
            alpha -= gains[k, i] * b[i]
            sharpness += gains[k, i] * total
        slope = 0.5 * (alpha * alpha - sharpness)
        of_residual[k], of_noise[k] = -alpha, slope
        for i in range(D):
            of_p[i] += h[i] * slope + b[i] * alpha + pulled[i]
            b[i] += h[i] * alpha
            for j in range(D):
                N[i, j] += h[i] * (h[j] * sharpness - pulled[j]) - pulled[i] * h[j]
        for i in range(D):
            total = ms[k, i]
            for j in range(D):
                total -= Ss[k, i, j] * b[j]
            past[i] = total
        for i in range(D):
            first, along = min(max(start[i], 0), D - W), 0.0
            for j in range(W):
                total = b[i] * past[first + j]
                for c in range(D):
                    total += N[i, c] * Ss[k, first + j, c]
                of_F[i, j] += gaps[k] * total
                along += F[i, j] * total
            if len(of_gaps):
                of_gaps[k, i] = along
        if len(bs):
            for i in range(D):
                bs[k, i] = b[i]
                for j in range(D):
                    Ns[k, i, j] = N[i, j]
        _carry(D, W, start, index, table, k, b, N, spare)
