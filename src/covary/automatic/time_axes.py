"""Which column of a table is time, and the scales of the series along it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from covary.automatic.columns import Column
from covary.automatic.seasons import Season, calendar_seasons, is_harmonic, seasons

_YEARS = (1500, 2200)
_MIN_TIMES = 4
_REGULAR_SHARE = 0.8  # of the gaps between whole numbers, which leaves room for missing rows
_LEAST_CHANGE = 0.01  # of the target's deviation. A season may repeat exactly.


class TimeAxis(NamedTuple):
    """The position of a column, and whether the table is surely a series along it."""

    column: int
    is_certain: bool


def time_axis(x: Tensor, y: Tensor, columns: Sequence[Column]) -> TimeAxis | None:
    """The first column of dates, or else of years, or else a lone number that counts steps or has a season.

    Args:
        x: The encoded inputs ``[n, d]``.
        y: The targets ``[n]``.
        columns: What each column of x holds.
    """
    table, numbers = x.cpu().numpy(), [i for i, column in enumerate(columns) if column.kind != "category"]
    for i in numbers:
        if columns[i].kind == "date" and len(np.unique(table[:, i])) >= _MIN_TIMES:
            return TimeAxis(i, len(numbers) == 1)
    for i in numbers:
        times = table[:, i]
        is_year = _YEARS[0] <= times.min() and times.max() <= _YEARS[1]
        if (is_year or len(numbers) == 1) and _counts_steps(times, _series_of(table, columns)):
            return TimeAxis(i, is_year and len(numbers) == 1)
    if len(numbers) == 1 and seasons(table[:, numbers[0]], y.cpu().numpy(), dated=False):
        return TimeAxis(numbers[0], False)
    return None


def _series_of(table: np.ndarray, columns: Sequence[Column]) -> np.ndarray:
    """A number ``[n]`` for each row's combination of categories."""
    codes = table[:, [column.kind == "category" for column in columns]]
    return np.unique(codes, axis=0, return_inverse=True)[1].reshape(-1) if codes.size else np.zeros(len(table))


def _counts_steps(times: np.ndarray, series: np.ndarray) -> bool:
    """Whether the times are evenly spaced whole numbers, of which no series has one twice."""
    if (times % 1).any() or len(gaps := np.diff(np.unique(times))) < _MIN_TIMES - 1:
        return False
    return bool(np.mean(gaps == gaps.min()) >= _REGULAR_SHARE) and len(np.unique(times + 1j * series)) == len(times)


@dataclass(frozen=True)
class Timeline:
    """The scales of a table's series, in the units of its time column.

    Attributes:
        column: The position of that column.
        span: From the first time to the last.
        cycle: The unit of time in which priors are stated: the shortest calendar period that holds several steps, or
            else the strongest season, or else one step.
        seasons: The candidates, with those of the calendar first.
    """

    column: int
    span: float
    cycle: float
    seasons: tuple[Season, ...]

    @classmethod
    def of(cls, x: Tensor, y: Tensor, columns: Sequence[Column], column: int) -> Self:
        table, values, dated = x.cpu().numpy(), y.cpu().numpy(), columns[column].kind == "date"
        times, series = table[:, column], _series_of(table, columns).astype(int)
        span, step = float(np.ptp(times)), float(np.median(np.diff(np.unique(times))))
        peaks = seasons(times, values - (np.bincount(series, values) / np.bincount(series))[series], dated)
        calendar = calendar_seasons(step, span) if dated else []
        others = [peak for peak in peaks if not any(is_harmonic(peak, season) for season in calendar)]
        cycles = calendar if dated else others
        return cls(column, span, cycles[0].period if cycles else step, (*calendar, *others))

    def typical_change(self, x: Tensor, y: Tensor, columns: Sequence[Column]) -> float:
        """The root mean square of the change in the standardized targets y over one cycle, within a series."""
        table, values = x.cpu().numpy(), y.cpu().numpy()
        times, series = table[:, self.column], _series_of(table, columns)
        places = (times - times.min()) / self.span + 3 * series  # the series, end to end
        order = places.argsort(kind="stable")
        places, values, series = places[order], values[order], series[order]
        earlier = places - self.cycle / self.span
        has_past = earlier >= places[series.searchsorted(series)] - 0.01 * self.cycle / self.span
        changes = (values - np.interp(earlier, places, values))[has_past]
        return max(float(np.mean(changes**2)) ** 0.5, _LEAST_CHANGE) if len(changes) else 1.0


def latest_and_spread(times: Tensor, size: int, random: np.random.RandomState) -> Tensor:
    """The positions, in order, of at most ``size`` rows: the latest for one half, and earlier ones at random.

    The latest show the short term and begin the forecast. The others show the trend and the long seasons.
    """
    if len(times) <= size:
        return torch.arange(len(times))
    earlier, latest = np.split(times.cpu().numpy().argsort(kind="stable"), [len(times) - size // 2])
    return torch.from_numpy(np.sort(np.r_[random.choice(earlier, size - size // 2, replace=False), latest]))
