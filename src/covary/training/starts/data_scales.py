"""The lengths and the periods that a data set could show, and a sample of its rows that still shows them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

RUNG = 3.0
"""The ratio between the numbers of rows in the windows of two neighbouring scales."""
_WINDOWS = 32
_BINS_PER_GAP, _OVERSAMPLING, _MAX_BINS = 8, 4, 2**21
_LEAST_BLOCK = 10
_PATCH_ROWS = 12


def scale_ladder(x: np.ndarray) -> np.ndarray:
    """``[r, d]``: the typical width along each feature of a window on 1/2, 1/6, 1/18, ... of the rows of ``x [n, d]``.

    It is scaled so that the first is about the standard deviation. Unlike that, the widths ignore far rows, and the
    later ones skip the empty space between clusters.
    """
    ordered, count = np.sort(x, 0), len(x)
    rungs = np.arange(max(int(math.log(max(count / 2, 1), RUNG)), 0) + 1)
    rows = np.maximum(count / 2 / RUNG**rungs, 1).astype(int).clip(max=count - 1)[:, None]
    first = ((count - rows) * (np.arange(_WINDOWS) + 0.5) / _WINDOWS).astype(int)
    widths = np.sort(ordered[first + rows] - ordered[first], 1)[:, _WINDOWS // 2] / 1.6
    return np.where(widths > 0, widths, x.std(0) / RUNG ** rungs[:, None])  # a feature with few levels has no width


class Cycle(NamedTuple):
    """A peak of the periodogram of what a trend leaves."""

    period: float
    share: float
    """The share of the targets' variance that the trend leaves."""
    trend_rung: int
    """The place in `scale_ladder` of that trend's lengthscale."""


def cycles(times: np.ndarray, values: np.ndarray, count: int) -> Iterator[Cycle]:
    """The ``count`` strongest cycles of ``values [n]`` under each of several trends, from stiff to flexible.

    Whatever is slower and larger than a cycle hides it, so no one trend will do.
    """
    order = np.argsort(times, kind="stable")
    times, values = times[order] - times[order[0]], values[order] - values.mean()
    gaps = np.diff(times)
    if (gaps > 0).sum() < 4 or not values.any():
        return
    # Summing the rows into bins far narrower than their gaps lets an FFT give the periodogram of uneven times.
    width = np.median(gaps[gaps > 0]) / _BINS_PER_GAP
    wanted = min(_OVERSAMPLING * times[-1] / width, 256 * len(times), _MAX_BINS)
    size = 2 ** math.ceil(math.log2(wanted) - 1e-6)
    bins = (np.rint(times / width) % size).astype(int)
    for rung in range(max(int(math.log(len(times) / _LEAST_BLOCK, RUNG)), 0) + 1):
        residual = _without_trend(times, values, int(RUNG**rung))
        power = np.abs(np.fft.rfft(np.bincount(bins, residual, size))[: size // (2 * _BINS_PER_GAP) + 2])
        before, here, after = power[:-2], power[1:-1], power[2:]
        peaks = np.flatnonzero((here > before) & (here >= after))
        for peak in peaks[np.argsort(-here[peaks])[:count]]:
            vertex = (after[peak] - before[peak]) / (2 * (2 * here[peak] - before[peak] - after[peak]))
            yield Cycle(size * width / (peak + 1 + vertex), max(residual.var() / values.var(), 1e-8), rung)


def _without_trend(times: np.ndarray, values: np.ndarray, blocks: int) -> np.ndarray:
    """The residuals ``[n]`` from a parabola through each of that many runs of the sorted rows."""
    block = np.arange(len(times)) * blocks // len(times)
    counts = np.bincount(block)

    def mean(each: np.ndarray) -> np.ndarray:
        return (np.bincount(block, each) / counts)[block]

    def without(each: np.ndarray, direction: np.ndarray) -> np.ndarray:
        return each - direction * mean(each * direction) / np.maximum(mean(direction**2), 1e-300)

    line = times - mean(times)
    line /= max(np.abs(line).max(), 1e-300)
    return without(without(values - mean(values), line), without(line**2 - mean(line**2), line))


def rows_at_all_scales(x: np.ndarray, count: int) -> np.ndarray:
    """About ``count`` rows of ``x [n, d]``. Half are random, and half come in small patches of near neighbours.

    Random rows alone would lie too far apart to tell a short lengthscale from noise.
    """
    generator = np.random.default_rng(0)
    rows = [generator.choice(len(x), count // 2, replace=False)]
    widths = scale_ladder(x)[:2][-1]
    unit = (x - x[0]) / np.where(widths > 0, widths, 1)
    for patch, center in enumerate(rows[0][: count // 2 // _PATCH_ROWS]):
        # Patches take turns to draw from the nearest 12, 48, 192, ... rows.
        reach = _PATCH_ROWS * 4 ** (patch % max(int(math.log(len(x) / count, 4)) + 1, 1))
        gaps = unit - unit[center]
        nearest = np.argpartition(np.einsum("ij,ij->i", gaps, gaps), min(reach, len(x) - 1))[:reach]
        rows.append(generator.choice(np.sort(nearest), _PATCH_ROWS, replace=False))
    return np.unique(np.concatenate(rows))
