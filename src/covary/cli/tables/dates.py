"""Dates and times of day that are written as text. Each function gives NaN for a cell that it cannot read."""

import datetime
import re
from functools import lru_cache
from math import nan

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
NAME = rf"(?:{'|'.join(MONTHS)})(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)?\.?"
_DAY, _MONTH, _YEAR = r"(?:0?[1-9]|[12]\d|3[01])", r"(?:0?[1-9]|1[0-2])", r"[12]\d{3}"
_NTH, _GAP = rf"{_DAY}(?:st|nd|rd|th|\.)?", r"[-/, ]{0,2}"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DMY, _MDY = (rf"{a}[-/.] ?{b}[-/.] ?(?:\d{{4}}|\d\d)" for a, b in ((_DAY, _MONTH), (_MONTH, _DAY)))
ORDERS = rf"{_WEEKDAY}{_DMY}(?:\D.*)?", rf"{_WEEKDAY}{_MDY}(?:\D.*)?"
COMPACT = r"(?:1[89]|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
SERIAL = r"[1-6]\d{4}(?:\.\d+)?"  # a spreadsheet's days, from 1927 to 2091
SHORT_YEAR = r"(?:\D*\d\d?\D+\d\d?\D+|\d\d?\D*[a-z]{3}\D*|[a-z]+-)\d\d(?:[ ,t_].*)?"
_DAYS = (
    rf"\d{{4}}[-/.年]\d\d?[-/.月]\d\d?日?|{_DMY}|{_MDY}|{COMPACT}|{_YEAR}(?:[-/m年]|[- ]m){_MONTH}月?"
    rf"|(?:{_NTH}{_GAP}{NAME}{_GAP}|{NAME}{_GAP}{_NTH}[-/, ]{{1,2}})(?:\d{{4}}|\d\d)|{NAME}(?:{_GAP}\d{{4}}|-\d\d)"
    rf"|\d{{4}}{_GAP}{NAME}(?:{_GAP}{_DAY})?|{_YEAR}[- ]?q[1-4]|q[1-4][- ]?{_YEAR}|{_YEAR}[- ]?w\d\d?(?:-[1-7])?"
    rf"|{_MONTH}[-/]{_YEAR}"
)
_CLOCK = r"(?P<hour>\d\d?)(?:[:.]?(?P<min>[0-5]\d)(?:[:.]?(?P<sec>[0-5]\d(?:[.,]\d+)?))?)? ?(?P<half>[ap]\.?m\.?)?"
_REST = r"(?:/| - )\d{4}-\d\d-\d\d\S*| ?(?:[*†‡]+|\([a-z]\)|\[\w+\])"  # the end of a period, or a footnote
ANNOTATED = f".+(?:{_REST})"
DATE = re.compile(
    rf"{_WEEKDAY}(?P<day>{_DAYS})(?:(?:[t_:]|,? +| at ){_CLOCK} ?(?P<zone>z|[a-z]{{3,5}})? ?"
    rf"(?:(?P<east>[+-]\d\d?)(?::?(?P<more>[0-5]\d))?)?)?(?:{_REST})?",
    re.I,
)
TIME = re.compile(rf"(?=\d\d?(?::\d\d|\.\d\d\.\d\d| ?[ap]m$))(?:{_CLOCK})", re.I)
# Hours east of UTC. CST, IST and BST each name several zones, so they are refused.
_ZONES = {"": 0, "z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9}
_ZONES |= {"edt": -4, "est": -5, "cdt": -5, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8, "aest": 10, "aedt": 11}


@lru_cache(maxsize=4096)
def _days(text: str, dayfirst: bool) -> float:
    """Since 1970. A month, a quarter or a week is its first day."""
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
    try:
        day = (datetime.date.fromisocalendar if "w" in text else datetime.date)(year, *[*rest, 1][:2])
    except ValueError:
        return nan
    return (day - datetime.date(1970, 1, 1)).days


def _seconds(clock: re.Match[str]) -> float:
    hour = float(clock["hour"] or 0)
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"][0] in "pP") if hour <= 12 else nan
    seconds = 3600 * hour + 60 * int(clock["min"] or 0) + float((clock["sec"] or "0").replace(",", "."))
    return seconds if seconds <= 86400 else nan


def to_hours(cell: str) -> float:
    return _seconds(clock) / 3600 if (clock := TIME.fullmatch(cell)) else nan


def to_microseconds(cell: str, dayfirst: bool) -> float:
    """Since 1970, in UTC."""
    if not (date := DATE.fullmatch(cell)):
        return nan
    east = _ZONES.get((date["zone"] or "").lower(), nan)
    if date["east"]:
        east = (abs(int(date["east"])) + int(date["more"] or 0) / 60) * (-1 if "-" in date["east"] else 1)
    days = _days(date["day"].lower(), dayfirst) if abs(east) <= 14 else nan
    return 86400e6 * days + round(1e6 * (_seconds(date) - 3600 * east), 0)
