"""Giving a column its kind and its values."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from covary.cli.tables import dates, numbers
from covary.cli.tables.cells import (
    COMPACT,
    DATE,
    MISSING,
    NO_CATEGORY,
    TIME,
    count,
    matching,
    narrowed,
    number,
    only,
    present,
)
from covary.cli.tables.layout import key
from covary.cli.tables.options import Kind, shown
from covary.cli.tables.pieces import Piece
from covary.cli.tables.sources import Source
from covary.errors import TableError

_NUMBER = f"{number('.')}|{number(',')}|[+-]?inf(?:inity)?"


@dataclass(frozen=True)
class Parsed:
    """Values are float64 (hours for a time), datetime64 in UTC, or str; a missing one is NaN, NaT or None."""

    kind: Kind
    values: pd.Series
    warnings: list[str] = field(default_factory=list)


def _code_votes(cells: pa.Array) -> tuple[int, int]:
    """How many cells are codes like EU, among which NA is one too, and how many are not."""
    codes = count(pc.match_substring_regex(cells, "^[A-Z]{2}$"))
    return codes, len(cells) - cells.null_count - codes


_QUESTIONS: dict[str, Callable[[pa.Array], tuple[int, int]]] = {
    "point": lambda cells: numbers.decimal_votes(numbers.undressed(cells)[0]),
    "dayfirst": dates.order_votes,
    "codes": _code_votes,
}


class Survey:
    """The conventions of a whole file. Each is settled once, reading ahead as far as that takes, so pieces agree."""

    def __init__(self, source: Source, pieces: Callable[[], Iterator[Piece]]) -> None:
        self.source, self.warned = source, dict[tuple[int, object], int]()
        self._ahead = {question: pieces() for question in _QUESTIONS}
        self._answers: dict[str, dict[int, bool]] = {question: {} for question in _QUESTIONS}

    def answer(self, question: str, column: int, borrow: bool = True) -> bool | None:
        """What the column's own cells say, or else what the other columns agree on."""
        answers = self._answers[question]
        while column not in answers and (piece := next(self._ahead[question], None)):
            for other, cells in enumerate(piece.columns):
                if other not in answers:
                    yes, no = _QUESTIONS[question](narrowed(present(cells, MISSING, self.source.reading.na)))
                    answers |= {other: yes >= no} if yes or no else {}
        others = set(answers.values())
        return answers.get(column, others.pop() if borrow and len(others) == 1 else None)


