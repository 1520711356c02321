"""Dates in numbers or in several columns are found on good evidence only, and are read again in the same way."""

import json

import numpy as np
import pandas as pd
import pytest
from support.shared import SHARED, needs_shared

from covary.cli.tables import Axis, Reading, find_axis, read_axis, read_table, stream_table
from covary.errors import TableError


@pytest.fixture
def read(tmp_path):
    def read(lines):
        (tmp_path / "t.csv").write_text("\n".join(lines))
        return read_table(tmp_path / "t.csv", Reading())

    return read


def found(read, header, cells):
    table = read([f"{header},y"] * bool(header) + [f"{cell},0.{i}1" for i, cell in enumerate(cells)])
    return table, find_axis(table, table.names[:-1])


@pytest.mark.parametrize(
    ("header", "spelling", "step"),
    [
        ("month", "%Y%m", "MS"),
        ("anything", "%Y%m", "MS"),
        ("period", "%Y%m", "QS"),
        ("MESS_DATUM", "%Y%m%d%H", "h"),
        ("stamp", "%Y%m%d%H%M", "30min"),
        ("x", "%Y%m%d%H%M%S", "10s"),
        ("x", "%Y.%m", "MS"),
        ("yearweek", "%G%V", "W-MON"),
        ("x", "%G%V", "W-MON"),
        ("date", "%Y%j", "D"),
        ("Year", "%Y", "YS"),
        ("Fiscal year", "%Y", "2YS"),
        ("", "%Y", "YS"),
        ("year,month", "%Y,%m", "MS"),
        ("Monat,Jahr", "%m,%Y", "MS"),
        ("year,month", "%Y,%B", "MS"),
        ("year,week", "%G,%V", "W-MON"),
        ("year,doy,hour", "%Y,%j,%H", "6h"),
        ("#YY,MM,DD,hh,mm", "%Y,%m,%d,%H,%M", "20min"),
        ("year,month,day,time", "%Y,%m,%d,%H:%M", "90min"),
        ("Date,Time (UTC)", "%Y-%m-%d,%I:%M %p", "h"),
        ("YYYYMMDD,HH", "%Y%m%d,%H", "h"),
        ("", "%Y,%m", "MS"),
        ("", "%Y,%m,%d,%H", "h"),
    ],
)
def test_dates_are_found_and_one_row_is_read_alike_later(read, tmp_path, header, spelling, step):
    dates = pd.date_range("2020-12-31 00:00" if "S" not in step[1:] else "1973-01-01", periods=60, freq=step)
    dates = dates + pd.Timedelta(seconds=86100 * (step == "10s"))
    table, axis = found(read, header, dates.strftime(spelling))
    assert read_axis(table, axis).values.tolist() == list(dates) and "--number" in table.notes[-1]
    stored = Axis(**json.loads(json.dumps(axis._asdict())))
    (tmp_path / "new.csv").write_text(f"{header}\n{dates[9]:{spelling}}")
    (piece,) = stream_table(tmp_path / "new.csv", Reading(), list(stored.forms))
    assert read_axis(piece, stored).values.tolist() == [dates[9]]
    assert read_axis(read([axis.name, "2031-05-01"]), stored).values.tolist() == [pd.Timestamp("2031-05-01")]


@pytest.mark.parametrize(
    ("header", "cells", "step"),
    [
        ("Date", [f"{1973 + i // 12 + (i % 12 + 1) / 100:g}" for i in range(30)], "MS"),  # October is 1973.1
        ("time", [f"{1973 + i / 12:.3f}" for i in range(30)], "MS"),
        ("time", [1973 + i / 4 for i in range(30)], "QS"),
        ("quarter", [f"{1973 + i // 4}.{i % 4 + 1}" for i in range(30)], "QS"),
        ("year,quarter", [f"{1973 + i // 4},Q{i % 4 + 1}" for i in range(30)], "QS"),
    ],
)
def test_fractions_of_years(read, header, cells, step):
    assert read_axis(*found(read, header, cells)).values.tolist() == list(pd.date_range("1973", periods=30, freq=step))


def test_a_53rd_week_that_iso_lacks_means_weeks_from_sunday(read):
    table, axis = found(read, "YEAR,WEEK", [f"2014,{week}" for week in range(40, 54)] + ["2015,1"])
    assert read_axis(table, axis).values.tolist() == list(pd.date_range("2014-09-28", "2015-01-04", freq="W-SUN"))


RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("wavelength", range(1900, 2000)),
        ("", range(1700, 2100, 4)),
        ("time", range(1000, 2400, 50)),
        ("rain_mm", range(1900, 1950)),
        ("income per year", RANDOM.permutation(400)[:40] + 1700),
        ("year,km", [f"{year},5" for year in RANDOM.integers(2000, 2010, 60)]),
        ("id", range(197301, 197313)),
        ("student", [1000 * year + i for year in (2019, 2020) for i in range(1, 300)]),
        ("price", RANDOM.uniform(1900, 2000, 50).round(2)),
        ("date", [1973.01, 1973.03, 1973.05, 1973.07]),
        ("date,sunrise", [f"2020-01-{day:02},07:{59 - day}" for day in range(1, 20)]),
        ("month,day", [f"5,{day}" for day in range(1, 30)]),
    ],
)
def test_numbers_that_only_resemble_dates_stay_numbers(read, header, cells):
    assert found(read, header, cells)[1] is None


def test_weekdays_and_unnamed_quarters_are_not_joined(read):
    weekdays = [f"2020,{month},{day}" for month in range(1, 13) for day in range(1, 8)]
    assert list(found(read, "year,month,day", weekdays)[1].forms) == ["year", "month"]
    assert list(found(read, "", [f"{1990 + i // 4},{i % 4 + 1}" for i in range(60)])[1].forms) == ["column_1"]


def test_a_missing_part_stays_missing_and_a_wrong_one_is_named(read):
    cells = [f"{1990 + i // 12},{i % 12 + 1}" for i in range(30)]
    table, axis = found(read, "year,month", [*cells, "1993,"])
    assert read_axis(table, axis).values.isna().tolist() == [False] * 30 + [True]
    assert table.column("month", "number").values[0] == 1  # as a model without an axis asks for it
    table, other = found(read, "year,month", [*cells, "1993,13"])
    assert other is None and "line 32" in table.notes[0]
    with pytest.raises(TableError, match=r"'1993 13'.*line 32"):
        read_axis(table, axis)
    with pytest.raises(TableError, match="no column 'month'"):
        read_axis(read(["year", "1990"]), axis)


@needs_shared
@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("hard/yyyymm.csv", "1973-01", "1978-12"),
        ("hard/year_month.csv", "1920-01", "1939-12"),
        ("hard/met_office.txt", "1948-01", "2021-01"),
        ("raw/co2_mm_mlo.txt", "1958-03", "2013-06"),
        ("raw/SN_m_tot_V2.0.csv", "1749-01", "2019-05"),
        ("raw/GLB.Ts+dSST.csv", "1880", "2022"),
        ("raw/AirQualityUCI.csv", "2004-03-10 18:00", "2005-04-04 14:00"),
    ],
)
def test_published_files(name, first, last):
    table = read_table(SHARED / "data" / name, Reading())
    dates = read_axis(table, find_axis(table, table.names)).values
    assert dates.is_unique and dates.iloc[[0, -1]].tolist() == [pd.Timestamp(first), pd.Timestamp(last)]
