"""The rows that each refit learns from, and those that it is scored on."""

import math
from typing import NamedTuple

import numpy as np

from covary.cli.calendars import cycles
from covary.cli.selection import FEWEST_ROWS, Selection

HELD_OUT, FOLDS, FORECASTS = "held-out", "cross-validation", "rolling-forecasts"
_FOLDS, _ENOUGH_SCORED, _MOST_SCORED = 5, 1000, 5000
_CUTS = {5000: 4, 50_000: 3, math.inf: 2}  # by the most rows
_LATEST_SHARE, _SHORTEST_CAP = 0.4, 24


class Split(NamedTuple):
    """Positions among the kept rows."""

    train: np.ndarray
    test: np.ndarray


def splits(data: Selection, seed: int) -> tuple[str, list[Split]]:
    """The kind of evaluation, and its splits. A large table gets fewer, which bounds the cost of the refits."""
    random = np.random.default_rng(seed)
    if data.held_out.any():
        return HELD_OUT, [Split(np.flatnonzero(~data.held_out), np.flatnonzero(data.held_out))]
    if data.time and (cuts := _forecasts(data, random)):
        return FORECASTS, cuts
    return FOLDS, _folds(data, random)


def _forecasts(data: Selection, random: np.random.Generator) -> list[Split]:
    """Cuts in the latest 40% of the times, each scored on the next tenth, or on two cycles if that is less."""
    times, found = data.times, []
    distinct = np.unique(times[~np.isnan(times)])
    ahead, count = max(1, round(len(distinct) / 10)), next(_CUTS[most] for most in _CUTS if len(times) <= most)
    kinds = [data.kinds[name] for name in data.continuous if name not in data.keys]
    if kinds == ["date"] and (periods := cycles(distinct)):
        ahead = min(ahead, max(_SHORTEST_CAP, round(2 * periods[0] / np.median(np.diff(distinct)))))
    stride = max(ahead, int(_LATEST_SHARE * len(distinct) / count))
    for cut in sorted(range(len(distinct) - ahead, FEWEST_ROWS - 1, -stride)[:count]):
        train = np.flatnonzero(times < distinct[cut])
        test = np.flatnonzero((times >= distinct[cut]) & (times <= distinct[cut + ahead - 1]))
        if not data.classifies or data.y.iloc[train, 0].nunique() > 1:
            found.append(Split(train, np.sort(random.permutation(test)[:_MOST_SCORED])))
    return found


def _folds(data: Selection, random: np.random.Generator) -> list[Split]:
    """Fifths of the rows, until a thousand are scored. Classes are dealt evenly, and copies of a row stay together."""
    originals = random.permutation(np.unique(data.originals))
    if data.classifies:
        labels = data.y.iloc[originals, 0]
        # A class with one row cannot be both learned and scored.
        dealt = labels[labels.duplicated(keep=False)] if labels.duplicated().any() else labels
        originals = dealt.sort_values(kind="stable").index.to_numpy()
    count = min(len(originals), max(_FOLDS, math.ceil(len(data.x) / _MOST_SCORED)))
    tests = (np.isin(data.originals, originals[fold::count]) for fold in range(count))
    needed = math.ceil(_ENOUGH_SCORED * count / len(data.x))
    return [Split(np.flatnonzero(~test), np.flatnonzero(test)) for test, _ in zip(tests, range(needed), strict=False)]
