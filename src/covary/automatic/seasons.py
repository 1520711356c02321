"""Periods that a series may repeat with. They are candidates: the evidence decides."""

import math
from typing import NamedTuple

import numpy as np

DAY = 86_400.0
YEAR = 365.2425 * DAY
_CALENDAR = {YEAR: "yearly", 7 * DAY: "weekly", DAY: "daily"}
_MAX_SEASONS, _MIN_CYCLES, _MAX_GRID, _PADDING = 3, 2, 2**20, 8
_MIN_CALENDAR_CYCLES = 1.2  # a known period needs only some rows that are a cycle apart


class Season(NamedTuple):
    """A candidate period, in the time column's units."""

    period: float
    tolerance: float
    """The relative uncertainty of the period. It is zero for a calendar period."""


def seasons(times: np.ndarray, values: np.ndarray, dated: bool) -> list[Season]:
    """The candidate seasons of a series, from the peaks of its periodogram, the strongest first.

    Args:
        times: ``[n]``, in any order, and possibly repeated or unevenly spaced.
        values: ``[n]``.
        dated: Whether the times are Unix seconds. If so, calendar periods are preferred.
    """
    distinct, place = np.unique(times, return_inverse=True)
    if len(distinct) < 12:
        return []
    span, step = distinct[-1] - distinct[0], np.median(np.diff(distinct))
    count = round(min(span / step, _MAX_GRID, 8 * len(distinct))) + 1
    grid = np.linspace(distinct[0], distinct[-1], count)
    even = np.interp(grid, distinct, np.bincount(place, values) / np.bincount(place))
    found = [Season(span / cycles, 0.5 / cycles) for cycles in _fundamentals(_peaks(even))]
    if dated:
        found = list(map(_snapped, found))
        if 3 * step < YEAR <= span / _MIN_CYCLES:  # the evidence can detect it in too few years for a peak
            found.append(Season(YEAR, 0.0))
    return list(dict.fromkeys(found))[:_MAX_SEASONS]


def calendar_seasons(step: float, span: float) -> list[Season]:
    """A day, a week and a year, in that order, as far as dates of this ``step`` and ``span`` can show them."""
    return [Season(period, 0.0) for period in sorted(_CALENDAR) if 3 * step < period <= span / _MIN_CALENDAR_CYCLES]


def is_harmonic(season: Season, of: Season) -> bool:
    """Whether a season repeats a small whole number of times in another, whose periodic kernel then covers it."""
    ratio = of.period / season.period
    return 1 <= round(ratio) <= 6 and abs(round(ratio) / ratio - 1) <= max(2 * season.tolerance, 0.005)


def _snapped(season: Season) -> Season:
    """A year, a week or a day if the season is close to one, and otherwise the season itself."""
    near = (period for period in _CALENDAR if abs(season.period / period - 1) < max(2 * season.tolerance, 0.005))
    return next((Season(period, 0.0) for period in near), season)


def _peaks(series: np.ndarray) -> list[float]:
    """The numbers of cycles at which an evenly sampled series has far more power than nearby, the strongest first."""
    position = np.linspace(-1, 1, len(series))
    detrended = series - np.polynomial.Polynomial.fit(position, series, deg=2)(position)
    size, window = _PADDING * (len(series) - 1), np.hanning(len(series))
    power = np.abs(np.fft.rfft(detrended * window, size)) ** 2
    tops = np.flatnonzero((power[1:-1] > power[:-2]) & (power[1:-1] >= power[2:])) + 1
    tops = tops[(tops >= _PADDING * _MIN_CYCLES) & (power[tops] > 1e-3 * power.max())]

    def stands_out(top: int) -> bool:
        # Noise has exponentially distributed power, so its largest of n is about log n times the mean.
        reach = max(top // 2, 8 * _PADDING)
        mean = np.median(power[max(top - reach, 0) : top + reach]) / 0.69  # the median is log 2 times the mean
        return power[top] > (math.log(len(series)) + 5) * mean

    return [top / _PADDING for top in tops[np.argsort(-power[tops])[:200]] if stands_out(top)]


def _fundamentals(peaks: list[float]) -> list[float]:
    """The peaks that are not low harmonics of another. A periodic kernel covers its own harmonics."""

    def is_multiple(cycles: float, of: float, highest: int) -> bool:
        multiple = round(cycles / of)
        # The seventh harmonic of a week is a day, which deserves a term.
        return 1 <= multiple <= highest and abs(cycles - multiple * of) < 0.5 + 0.1 * multiple

    found: list[float] = []
    for cycles in peaks:
        if not any(is_multiple(cycles, of, 6) for of in found):
            found.append(min(of for of in peaks if is_multiple(cycles, of, 4)))
    return found


def season_name(season: Season, dated: bool) -> str:
    """Such as ``"yearly season"``, ``"season of 29.53 days"`` or ``"season of 12"``."""
    if dated and season.period in _CALENDAR:
        return f"{_CALENDAR[season.period]} season"
    return f"season of {season.period / DAY:.4g} days" if dated else f"season of {season.period:.4g}"
