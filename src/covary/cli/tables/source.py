"""A file of any format as named columns, in pieces of bounded size."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covary.cli.tables import options
from covary.cli.tables.cells import MISSING, as_text, distinct, matching, tidy
from covary.cli.tables.dates import ORDERS
from covary.cli.tables.files import File, Row, find_encoding, listed_rows
from covary.cli.tables.layout import COMMENT, Layout, find_separator, split
from covary.cli.tables.numbers import number
from covary.cli.tables.options import MAX_CELL, MAX_COLUMNS, Reading, limit, shown
from covary.errors import TableError

Question = Literal["point", "dayfirst", "codes"]
_SIGNS = "[-+(<>=≤≥~$€£¥₹\u2212 ]*"
# For each question, three patterns: cells consistent with yes, cells consistent with no, and the cells that vote.
# "codes" asks whether a column holds two-letter codes such as EU, in which case NA is one too, and not missing.
_VOTES = {
    "point": [*(rf"{_SIGNS}(?:{number(mark)})(?:[^\d.,]\D*)?" for mark in ".,"), r".*\d.*"],
    "dayfirst": [*ORDERS, r"\d\d?[-/.]\d\d?[-/.].*"],
    "codes": ["(?-i:[A-Z]{2})", "(?-i:.|...+|.*[^A-Z].*)", ".+"],
}


class Piece(NamedTuple):
    columns: list[pa.Array]
    """Of text, or from Parquet of any type."""
    lines: np.ndarray
    notes: list[str]


class Source:
    """An open table. ``separator`` is empty for binary formats, and ``header`` has empty strings for missing names."""

    _rows: Callable[[], Iterator[Row]]

    def __init__(self, file: File, reading: Reading, expected: Collection[str] = ()) -> None:
        self._file, self.name, self.reading = file, file.name, reading
        self.separator, self.unit, self.notes = "", "row", list[str]()
        self.marks = pa.array([mark.strip().encode(errors="replace") for mark in reading.na], pa.large_string())
        self.warned: dict[tuple[int, object], int] = {}
        """For a column and a topic, the first line of the piece that warns of it."""
        self._answers: dict[Question, tuple[dict[int, bool], Iterator[Piece]]] = {}
        self._whole: Piece | None = None
        if reading.sheet is not None and not file.is_workbook:
            raise TableError(f"{self.name} is not a workbook, so it has no sheets. Leave out --sheet.")
        header, rows = file.parquet_shape() if file.is_parquet else (self._open_sheet(expected), 0)
        limit(self.name, len(header), MAX_COLUMNS, "columns")
        limit(self.name, max(map(len, header), default=0), MAX_CELL, "characters in a cell")
        self.header = [tidy(name) for name in header]
        self._limit_length(rows)
        given = [name or f"column_{position}" for position, name in enumerate(self.header, 1)]
        self.names = distinct(given)
        if repeats := [shown(new) for old, new in zip(given, self.names, strict=True) if old != new]:
            self.notes.append(f"Renamed repeated columns to {', '.join(repeats[:10])}.")

    def _open_sheet(self, expected: Collection[str]) -> list[str]:
        file, reading = self._file, self.reading
        if file.is_workbook:
            listing, self.notes = file.workbook(reading.sheet)
            self._rows = partial(listed_rows, listing)
        else:
            sample = file.scan()
            encoding = reading.encoding or find_encoding(sample, self.name)
            if not (reading.encoding or encoding.startswith(("ascii", "utf"))):
                self.notes.append(f"Read the text as {encoding}; --encoding says otherwise.")
            found, padded = find_separator(file.lines(encoding), reading.decimal, self.name)
            self.separator, self.unit = reading.separator or found, "line"
            self._rows = lambda: split(file.lines(encoding), reading.separator or found, file.name, padded)
        self._layout = layout = Layout(self.name, self._rows(), self.separator, reading.header, expected)
        if not layout.names and reading.header is None:
            self.notes.append("Found no header, so the columns are column_1, column_2, ...; --header says otherwise.")
        return (layout.names + [""] * layout.width)[: layout.width]

    def _limit_length(self, rows: int) -> None:
        limit(self.name, rows, self._file.limits.rows, "rows")
        limit(self.name, rows * len(self.header), self._file.limits.cells, "cells")

    def pieces(self) -> Iterator[Piece]:
        """The rows in pieces. There is at least one, since an empty batch in a pipeline still has columns."""
        rows = size = 0
        for columns, lines, notes in self._batches() if self._file.is_parquet else self._gathered():
            texts = [column for column in columns if column.type in (pa.string(), pa.large_string())]
            size += sum(pc.sum(pc.binary_length(column)).as_py() or 0 for column in texts)
            longest = max((pc.max(pc.utf8_length(column)).as_py() or 0 for column in texts), default=0)
            self._limit_length(rows + len(lines))
            limit(self.name, size, self._file.limits.bytes, "bytes")
            limit(self.name, longest, MAX_CELL, "characters in a cell")
            yield Piece(columns, lines, self.notes * (not rows) + notes)
            rows += len(lines)
        if not rows:
            yield Piece([pa.array([], pa.large_string())] * len(self.names), np.arange(0), self.notes)

    def _batches(self) -> Iterator[Piece]:
        done = 0
        for columns in self._file.parquet_batches():
            yield Piece(columns, done + 1 + np.arange(len(columns[0])), [])
            done += len(columns[0])

    def _gathered(self) -> Iterator[Piece]:
        counts, firsts, width = Counter[str](), dict[str, Row](), len(self.names)

        def note(what: str, line: int, cells: list[str]) -> None:
            counts[what] += 1
            firsts.setdefault(what, (line, cells))

        def finished() -> Piece:
            notes, flat = [], pa.array(cells, pa.large_string())
            for what, (line, row) in sorted(firsts.items(), key=lambda item: item[1]):
                content = " ".join(cell for cell in row if cell != COMMENT).strip()
                many = f"{counts[what]:,} {self.unit}s, from " * (counts.pop(what) > 1)
                notes.append(f"{what}: {many}{self.unit} {line}" + (f" ({shown(content)})." if content else "."))
            firsts.clear()
            return Piece([flat.take(np.arange(j, len(flat), width)) for j in range(width)], np.array(lines), notes)

        # A list for each row would keep the garbage collector busier than the parser.
        cells, lines, size = list[str](), list[int](), 0
        for line, row in self._layout.data(self._rows(), note):
            if size > options.PIECE_BYTES or len(lines) >= options.PIECE_ROWS:
                yield finished()
                cells, lines, size = [], [], 0
            cells += row
            lines.append(line)
            size += len("".join(row)) + 8 * width
        if lines:
            yield finished()

    def whole(self) -> Piece:
        columns, lines, notes = zip(*self.pieces(), strict=True)
        joined = [pa.chunked_array(parts).combine_chunks() for parts in zip(*columns, strict=True)]
        self._whole = Piece(joined, np.concatenate(lines), [note for each in notes for note in each])
        return self._whole

    def answer(self, question: Question, column: int) -> bool | None:
        """What the column's cells say, or else what the others agree on. It reads ahead, so that all pieces agree."""
        answers, ahead = self._answers.setdefault(question, ({}, iter([self._whole]) if self._whole else self.pieces()))
        while column not in answers and (piece := next(ahead, None)):
            for other in set(range(len(self.names))) - set(answers):
                cells = pc.utf8_trim_whitespace(as_text(piece.columns[other]))
                present = ~matching(cells, MISSING) & ~np.asarray(pc.is_in(cells, self.marks))
                yes, no, asked = (matching(cells, pattern) & present for pattern in _VOTES[question])
                if (yes != no).any() and 2 * (yes | no).sum() >= asked.sum():
                    answers[other] = bool(yes.sum() >= no.sum())
        others = set(answers.values())
        return answers.get(column, others.pop() if len(others) == 1 and question != "codes" else None)
