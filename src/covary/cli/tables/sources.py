"""A file of any format as named columns of text, in pieces."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covary.cli.tables import parquet
from covary.cli.tables.files import File
from covary.cli.tables.header import find_layout
from covary.cli.tables.names import distinct, tidy
from covary.cli.tables.options import MAX_CELL, MAX_COLUMNS, Reading, limit, shown
from covary.cli.tables.pieces import Piece, gather
from covary.cli.tables.sheets import text_sheet, workbook_sheet
from covary.errors import TableError


class Source:
    """An open table. ``separator`` is empty for binary formats, and ``header`` has empty strings for missing names."""

    _pieces: Callable[[], Iterator[Piece]]

    def __init__(self, file: File, reading: Reading, expected: Collection[str] = ()) -> None:
        self._file, self.name, self.reading = file, file.name, reading
        self.separator, self.notes = "", list[str]()
        if reading.sheet is not None and not file.is_workbook:
            raise TableError(f"{self.name} is not a workbook, so it has no sheets. Leave out --sheet.")
        with file.faults():
            header = self._open_parquet() if file.is_parquet else self._open_sheet(expected)
        limit(self.name, len(header), MAX_COLUMNS, "columns")
        limit(self.name, max(map(len, header), default=0), MAX_CELL, "characters in a cell")
        self.header = [tidy(name) for name in header]
        given = [name or f"column_{position}" for position, name in enumerate(self.header, 1)]
        self.names = distinct(given)
        if repeats := [shown(new) for old, new in zip(given, self.names, strict=True) if old != new]:
            self.notes.append(f"Renamed repeated columns to {', '.join(repeats[:10])}.")

    def _open_parquet(self) -> list[str]:
        path = self._file.unpacked()
        header, rows = parquet.describe(path)
        self._file.limit_length(rows, len(header))
        self._pieces = partial(parquet.pieces, path)
        return header

    def _open_sheet(self, expected: Collection[str]) -> list[str]:
        sheet = (workbook_sheet if self._file.is_workbook else text_sheet)(self._file, self.reading)
        layout = find_layout(sheet, self.reading.header, expected)
        self._pieces, self.separator, self.notes = partial(gather, sheet, layout), sheet.separator, sheet.notes
        if not layout.header and self.reading.header is None:
            self.notes.append("Found no header, so the columns are column_1, column_2, ...; --header says otherwise.")
        return (layout.header + [""] * layout.width)[: layout.width]

    def pieces(self) -> Iterator[Piece]:
        """The rows in pieces. There is at least one, since an empty batch in a pipeline still has columns."""
        rows = size = 0
        with self._file.faults():
            for piece in self._pieces():
                if not rows:
                    piece.notes[:0] = self.notes
                rows += len(piece.lines)
                size += sum(column.nbytes - 8 * len(column) for column in piece.columns)  # less Arrow's offsets
                self._file.limit_length(rows, len(self.names))
                limit(self.name, size, self._file.limits.bytes, "bytes")
                longest = max(pc.max(pc.utf8_length(column)).as_py() for column in piece.columns)
                limit(self.name, longest, MAX_CELL, "characters in a cell")
                yield piece
        if not rows:
            yield Piece([pa.array([], pa.large_string())] * len(self.names), np.arange(0), self.notes)
