"""`--horizon` continues a record's calendar, as pandas would if it were told the frequency."""

import numpy as np
import pandas as pd
import pytest

from covary.cli.calendars import following

FREQUENCIES = "YS YE 5YS YS-JUL QS QE BQE MS ME BMS BME 2MS SMS SME W 2W 4W D 3D B bh h 5h 15min 250ms"


def seconds(dates):
    return pd.DatetimeIndex(dates).as_unit("us").asi8 / 1e6


def assert_continued(dates, known=40, missing=(5, 17)):
    times = np.delete(seconds(dates[:known]), list(missing))
    found = following(times, times[-1], len(dates) - known, dated=True)
    np.testing.assert_allclose(found, seconds(dates[known:]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("start", ["1899-11-30", "2023-02-03 09:00"])
@pytest.mark.parametrize("frequency", FREQUENCIES.split())
def test_a_calendar_goes_on_despite_missing_rows(frequency, start):
    known = 120 if frequency == "bh" else 40
    assert_continued(pd.date_range(start, periods=known + 30, freq=frequency, unit="us"), known)


@pytest.mark.parametrize("day", [15, 28, 30])
def test_a_day_of_the_month_survives_february(day):
    assert_continued([pd.Timestamp(2019, 11, 1) + pd.DateOffset(months=i, day=day) for i in range(60)])


def test_some_days_of_each_week_go_on():
    assert_continued(pd.bdate_range("2024-01-01", periods=60, freq="C", weekmask="Mon Wed Sat"))


def test_rounded_numbers_go_on_without_drift():
    years = 1990 + np.arange(100) / 12
    np.testing.assert_allclose(following(years[:61].round(3), years[60], 39, dated=False), years[61:], atol=1e-3)


def test_uneven_times_are_announced_and_the_calendar_has_an_end():
    with pytest.warns(UserWarning, match="unevenly"):
        assert following(np.array([0.0, 1, 4, 11]), 11, 2, dated=False).tolist() == [14, 17]
    years = seconds(["2000", "2001", "2002"])
    with pytest.raises(ValueError, match="9999"):
        following(years, years[-1], 9000, dated=True)
