"""A time axis that is written as numbers, such as 197301, or is spread over several columns.

Each column has a form. It is "date", "time", "year" (with any fraction), "year in twelfths", or a picture of the digits
such as YYYYMM, with Q for a quarter, W for an ISO week, U for a week from Sunday, and J for a day of the year.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from covary.cli.tables.cells import distinct, key
from covary.cli.tables.columns import Parsed
from covary.cli.tables.dates import MONTHS, NAME
from covary.cli.tables.options import shown
from covary.cli.tables.table import Table
from covary.errors import TableError

Forms = dict[str, str]

_RANGES = {"Y": (1000, 2400), "Q": (1, 4), "M": (1, 12), "W": (1, 53), "U": (1, 53), "J": (1, 366), "D": (1, 31)}
_RANGES |= {"h": (0, 24), "m": (0, 59), "s": (0, 59)}
_WEEK, _HOUR = "week|wk|ww|woche|semaine|semana", "hour|hr|hh|stunde|heure|hora|时|時"
_NAMES = {
    "YYYY": "year|yr|yy|yyyy|jahr|ann[ée]e|a[ñn]o|anno|jaar|år|rok|год|年份?",
    "MM": "month|mo|mon|mn|mnth|mm|monat|mois|m[eê]se?|maand|månad|месяц|月份?",
    "DD": "day|dy|dd|da|tag|jour|d[ií]a|giorno|dag|день|日",
    "JJJ": "doy|yday|jday|day|dayofyear|julianday",
    **dict.fromkeys(["WW", "UU"], f"(?:iso|epi|mmwr)?(?:{_WEEK})(?:no|number)?"),
    "Q": "quarter|qtr|quartal|trimestre",
    "time": f"time|(?:uhr)?zeit|tijd|время|时间|時刻|{_HOUR}",
    "hh": _HOUR,
    "hhmm": f"time|hhmm|hrmn|gmt|[ecmpl]st|{_HOUR}",
    "mm": "minute|min|mi|mm|mn|分",
    "ss": "second|sec|ss|秒",
}
# The forms that may follow each, in the order in which they are tried.
_FINER = {"YYYY": ["MM", "WW", "UU", "JJJ", "Q"], "MM": ["DD"], "hh": ["mm"], "mm": ["ss"]}
_FINER |= {form: ["time", "hh", "hhmm"] for form in ("date", "DD", "JJJ")}
_TIMELY = f"(?:date|datum|fecha|time|stamp|period|quarter|month|monat|mois|mes|ym|{_WEEK}|{_NAMES['YYYY']})+"
_TIMELY += "(?:mm|dd|hh|mon?)*"
_DIGITS = ["YYYY" + rest for rest in ("MM", "WW", "UU", "Q", "JJJ", "MMDDhh", "MMDDhhmm", "MMDDhhmmss", ".MM", ".Q")]


class Axis(NamedTuple):
    """The name of the dates, and the form of each column that they are made of. Both go into a model's metadata."""

    name: str
    forms: Forms


def find_axis(table: Table, inputs: Sequence[str]) -> Axis | None:
    """The time axis that these columns hold, if there is good evidence of one. The table gets a note of it."""
    for forms in _candidates(table, inputs):
        dates, wrong = _join(table, forms)
        columns = ", ".join(map(shown, forms))
        if wrong.any():
            table.notes.append(f"Did not read {columns} as dates, because {_fault(table, forms, wrong)}")
            break
        if len(np.unique(dates[~np.isnat(dates)])) >= 3:
            joined = "datetime" if {"time", "hh", "hhmm"} & set(forms.values()) else "date"
            name = next(iter(forms)) if len(forms) == 1 else distinct([*map(key, table.names), joined])[-1]
            span = " to ".join(str(end).removesuffix(" 00:00:00") for end in pd.Series(dates).agg(["min", "max"]))
            what = f"dates ({', '.join(forms.values())})" if len(forms) == 1 else f"one time axis, {name!r}"
            table.notes.append(f"Read {columns} as {what}, from {span}; --number says otherwise.")
            return Axis(name, forms)
    return None


def read_axis(table: Table, axis: Axis) -> Parsed:
    """The dates. In place of the axis's columns, a table may have ordinary dates under its name."""
    if len(axis.forms) == 1 or not set(map(key, axis.forms)) <= set(map(key, table.names)):
        with suppress(TableError):
            if (parsed := table.column(table.find(axis.name, by_position=False))).kind == "date":
                return parsed
    forms = {table.find(name, by_position=False): form for name, form in axis.forms.items()}
    dates, wrong = _join(table, forms)
    if wrong.any():
        raise TableError(f"The model reads {', '.join(map(shown, forms))} as dates, but {_fault(table, forms, wrong)}")
    return Parsed("date", pd.Series(dates), [text for part in forms.items() for text in _part(table, *part).warnings])


