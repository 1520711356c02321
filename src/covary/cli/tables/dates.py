"""Columns of dates and of times of day. Each distinct day is parsed once, and the clocks all together."""

import datetime
import re
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covary.cli.tables.cells import CLOCK, DATE, MONTHS, TIME, count, matching, only

# Hours east of UTC. CST, IST and BST each name several zones, so they are refused.
_ZONES = {"": 0, "z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9}
_ZONES |= {"edt": -4, "est": -5, "cdt": -5, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8, "aest": 10, "aedt": 11}
SERIAL = r"[1-6]\d{4}(?:\.\d+)?"  # 1927 to 2091
SHORT_YEAR = r"(?:\D*\d\d?\D+\d\d?\D+|\d\d?\D*[a-z]{3}\D*|[a-z]+-)\d\d(?:[ ,t_].*)?"


def _day(text: str, dayfirst: bool) -> float:
    """Days since 1970 of a day that DATE matched, or NaN if the calendar has no such day."""
    text = text.lower()
    parts = [text[:4], text[4:6], text[6:]] if text.isdigit() else re.findall(r"\d+", text)
    written = parts.pop(next((i for i, part in enumerate(parts) if len(part) == 4), -1))
    year = int(written) + (0 if len(written) == 4 else 2000 if int(written) < 50 else 1900)
    rest = [int(part) for part in parts]
    if named := [month for month, name in enumerate(MONTHS, 1) if name in text]:
        rest = named + rest
    elif "q" in text:
        rest = [3 * rest[0] - 2]
    elif dayfirst and not text[:4].isdigit():
        rest.reverse()
    month, day = [*rest, 1][:2]  # a month alone is its first day
    try:
        return (datetime.date(year, month, day) - datetime.date(1970, 1, 1)).days
    except ValueError:
        return np.nan


def _offset(text: str) -> float:
    """Such as +05:30, in hours."""
    digits = text[1:].replace(":", "")
    hours = int(digits or 0) if len(digits) <= 2 else int(digits[:-2]) + int(digits[-2:]) / 60
    return np.nan if hours > 14 else -hours if text.startswith("-") else hours


def _each(cells: pa.Array, parse: Callable[[str], float]) -> np.ndarray:
    coded = cells.dictionary_encode()
    distinct = np.array([*map(parse, coded.dictionary.to_pylist()), np.nan])
    return distinct[coded.indices.fill_null(-1).to_numpy()]


def _seconds(*clock: pa.Array) -> np.ndarray:
    """Since midnight, from the four groups of CLOCK."""
    hour, minute, second = (_each(part, lambda text: float(text.replace(",", ".") or 0)) for part in clock[:3])
    half = _each(clock[3], lambda text: {"a": 0, "p": 12}.get(text[:1].lower(), np.nan))
    hour = np.where(np.isnan(half), hour, np.where(hour <= 12, hour % 12 + half, np.nan))
    seconds = 3600 * hour + 60 * minute + second
    return np.where(seconds <= 86400, seconds, np.nan)


def to_hours(cells: pa.Array) -> np.ndarray:
    return _seconds(*pc.extract_regex(only(cells, matching(cells, TIME)), f"(?i)^{CLOCK}$").flatten()) / 3600


def to_dates(cells: pa.Array, dayfirst: bool) -> np.ndarray:
    """Each cell as datetime64[us] in UTC, or NaT."""
    for zoned in (None, "UTC"):
        with suppress(pa.ArrowInvalid):  # ISO 8601 throughout, which Arrow reads many times faster
            pc.cast(cells[:20], pa.timestamp("us", zoned))
            return pc.cast(cells, pa.timestamp("us", zoned)).to_numpy(zero_copy_only=False, writable=True)
    day, *clock, zone, offset = pc.extract_regex(cells, f"(?i)^{DATE}$").flatten()
    named = _each(zone, lambda text: _ZONES.get(text.lower(), np.nan))
    east = np.where(_each(offset, len) > 0, _each(offset, _offset), named)
    days = _each(day, lambda text: _day(text, dayfirst)).astype("datetime64[D]")
    return days + np.round(1e6 * (_seconds(*clock) - 3600 * east)).astype("timedelta64[us]")


def from_serials(days: np.ndarray) -> np.ndarray:
    """Dates from a spreadsheet's day numbers, to the second."""
    return np.datetime64("1899-12-30", "us") + np.round(86400 * days).astype("timedelta64[s]")


def _leading(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The first two numbers of the dates that end in their year; NaN for other cells."""
    parts = pc.extract_regex(cells, r"^(?:[A-Za-z]+\.?,? )?(?P<a>\d\d?)[-/.] ?(?P<b>\d\d?)[-/.] ?\d\d").flatten()
    return _each(parts[0], int), _each(parts[1], int)


def order_matters(cells: pa.Array) -> np.ndarray:
    first, second = _leading(cells)
    return abs(first - second) > 0


def order_votes(cells: pa.Array) -> tuple[int, int]:
    """How many cells can be read only day first, and how many only month first."""
    dated = matching(cells, DATE)
    if count(dated) < count(matching(cells, TIME)):
        return 0, 0  # 18.05.00 among other times of day
    first, second = _leading(only(cells, dated))
    return int((first > 12).sum()), int((second > 12).sum())