class Column:
    def __init__(self, survey: Survey, piece: Piece, position: int) -> None:
        self.survey, self.source, self.reading = survey, survey.source, survey.source.reading
        self.position, self.name = position, shown(self.source.names[position])
        self.raw, self.lines, self.warnings = piece.columns[position], piece.lines, list[str]()

    def parse(self, kind: Kind | None) -> Parsed:
        cells = narrowed(present(self.raw, MISSING, self.reading.na))
        self.guessed, kind = kind is None, kind or _find_kind(cells, self.name)
        if kind == "category":
            return Parsed(kind, pd.Series(self._categories(), dtype=object), self.warnings)
        read = {"number": self._numbers, "date": self._dates, "time": self._times}[kind]
        return Parsed(kind, pd.Series(read(cells)), self.warnings)

    def _cell(self, row: int) -> str:
        return shown(self.raw[row].as_py().strip())

    def _warn(self, topic: object, message: str) -> None:
        if self.survey.warned.setdefault((self.position, topic), self.lines[0]) == self.lines[0]:  # in one piece only
            self.warnings.append(f"Column {self.name}: {message}")

    def _refuse(self, row: int, fault: str) -> NoReturn:
        where = f"{self.source.name}, {self.source.unit} {self.lines[row]}"
        raise TableError(f"{where}: {self._cell(row)} in column {self.name} {fault}")

    def _check(self, cells: pa.Array, read: np.ndarray, what: str) -> None:
        strays = np.flatnonzero(_mask(cells.is_valid()) & ~read)
        if len(strays):
            row = int(strays[0])
            more = f", nor are {len(strays) - 1:,} more" if len(strays) > 1 else ""
            ways = f"Correct it, or pass --na {self._cell(row)} if it means missing"
            if self.guessed:
                ways += f", or --category {self.name} if the column holds categories"
            if self.lines[row] == 1 and self.reading.header is None and self.source.separator:
                ways += ", or --header if this line holds the names"
            self._refuse(row, f"is not {what}{more}. {ways}.")

    def _decimal(self, cells: pa.Array) -> str:
        plain = numbers.plain(cells) is not None
        numeric = cells if plain else only(cells, matching(cells, _NUMBER))
        marked = _mask(pc.or_(pc.match_substring(numeric, "."), pc.match_substring(numeric, ",")))
        if not marked.any() or (plain and not self.source.separator):
            return "."
        if self.reading.decimal:
            return self.reading.decimal
        point = self.survey.answer("point", self.position)
        if point is None and not (plain and self.source.separator != ";"):
            ways = "Name the decimal mark with --decimal . or --decimal ,"
            self._refuse(int(marked.argmax()), f"could have a decimal mark or a thousands mark. {ways}")
        return "," if point is False else "."

    def _numbers(self, cells: pa.Array) -> np.ndarray:
        if not self.guessed and 0 < count(matching(cells, "true|false")) == len(cells) - cells.null_count:
            return pc.cast(matching(cells, "true"), pa.float64()).to_numpy(zero_copy_only=False)  # as Python fits them
        cells, units = numbers.undressed(cells)
        decimal = self._decimal(cells)
        values = numbers.to_floats(cells, decimal)
        if units is not None and units.null_count < len(units):
            unit = pd.Series(units.drop_null().to_pylist()).mode().iloc[-1]
            values[_mask(pc.and_(pc.not_equal(units, unit), pc.not_equal(units, "")))] = np.nan
            if unit:
                self._warn("unit", f"read the numbers as written, without their {unit!r}.")
        other = count(matching(cells.filter(np.isnan(values)), number("," if decimal == "." else ".")))
        hint = f" with the decimal mark {decimal!r} (see --decimal)" if other and units is None else ""
        self._check(cells, np.isfinite(values), f"a finite number{hint}")
        for mark in self.reading.na:
            with suppress(ValueError):
                values[values == float(mark.replace(",", "."))] = np.nan
        for value in numbers.sentinels(values):
            rows, mark = np.flatnonzero(values == value), repr(value).removesuffix(".0")
            where = f"{len(rows):,} of {len(values):,} rows, from {self.source.unit} {self.lines[rows[0]]}"
            self._warn(value, f"{mark} ({where}) looks like a code for a missing value. If so, pass --na={mark}")
        return values

    def _dates(self, cells: pa.Array) -> np.ndarray:
        if 0 < count(matching(cells, dates.SERIAL)) == len(cells) - cells.null_count:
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
        if (short := _mask(matching(cells, dates.SHORT_YEAR))).any():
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
        cells = pc.utf8_normalize(present(coded.dictionary, NO_CATEGORY, self.reading.na), "NFC")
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


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def _find_kind(cells: pa.Array, name: str) -> Kind:
    """The kind of most cells, or of most distinct cells: a few words never make categories of measurements."""
    cells = cells.drop_null()
    digits = f"{COMPACT}|{dates.SERIAL}" if "date" in re.split("[^a-z]", name.lower()) else COMPACT
    if len(cells) and re.fullmatch(digits, cells[0].as_py()) and count(matching(cells, digits)) == len(cells):
        return "date"
    if numbers.plain(cells) is not None:
        return "number"
    masks: dict[Kind, pa.Array] = {
        "number": matching(numbers.undressed(cells)[0], _NUMBER),
        "date": matching(
            cells, rf"{DATE}|\d\d?[-. ]+\pL{{3,9}}[-. ]+\d{{4}}"
        ),  # a foreign month is a fault, no category
        "time": matching(cells, TIME),
    }
    kind = max(masks, key=lambda kind: count(masks[kind]))
    if 2 * count(masks[kind]) >= len(cells):
        return kind
    fitting = len(cells.filter(masks[kind]).unique())
    return kind if fitting >= 5 and 2 * fitting > len(cells.unique()) else "category"
