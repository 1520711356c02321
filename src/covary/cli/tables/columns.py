"""Giving a column its kind and its values."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from covary.cli.tables import dates, numbers
from covary.cli.tables.cells import (
    ANY_NUMBER,
    COMPACT,
    DATE,
    MISSING,
    NO_CATEGORY,
    TIME,
    all_match,
    count,
    filled,
    flags,
    matching,
    narrowed,
    normalized,
    number,
    only,
    present,
)
from covary.cli.tables.names import key
from covary.cli.tables.options import Kind, shown
from covary.cli.tables.pieces import Piece
from covary.cli.tables.sheets import unit
from covary.cli.tables.survey import Survey
from covary.errors import TableError

_NUMBER = f"{ANY_NUMBER}|[+-]?inf(?:inity)?"
_ANY_DATE = rf"{DATE}|\d\d?[-. ]+\pL{{3,9}}[-. ]+\d{{4}}"  # a foreign month is an error, not a category


@dataclass(frozen=True)
class Parsed:
    """Values are float64 (hours for a time), datetime64 in UTC, or str; a missing one is NaN, NaT or None."""

    kind: Kind
    values: pd.Series
    warnings: list[str]


class Parser:
    """Reads one column of a piece as the ``kind`` that is given, or else as what it holds."""

    def __init__(self, survey: Survey, piece: Piece, position: int, kind: Kind | None) -> None:
        self.survey, self.source, self.reading = survey, survey.source, survey.source.reading
        self.position, self.name, self.given = position, shown(self.source.names[position]), kind
        self.raw, self.lines, self.warnings = piece.columns[position], piece.lines, list[str]()

    def parsed(self) -> Parsed:
        cells = narrowed(present(self.raw, MISSING, self.reading.na))
        kind = self.given or _find_kind(cells, self.name)
        if kind == "category":
            return Parsed(kind, pd.Series(self._categories(), dtype=object), self.warnings)
        read = {"number": self._numbers, "date": self._dates, "time": self._times}[kind]
        return Parsed(kind, pd.Series(read(cells)), self.warnings)

    def _place(self, row: int) -> str:
        return f"{unit(self.source.separator)} {self.lines[row]}"

    def _cell(self, row: int) -> str:
        return shown(self.raw[row].as_py().strip())

    def _warn(self, topic: object, message: str) -> None:
        if self.survey.is_first(topic, self.position, self.lines[0]):
            self.warnings.append(f"Column {self.name}: {message}")

    def _refuse(self, row: int, fault: str) -> NoReturn:
        raise TableError(f"{self.source.name}, {self._place(row)}: {self._cell(row)} in column {self.name} {fault}")

    def _check(self, cells: pa.Array, read: np.ndarray, what: str) -> None:
        strays = np.flatnonzero(flags(cells.is_valid()) & ~read)
        if len(strays):
            row = int(strays[0])
            more = f", nor are {len(strays) - 1:,} more" if len(strays) > 1 else ""
            ways = f"Correct it, or pass --na {self._cell(row)} if it means missing"
            if not self.given:
                ways += f", or --category {self.name} if the column holds categories"
            if self.lines[row] == 1 and self.reading.header is None and self.source.separator:
                ways += ", or --header if this line holds the names"
            self._refuse(row, f"is not {what}{more}. {ways}.")

    def _decimal(self, cells: pa.Array) -> str:
        plain = numbers.plain(cells) is not None
        numeric = cells if plain else only(cells, matching(cells, _NUMBER))
        marked = flags(pc.or_(pc.match_substring(numeric, "."), pc.match_substring(numeric, ",")))
        if not marked.any() or (plain and not self.source.separator):
            return "."
        if self.reading.decimal:
            return self.reading.decimal
        point = self.survey.answer("point", self.position)
        # 1.234 is as a program writes it, unless semicolons suggest a locale with decimal commas.
        if point is None and (not plain or self.source.separator == ";"):
            ways = "Name the decimal mark with --decimal . or --decimal ,"
            self._refuse(int(marked.argmax()), f"could have a decimal mark or a thousands mark. {ways}")
        return "," if point is False else "."

    def _numbers(self, cells: pa.Array) -> np.ndarray:
        if self.given and all_match(cells, "true|false"):  # as Python fits them
            return pc.cast(matching(cells, "true"), pa.float64()).to_numpy(zero_copy_only=False)
        cells, units = numbers.strip_units(cells)
        decimal = self._decimal(cells)
        values = numbers.to_floats(cells, decimal)
        if units is not None and filled(units):
            usual = pd.Series(units.drop_null().to_pylist()).mode().iloc[-1]
            values[flags(pc.and_(pc.not_equal(units, usual), pc.not_equal(units, "")))] = np.nan
            if usual:
                self._warn("unit", f"read the numbers as written, without their {usual!r}.")
        other = count(matching(cells.filter(np.isnan(values)), number("," if decimal == "." else ".")))
        hint = f" with the decimal mark {decimal!r} (see --decimal)" if other and units is None else ""
        self._check(cells, np.isfinite(values), f"a finite number{hint}")
        for mark in self.reading.na:
            with suppress(ValueError):
                values[values == float(mark.replace(",", "."))] = np.nan
        for value in numbers.sentinels(values):
            rows, mark = np.flatnonzero(values == value), repr(value).removesuffix(".0")
            where = f"{len(rows):,} of {len(values):,} rows, from {self._place(rows[0])}"
            self._warn(value, f"{mark} ({where}) looks like a code for a missing value. If so, pass --na={mark}")
        return values

    def _dates(self, cells: pa.Array) -> np.ndarray:
        if all_match(cells, dates.SERIAL):
            self._warn("serial", "took the numbers for a spreadsheet's dates, in days since 1899-12-30.")
            return dates.from_serials(numbers.to_floats(cells, "."))
        dayfirst, matters = self.reading.dayfirst, dates.order_matters(cells)
        if dayfirst is None and matters.any():
            dayfirst = self.survey.answer("dayfirst", self.position)
            if dayfirst is None:
                fault = "could have the day or the month first. Say which with --day-first or --month-first."
                self._refuse(int(matters.argmax()), fault)
        values = dates.to_dates(cells, bool(dayfirst))
        order = f" with the {'day' if dayfirst else 'month'} first (see --day-first and --month-first)"
        self._check(cells, ~np.isnat(values), "a date" + (order if matters.any() else " such as 2024-01-31"))
        if (short := flags(matching(cells, dates.SHORT_YEAR))).any():
            row = int(short.argmax())
            example = f"{self._cell(row)} is {values[row].astype('datetime64[D]')}"
            self._warn("year", f"took two-digit years to lie from 1950 to 2049, so {example}.")
        return values

    def _times(self, cells: pa.Array) -> np.ndarray:
        values = dates.to_hours(cells)
        self._check(cells, np.isfinite(values), "a time of day such as 18:30")
        return values

    def _categories(self) -> np.ndarray:
        coded = self.raw.dictionary_encode()
        cells = normalized(present(coded.dictionary, NO_CATEGORY, self.reading.na), "NFC")
        if count(pc.equal(cells, "NA")):
            if self.survey.answer("codes", self.position, borrow=False) is False:
                cells = only(cells, pc.not_equal(cells, "NA"))
            else:
                self._warn("NA", "took 'NA' for a category. If it means missing, pass --na NA")
        # Programs differ in how they save whole numbers and truth values.
        cells = pc.replace_substring_regex(cells, r"^(-?\d+)\.0$", r"\1")
        cells = pc.if_else(matching(cells, "true|false"), pc.utf8_capitalize(cells), cells)
        seen: dict[str, str] = {}
        for label in cells.unique().drop_null().to_pylist():
            if (twin := seen.setdefault(key(label).rstrip("."), label)) != label:
                self._warn("twins", f"{shown(twin)} and {shown(label)} count as different categories.")
                break
        return cells.to_numpy(zero_copy_only=False)[coded.indices.to_numpy()]


def _find_kind(cells: pa.Array, name: str) -> Kind:
    """The kind of most cells, or of most distinct cells: a few words never make categories of measurements."""
    cells = cells.drop_null()
    digits = f"{COMPACT}|{dates.SERIAL}" if "date" in re.split("[^a-z]", name.lower()) else COMPACT
    if len(cells) and re.fullmatch(digits, cells[0].as_py()) and all_match(cells, digits):
        return "date"
    if numbers.plain(cells) is not None:
        return "number"
    masks: dict[Kind, pa.Array] = {
        "number": matching(numbers.strip_units(cells)[0], _NUMBER),
        "date": matching(cells, _ANY_DATE),
        "time": matching(cells, TIME),
    }
    kind = max(masks, key=lambda kind: count(masks[kind]))
    if 2 * count(masks[kind]) >= len(cells):
        return kind
    fitting = len(cells.filter(masks[kind]).unique())
    return kind if fitting >= 5 and 2 * fitting > len(cells.unique()) else "category"