def _fault(table: Table, forms: Forms, wrong: np.ndarray) -> str:
    cells = " ".join(table.text()[list(forms)].iloc[row := int(wrong.argmax())].str.strip())
    return f"{shown(cells)} is no date of the form {' '.join(forms.values())} ({table.place(row)})."


def _part(table: Table, name: str, form: str) -> Parsed:
    if form in ("MM", "Q", "WW", "UU") and (labels := table.column(name)).kind == "category":  # such as Jan or Q1
        cells = labels.values.fillna("nan").str.lower()
        months = cells.str[:3].map(dict(zip(MONTHS, range(1, 13), strict=True))).where(cells.str.fullmatch(NAME))
        numbers = pd.to_numeric(cells.str.replace("^[mqw]", "", regex=True), errors="coerce").fillna(months)
        return Parsed("number", numbers.fillna(0).where(labels.values.notna()).astype(float), [])
    return table.column(name, "date" if form == "date" else "time" if form == "time" else "number")


def _join(table: Table, forms: Forms) -> tuple[np.ndarray, np.ndarray]:
    """The dates, with NaT where a part is missing; and which rows have all their parts, but are not in the calendar."""
    fields, known, valid = dict[str, np.ndarray](), np.ones(len(table), bool), np.ones(len(table), bool)
    for name, form in forms.items():
        values = _part(table, name, form).values.to_numpy()
        known &= pd.notna(values)
        if form in ("date", "time"):
            fields[form] = values
        elif form == "year":
            fields["Y"], fields["year"] = np.divmod(values, 1)
        elif form == "year in twelfths":
            months = np.round(12 * (values := values.clip(0, 1e4)))
            valid &= abs(12 * values - months) < 0.07  # as rounded to two decimals
            fields["Y"], fields["M"] = months // 12, months % 12 + 1
        else:
            first, *runs = (run[0] for run in re.finditer(r"(\w)\1*", form))
            rest = np.round(values.clip(-1, 1e15) * 10 ** len(form.partition(".")[2]), 0 if len(form) > 12 else 3)
            for run in reversed(runs):
                rest, fields[run[0]] = np.divmod(rest, 10 ** len(run))
            fields[first[0]] = rest
    for letter, (low, high) in _RANGES.items():
        valid &= np.isin(fields.get(letter, low), np.arange(low, high + 1))
    at = {
        letter: np.where(valid, fields.get(letter, low), low).astype(int) - low for letter, (low, _) in _RANGES.items()
    }
    year = np.datetime64("1000") + at["Y"]
    day = (month := year.astype("M8[M]") + at["M"] + 3 * at["Q"]).astype("M8[D]") + at["D"]
    valid &= day.astype("M8[M]") == month
    if weeks := {"W", "U"} & set(fields):  # the first is that of January 4, and 1970 began on a Thursday
        day += 3 + 7 * (at["W"] + at["U"]) - (day.astype(int) + 6 + ("U" in weeks)) % 7
    valid &= (day + at["J"] + 3 * bool(weeks)).astype("M8[Y]") == year
    length = ((year + 1).astype("M8[s]") - year).astype(float)
    seconds = 86400 * at["J"] + 3600 * (at["h"] + fields.get("time", 0)) + 60 * at["m"] + at["s"]
    seconds = seconds + np.round(length * fields.get("year", 0))
    dates = fields.get("date", day).astype("M8[us]") + np.round(1e6 * seconds).astype("m8[us]")
    return np.where(known & valid, dates, np.datetime64("NaT", "us")), known & ~valid


