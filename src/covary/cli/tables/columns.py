"""Giving a column its kind and its values. Arrow reads what programs write; the rest is read by distinct cells."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from covary.cli.tables import dates
from covary.cli.tables.cells import MISSING, NO_CATEGORY, as_text, key, matching, narrowed
from covary.cli.tables.numbers import match_number, sentinels, to_float
from covary.cli.tables.options import Kind, shown
from covary.cli.tables.source import Piece, Source
from covary.errors import TableError

_FOREIGN_DATE = re.compile(r"\d\d?[-. ]+[^\W\d]{3,9}[-. ]+\d{4}")  # an error, and not a category
_WITHHELD = ("X", "x", "M")  # missing, but only among measurements


class Parsed(NamedTuple):
    """Values are float64 (hours for a time), datetime64 in UTC, or str; a missing one is NaN, NaT or None."""

    kind: Kind
    values: pd.Series
    warnings: list[str]


def _cast(cells: pa.Array, kind: pa.DataType) -> np.ndarray | None:
    with suppress(pa.ArrowInvalid):
        pc.cast(cells[:20], kind)  # a cast that fails is slow, so let it fail early
        return pc.cast(cells, kind).to_numpy(zero_copy_only=False, writable=True)
    return None


class Column:
    """One column of a piece, to be read as the ``kind`` that is given, or else as what it holds."""

    def __init__(self, source: Source, piece: Piece, position: int, kind: Kind | None) -> None:
        self._source, self._reading, self._position, self._given = source, source.reading, position, kind
        self._raw, self._lines, self._name = piece.columns[position], piece.lines, shown(source.names[position])
        self._warnings: list[str] = []

    def parsed(self) -> Parsed:
        kind = self._given or self._kind()
        read = {"number": self._numbers, "date": self._dates, "time": self._times, "category": self._categories}[kind]
        return Parsed(kind, pd.Series(read(), dtype=object if kind == "category" else None), self._warnings)

    def _present(self, missing: str) -> pa.Array:
        """The text without padding or the apostrophe that guards a formula, and with null for the missing cells."""
        cells = pc.utf8_trim(pc.utf8_trim_whitespace(as_text(self._raw)), "\0\ufeff\u200b")
        if pc.any(pc.starts_with(cells, "'")).as_py():
            cells = pc.replace_substring_regex(cells, r"^'\s*([-=+@])", r"\1")
        return pc.if_else(pc.or_(pa.array(matching(cells, missing)), pc.is_in(cells, self._source.marks)), None, cells)

    @cached_property
    def _cells(self) -> pa.Array:
        return self._present(MISSING)

    @cached_property
    def _floats(self) -> np.ndarray | None:
        """The values, if all are stored or written as a program does it."""
        if pa.types.is_integer(self._raw.type) or pa.types.is_float64(self._raw.type):
            return np.array(self._raw.to_numpy(zero_copy_only=False), float)
        return _cast(self._cells, pa.float64())

    @cached_property
    def _coded(self) -> tuple[list[str], np.ndarray]:
        """The distinct cells, and each row's index among them, which is -1 for a missing one."""
        coded = self._cells.dictionary_encode()
        return list(map(narrowed, coded.dictionary.to_pylist())), coded.indices.fill_null(-1).to_numpy()

    def _by_row(self, values: Sequence[Any], missing: Any = np.nan) -> np.ndarray:
        return np.array([*values, missing])[self._coded[1]]

    def _all_match(self, pattern: str) -> bool:
        cells = self._cells.drop_null()
        return len(cells) > 0 and bool(matching(cells[:20], pattern).all() and matching(cells, pattern).all())

    def _warn(self, topic: object, message: str, rows: np.ndarray | None = None) -> None:
        """``rows`` says which rows it concerns, and the first of them stands for {} in the message."""
        if rows is not None:
            if not rows.any():
                return
            where = f"{rows.sum():,} of {len(rows):,} rows, from {self._source.unit} {self._lines[rows.argmax()]}"
            message = message.replace("{}", f"{self._cell(rows)} ({where})")
        if self._source.warned.setdefault((self._position, topic), self._lines[0]) == self._lines[0]:
            self._warnings.append(f"Column {self._name}: {message}")

    def _cell(self, rows: np.ndarray) -> str:
        return shown(as_text(self._raw.slice(rows.argmax(), 1))[0].as_py().strip())

    def _refuse(self, rows: np.ndarray, fault: str) -> NoReturn:
        place = f"{self._source.name}, {self._source.unit} {self._lines[rows.argmax()]}"
        raise TableError(f"{place}: {self._cell(rows)} in column {self._name} {fault}")

    def _check(self, unread: np.ndarray, what: str) -> None:
        if unread.any() and (strays := unread & np.asarray(self._cells.is_valid())).any():
            more = f", nor are {strays.sum() - 1:,} more" if strays.sum() > 1 else ""
            ways = f"Correct it, or pass --na {self._cell(strays)} if it means missing"
            if not self._given:
                ways += f", or --category {self._name} if the column holds categories"
            if strays[0] and self._lines[0] == 1 and self._reading.header is None and self._source.separator:
                ways += ", or --header if this line holds the names"
            self._refuse(strays, f"is not {what}{more}. {ways}.")

    def _kind(self) -> Kind:
        """The kind of most cells, or of most distinct cells: a few words never make categories of measurements."""
        if pa.types.is_timestamp(self._raw.type) or pa.types.is_date(self._raw.type):
            return "date"
        if self._floats is not None:
            named = "date" in re.split("[^a-z]", self._name.lower())
            digits = f"{dates.COMPACT}|{dates.SERIAL}" if named else dates.COMPACT
            return "date" if not (self._floats < 1e4).any() and self._all_match(digits) else "number"
        cells, codes = self._coded
        step = len(cells) // 2000 + 1  # enough of them to tell
        cells, counts = cells[::step], np.bincount(codes[codes >= 0])[::step]
        numbers = list(map(match_number, cells))
        bare = np.array([bool(parts and not parts["bound"] and not parts["flag"]) for parts in numbers])
        # Classes may look like bounds or flags, as <50 and 3* do, but they are few and whole.
        if all(numbers) and (bare.any() or len(cells) > 12 or any(re.match(r"-?\d*[.,]\d", cell) for cell in cells)):
            return "number"
        masks: dict[Kind, np.ndarray] = {
            "number": bare,
            "date": np.array([bool(dates.DATE.fullmatch(cell) or _FOREIGN_DATE.fullmatch(cell)) for cell in cells]),
            "time": np.array([dates.to_hours(cell) >= 0 for cell in cells]),
        }
        kind = max(masks, key=lambda kind: counts[masks[kind]].sum())
        fitting = sum(map(bool, numbers)) if kind == "number" else masks[kind].sum()
        most = 2 * counts[masks[kind]].sum() >= counts.sum() or (masks[kind].sum() >= 5 and 2 * fitting > len(cells))
        return kind if most else "category"

    def _decimal(self) -> str:
        if self._floats is not None and not self._source.separator:
            return "."
        if not (marked := matching(self._cells, r"\D*[\d '\xa0]*[.,]\d.*")).any() or self._reading.decimal:
            return self._reading.decimal or "."
        point = self._source.answer("point", self._position)
        # 1.234 is as a program writes it, unless semicolons suggest a locale with decimal commas.
        if point is None and (self._source.separator == ";" or matching(self._cells, r".*,\d.*").any()):
            ways = "Name the decimal mark with --decimal . or --decimal ,"
            self._refuse(marked, f"could have a decimal mark or a thousands mark. {ways}")
        return "," if point is False else "."

    def _numbers(self) -> np.ndarray:
        if self._floats is None and self._all_match("true|false"):  # as Python fits them
            return self._by_row([cell.lower() == "true" for cell in self._coded[0]])
        decimal, values = self._decimal(), self._floats
        if decimal == ",":
            values = _cast(pc.replace_substring(pc.replace_substring(self._cells, ".", "_"), ",", "."), pa.float64())
        if values is None:
            values = self._written_numbers(decimal)
        else:
            self._check(np.isinf(values), "a finite number")
        for mark in self._reading.na:
            with suppress(ValueError):
                values[values == float(mark.replace(",", "."))] = np.nan
        for value in sentinels(values):
            way = f"If so, pass --na={repr(value).removesuffix('.0')}"
            self._warn(value, "{} looks like a code for a missing value. " + way, values == value)
        return values

    def _written_numbers(self, decimal: str) -> np.ndarray:
        cells = self._coded[0]
        numbers = list(map(match_number, cells))
        units = [parts["before"] + parts["after"] if parts else "" for parts in numbers]
        usual = max(counts := Counter(units), key=lambda unit: (bool(unit), counts[unit]))
        allowed = (usual,) if usual == "M" else ("", usual)  # among bare numbers, M means millions
        floats = [to_float(n, decimal) if unit in allowed else np.nan for n, unit in zip(numbers, units, strict=True)]
        withheld = self._by_row([cell in _WITHHELD and bool(self._given or len(cells) > 5) for cell in cells], False)
        other = any(np.isnan(to_float(n, decimal)) and n and re.search("[.,]", n["digits"]) for n in numbers)
        hint = f" with the decimal mark {decimal!r} (see --decimal)" if other else ""
        self._check(~np.isfinite(values := self._by_row(floats)) & ~withheld, f"a finite number{hint}")
        if usual:
            self._warn("unit", f"read the numbers as written, without their {usual!r}.")
        bounds, flags = (self._by_row([bool(n and n[part]) for n in numbers], False) for part in ("bound", "flag"))
        self._warn("bound", "{} is a bound. Took <x for x/2 if x is positive, and any other for x.", bounds)
        self._warn("flag", "read numbers such as {} without their flags.", flags)
        self._warn("withheld", "took {} for a missing value.", withheld)
        return values

    def _dates(self) -> np.ndarray:
        if pa.types.is_timestamp(self._raw.type) or pa.types.is_date(self._raw.type):
            return pc.cast(self._raw, pa.timestamp("us"), safe=False).to_numpy(zero_copy_only=False, writable=True)
        if self._floats is not None and self._all_match(dates.SERIAL):
            self._warn("serial", "took the numbers for a spreadsheet's dates, in days since 1899-12-30.")
            return np.datetime64("1899-12-30", "us") + np.round(86400 * self._floats).astype("timedelta64[s]")
        zoned = matching(self._cells, r".*\d:\d\d[\d:.]* ?[+-](?:0[1-9]|1\d):?(?:\d\d)?")
        self._warn("zone", "converted times such as {} to UTC.", zoned)
        for zone in (None, "UTC"):
            if (values := _cast(self._cells, pa.timestamp("us", zone))) is not None:
                return values
        dayfirst, cells = self._reading.dayfirst, self._coded[0]
        leading = (re.match(r"(?:[a-z]+\.?,? )?(\d\d?)[-/.] ?(\d\d?)[-/.] ?\d\d", cell, re.I) for cell in cells)
        matters = self._by_row([bool(pair and int(pair[1]) != int(pair[2])) for pair in leading], False)
        if dayfirst is None and matters.any() and (dayfirst := self._source.answer("dayfirst", self._position)) is None:
            self._refuse(matters, "could have the day or the month first. Say which with --day-first or --month-first.")
        values = self._by_row([dates.to_microseconds(cell, bool(dayfirst)) for cell in cells]).astype("datetime64[us]")
        order = f" with the {'day' if dayfirst else 'month'} first (see --day-first and --month-first)"
        self._check(np.isnat(values), "a date" + (order if matters.any() else " such as 2024-01-31"))
        self._warn(
            "year", "took years such as that of {} to lie in 1950 to 2049.", matching(self._cells, dates.SHORT_YEAR)
        )
        self._warn("rest", "read {} as the date with which it starts.", matching(self._cells, dates.ANNOTATED))
        if self._floats is not None and not self._given:
            self._warn("digits", f"took numbers such as {cells[0]} for dates; --number {self._name} says otherwise.")
        return values

    def _times(self) -> np.ndarray:
        values = self._by_row(list(map(dates.to_hours, self._coded[0])))
        self._check(np.isnan(values), "a time of day such as 18:30")
        return values

    def _categories(self) -> np.ndarray:
        coded = self._present(NO_CATEGORY).dictionary_encode()
        labels: list[Any] = [_label(cell) for cell in coded.dictionary.to_pylist()]
        if "NA" in labels and self._source.answer("codes", self._position) is False:
            labels[labels.index("NA")] = None
        elif "NA" in labels:
            self._warn("NA", "took 'NA' for a category. If it means missing, pass --na NA")
        seen: dict[str, str] = {}
        for label in filter(None, labels):
            if (twin := seen.setdefault(key(label).rstrip("."), label)) != label:
                self._warn("twins", f"{shown(twin)} and {shown(label)} count as different categories.")
                break
        return np.array([*labels, None], object)[coded.indices.fill_null(-1).to_numpy()]


def _label(cell: str) -> str:
    """Programs differ in how they save accents, whole numbers and truth values."""
    cell = re.sub(r"^(-?\d+)\.0$", r"\1", unicodedata.normalize("NFC", cell))
    return cell.capitalize() if cell.lower() in ("true", "false") else cell
