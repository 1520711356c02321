"""Initial frequencies for spectral kernels, whose likelihood has a local optimum near every frequency."""

import numpy as np
import torch
from torch import Tensor

_MAX_ROWS = 2000
_OVERSAMPLING = 4


def resolution(x: Tensor) -> tuple[Tensor, Tensor]:
    """The least gap between distinct values of each feature of ``x [..., n, d]``, and their range. Neither is zero."""
    ordered = x.detach().flatten(0, -2).sort(dim=0).values
    steps = ordered.diff(dim=0, append=ordered[-1:])
    finest = steps.masked_fill(steps == 0, torch.inf).amin(0).nan_to_num(posinf=1.0)
    return finest, (ordered[-1] - ordered[0]).maximum(finest)


def spectral_peaks(x: Tensor, y: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The strongest ``count`` peaks of the periodogram of ``y [..., n]`` along each feature of ``x [..., n, d]``.

    Returns their frequencies and widths ``[count, d]``, and their shares of the power ``[count]``. The first member
    of a batch is used.
    """
    inputs = x.detach().cpu().double().reshape(-1, *x.shape[-2:])[0].numpy()
    targets = y.detach().cpu().double().reshape(-1, y.shape[-1])[0].numpy()
    rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(targets)))[:_MAX_ROWS]
    peaks = torch.from_numpy(np.stack([_peaks(column, targets[rows], count) for column in inputs[rows].T], -1))
    frequencies, widths, power = peaks
    return frequencies, widths, power.mean(-1) / power.mean(-1).sum()


def _peaks(times: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Frequency, width and power ``[3, count]``, by the Lomb-Scargle periodogram, which allows uneven times."""
    from scipy import signal  # slow to import, and rarely needed

    distinct = np.unique(times)
    span = float(np.ptp(distinct)) if len(distinct) > 1 else 1.0
    cycles = np.arange(1.0, count + 1)  # defaults, in case there are too few peaks
    power = np.full(count, 1e-3)
    if len(distinct) > 4 and np.ptp(values):
        unit = (times - distinct[0]) / span
        # A trend would put the strongest peak at the lowest frequency.
        detrended = values - np.polynomial.Polynomial.fit(unit, values, deg=2)(unit)
        grid = np.arange(1, len(distinct) / 2, 1 / _OVERSAMPLING)
        parts = np.array_split(grid, len(grid) // 256 + 1)
        spectrum = np.concatenate(
            [np.atleast_1d(signal.lombscargle(unit, detrended, 2 * np.pi * part)) for part in parts]
        )
        found, _ = signal.find_peaks(spectrum, distance=2 * _OVERSAMPLING)
        best = found[np.argsort(-spectrum[found])[:count]]
        cycles[: len(best)], power[: len(best)] = grid[best], spectrum[best] / spectrum.max()
        trend = 1 - detrended.var() / values.var()
        if count > 1 and trend > 0.2:  # the weakest peak gives way to a component that barely oscillates
            cycles[-1], power[-1] = 0.01, power[:-1].sum() * trend / max(1 - trend, 1e-6)
    return np.stack([cycles / span, np.full(count, 0.25 / span), power])