def _candidates(table: Table, inputs: Sequence[str]) -> Iterator[Forms]:
    """Readings for which there is good evidence, the best first."""
    columns = {name: table.column(name) for name in inputs}
    for name in (name for name in inputs if columns[name].kind == "date"):
        days = columns[name].values.dropna()
        if (days == days.dt.normalize()).all() and len(forms := _refined(table, {name: "date"}, inputs)) > 1:
            yield forms
        if days.nunique() > 1:
            return
    numbers = {name: column.values.dropna().to_numpy() for name, column in columns.items() if column.kind == "number"}
    for name in numbers:
        if (_is_named(name, "YYYY") or _is_nameless(name)) and _mostly_fits(table, {name: "YYYY"}):
            forms = _refined(table, {name: "YYYY"}, inputs)
            if len(forms) > 1 and not (_is_nameless(name) and _steadiness(_join(table, forms)[0]) < 0.9):
                yield forms
    for name, values in numbers.items():
        for form in sorted(_DIGITS, key=lambda form: not (re.search(_WEEK, key(name)) and form[-1] in "WU")):
            plausible = len(values) and 1600 < values[len(values) // 2] / 10 ** len(form[4:].split(".")[0]) < 2200
            if plausible and _mostly_fits(table, {name: form}) and _is_evident(table, name, values, form):
                yield {name: form}
    for name in sorted(numbers, key=lambda name: not _is_named(name, "YYYY")):
        if (_is_timely(name) or _is_nameless(name)) and _holds_years(name, numbers[name], alone=len(inputs) == 1):
            twelfths = (numbers[name] % 1).any() and not _join(table, {name: "year in twelfths"})[1].any()
            yield {name: "year in twelfths" if twelfths else "year"}


def _holds_years(name: str, values: np.ndarray, alone: bool) -> bool:
    years, counts = np.unique(values, return_counts=True)
    if len(years) < 3 or not 1000 <= years[0] < years[-1] <= 2400 or 0 < (years % 1).max() < 0.5:
        return False
    steady = _steadiness(values) >= 0.75
    if _is_named(name, "YYYY") and not (years % 1).any():
        # Years in no order, some commoner than others, describe the rows, as a car's year of make does.
        return steady or alone or counts.min() == counts.max()
    fewest, longest_step = (10, 1) if _is_nameless(name) else (5, 10)
    even = len(years) >= fewest and np.median(np.diff(years)) <= longest_step and _regularity(years) >= 0.8
    return bool(steady and even and years[0] > 1600 and years[-1] <= 2100)


def _refined(table: Table, forms: Forms, inputs: Sequence[str]) -> Forms:
    """With the columns added that tell the time more finely: by their names, or without names by their place."""
    last, coarse = next(reversed(forms.items())), _join(table, forms)[0]
    repeats = pd.Series(coarse).dropna().duplicated().any()
    following = table.names[table.names.index(last[0]) + 1 :][:1]
    options = []
    for form in _FINER.get(last[1], []) if repeats or last[1] in ("YYYY", "MM") else []:
        for name in (name for name in inputs if name not in forms):
            placed = name in following and _is_nameless(name) and form in ("MM", "DD", "time", "hh", "hhmm", "mm")
            named = _is_named(name, form) and (name in following or form not in ("mm", "ss"))  # "min" may be a minimum
            kinds = ["time"] if form == "time" else ["number", "category"][: 1 + (form in ("MM", "Q", "WW", "UU"))]
            if (placed or named) and table.column(name).kind in kinds and _mostly_fits(table, forms | {name: form}):
                # A day up to 7 may be a weekday, and a nameless 1 to 4 a quarter or a site.
                least = {"DD": 8, "JJJ": 32, "hhmm": 100} if named else {"MM": 12, "DD": 28, "hh": 12, "hhmm": 1200}
                if _part(table, name, form).values.max() >= least.get(form, 0) and (repeats or named):
                    options.append(forms | {name: form})
    best = min(options, key=lambda forms: _join(table, forms)[1].sum(), default=None)
    return _refined(table, best, inputs) if best else forms


def _is_evident(table: Table, name: str, values: np.ndarray, form: str) -> bool:
    """Whether the name says that these digits are dates, or they step evenly as dates and not as numbers."""
    dates, steps = _join(table, {name: form})[0], np.diff(np.unique(values)).round(6)
    months = len(np.unique(dates[~np.isnat(dates)].astype("M8[M]").astype(int) % 12))
    # A year and a serial number, as in a student's, look like weeks or days until the year changes.
    even = len(steps) >= 11 and np.ptp(steps) > 0 and _regularity(dates) >= (1 if form[-1] in "WUJQ" else 0.8)
    if form[-1] in "WU":
        return bool(even or re.search(_WEEK, key(name)))
    if "." in form or form[-1] == "Q":  # these could be decimal years
        return bool(months == (4 if form[-1] == "Q" else 12) and (even or _is_timely(name)))
    return bool(even or _is_timely(name))


def _mostly_fits(table: Table, forms: Forms) -> bool:
    dates, wrong = _join(table, forms)
    return bool(9 * wrong.sum() < (~np.isnat(dates)).sum())


def _steadiness(dates: np.ndarray) -> float:
    """The share of the changes from row to row that go in the usual direction."""
    signs = np.sign(np.diff(dates[pd.notna(dates)]).astype(float))
    return max((signs > 0).sum(), (signs < 0).sum()) / max(1, np.count_nonzero(signs))


def _regularity(dates: np.ndarray) -> float:
    """The share of the steps between distinct dates that are about the usual one."""
    steps = np.diff(np.unique(dates[pd.notna(dates)])).astype(float)
    return float(np.mean(abs(steps / np.median(steps) - 1) < 0.15)) if len(steps) else 0


def _is_named(name: str, form: str) -> bool:
    return bool(re.fullmatch(_NAMES[form], re.sub(r"[(\[].*|_\d+$|[\W_]|utc|local", "", key(name[:60]))))


def _is_timely(name: str) -> bool:
    words = re.findall(r"[^\W\d_]+", key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:60])))
    return any(re.fullmatch(_TIMELY, word[:20]) for word in words)


def _is_nameless(name: str) -> bool:
    return bool(re.fullmatch(r"column_\d+", name))
