"""What one would predict without a model: the mean, the last value, the last season, or the commonest class."""

from collections.abc import Sequence

import numpy as np

from covary.cli.calendars import cycles
from covary.cli.results import Classes, Numbers, joined
from covary.cli.selection import Selection
from covary.cli.series import series_codes
from covary.cli.splits import Split


def commonest_class(data: Selection, classes: np.ndarray, splits: Sequence[Split]) -> tuple[str, Classes]:
    """Each class's share of the training rows, as its probability."""
    observed = data.y.to_numpy(object) == classes.astype(object)
    parts = [Classes(observed[test], observed[train].mean(0)[None].repeat(len(test), 0)) for train, test in splits]
    return "the commonest class", joined(parts)


def naive_rules(
    data: Selection, y: np.ndarray, splits: Sequence[Split], periods: Sequence[float] | None
) -> list[tuple[str, Numbers]]:
    """Each rule's name and result. ``periods`` are the model's seasons, or None if the splits are not forecasts."""
    if periods is None:
        parts = [(y[test], *np.outer(_mean(y[train]), np.ones(len(test)))) for train, test in splits]
        return [("the mean", joined([Numbers.normal(*part) for part in parts]))]
    times, series = data.times, series_codes(data.x, data.keys)
    calendar = cycles(np.unique(times[~np.isnan(times)])) if data.kinds[str(data.time)] == "date" else []
    rules = [("the mean", None), ("the last value", 0.0), *(("the last season", own) for own in {*periods, *calendar})]
    return [(name, joined([_forecast(times, series, y, split, lag) for split in splits])) for name, lag in rules]


def _mean(y: np.ndarray) -> tuple[float, float]:
    """The mean, and the deviation of a new value from it."""
    return y.mean(), y.std() * np.sqrt((len(y) + 1) / max(len(y) - 1, 1))


def _forecast(times: np.ndarray, series: np.ndarray, y: np.ndarray, split: Split, lag: float | None) -> Numbers:
    """Each series repeats itself after ``lag``, or after one step if that is 0. None gives its mean."""
    train, test = split.train[~np.isnan(times[split.train])], split.test
    mean, std = np.outer(_mean(y[train]), np.ones(len(test)))
    for code in np.unique(series[test]):
        past, rows = train[series[train] == code], series[test] == code
        known, position, repeats = np.unique(times[past], return_inverse=True, return_counts=True)
        if len(known) < 2:
            continue
        if lag is None:
            mean[rows], std[rows] = _mean(y[past])
            continue
        values, step = np.bincount(position, y[past]) / repeats, np.median(np.diff(known))
        period, later = lag or step, times[test][rows]
        count = np.ceil((later - known[-1] - step / 2) / period).clip(1)
        mean[rows] = _nearest(known, values, later - count * period) if lag else values[-1]
        if (has_past := times[past] - period > known[0] - step / 2).any():  # its errors add up as in a random walk
            errors = (y[past] - _nearest(known, values, times[past] - period))[has_past]
            std[rows] = np.sqrt(np.mean(errors**2) * count)
    return Numbers.normal(y[test], mean, std)


def _nearest(known: np.ndarray, values: np.ndarray, times: np.ndarray) -> np.ndarray:
    return values[((known[1:] + known[:-1]) / 2).searchsorted(times)]
