"""Continuing the times of a series. Dates are Unix seconds."""

import warnings

import numpy as np
import pandas as pd
from pandas.tseries.offsets import BMonthBegin, BMonthEnd, MonthBegin, MonthEnd

from covary.cli.series import as_dates, as_numbers

DAY, WEEK, YEAR = 86400.0, 7 * 86400.0, 365.2425 * 86400
_LAST_DATE = 253402300800.0  # the year 10000
_FULL = 0.8  # a record follows a calendar if it has this share of its times, which allows for holidays and gaps
_MONTHLY = {MonthBegin(): 1, MonthEnd(): 1, BMonthBegin(): _FULL, BMonthEnd(): _FULL}  # each one's least share


def cycles(times: np.ndarray) -> list[float]:
    """Those of a day, a week and a year that hold several of these distinct dates, and that the record repeats."""
    step = np.median(np.diff(times))
    return [period for period in (DAY, WEEK, YEAR) if 1.5 * step < period <= np.ptp(times) / 1.5]


def following(times: np.ndarray, last: float, count: int, dated: bool) -> np.ndarray:
    """The ``count`` times after ``last``, on the calendar that the sorted, distinct ``times`` follow."""
    gaps = np.diff(times)
    step = np.quantile(gaps, 0.5, method="lower")
    if dated:
        if last + step * count >= _LAST_DATE:
            raise ValueError(f"--horizon {count} goes past the year 9999.")
        for calendar in (_by_month, _by_day_of_month, _by_week):
            if (found := calendar(times, last, count)) is not None:
                return found
    usual = gaps[np.abs(gaps - step) < 0.05 * step]
    if len(usual) < len(gaps) / 2:
        warnings.warn("The times are unevenly spaced, so each step is their median gap.", stacklevel=1)
    # Numbers such as decimal years are rounded, and the mean undoes that.
    return last + (step if dated else usual.mean()) * np.arange(1, count + 1)


def _seconds(dates: list[pd.Timestamp]) -> np.ndarray:
    return as_numbers(pd.Series(np.array([date.to_datetime64() for date in dates], "datetime64[us]")))


def _by_month(times: np.ndarray, last: float, count: int) -> np.ndarray | None:
    """Months, quarters and years: on the first or last day, on such a business day, or near one day of the month."""
    dates, end = pd.DatetimeIndex(as_dates(times)), pd.Timestamp(as_dates(np.array(last))[()])
    months = np.diff(dates.year * 12 + dates.month)
    step, ahead = int(np.quantile(months, 0.5, method="lower")), range(1, count + 1)
    if months.min() < 1:
        return None
    for offset, share in _MONTHLY.items():
        if np.mean([offset.is_on_offset(date) for date in dates]) >= share:
            first = end.replace(day=1)
            return _seconds([offset.rollforward(first + pd.DateOffset(months=step * i)) for i in ahead])
    day = int(dates.day.max() if dates.is_month_end.any() else np.median(dates.day))
    if np.abs(dates.day - np.minimum(day, dates.days_in_month)).max() > 2 or len(set(dates.day_of_week)) == 1:
        return None
    return _seconds([end + pd.DateOffset(months=step * i, day=day) for i in ahead])


def _by_day_of_month(times: np.ndarray, last: float, count: int) -> np.ndarray | None:
    """Two or three days of each month, such as the 15th and the last."""

    def days(seconds: np.ndarray) -> np.ndarray:
        dates = pd.DatetimeIndex(as_dates(seconds))
        return np.where(dates.is_month_end, 31, dates.day)

    seen = np.unique(days(times))
    if not 2 <= len(seen) <= 3 or np.ptp(times % DAY) or len(times) < 2 * len(seen):
        return None
    if len(times) < _FULL * len(seen) * 12 * np.ptp(times) / YEAR:
        return None
    later = last + DAY * np.arange(1, 31 * (count + 1))
    return later[np.isin(days(later), seen)][:count]


def _by_week(times: np.ndarray, last: float, count: int) -> np.ndarray | None:
    """The same times on the same days of each week, as for business days and opening hours."""
    clock, weekdays = np.unique(times % DAY), np.unique(times // DAY % 7)
    if np.ptp(times) < 2 * DAY or (times % 1).any():
        return None
    if np.ptp(times) < 10 * DAY:  # too short to show which days are skipped
        weekdays = np.arange(7)
    slots = (weekdays[:, None] * DAY + clock).ravel()

    def position(time: float) -> int:
        return int(time // WEEK * len(slots) + slots.searchsorted(time % WEEK, "right"))

    if len(times) < _FULL * (position(times[-1]) - position(times[0]) + 1):
        return None
    weeks, within = np.divmod(position(last) + np.arange(count), len(slots))
    return weeks * WEEK + slots[within]
