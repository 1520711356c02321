"""Writing predictions beside the rows that they belong to."""

import csv
import gzip
import math
import re
import sys
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, Self

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from covary._runtime.extras import require
from covary._runtime.files import FileKind, atomic_write, require_replaceable
from covary.cli.tables.cells import as_text, distinct, key, matching
from covary.cli.tables.files import parquet
from covary.cli.tables.numbers import ANY_NUMBER
from covary.errors import TableError

_Z95 = 1.959963984540054
_FORMATS = {"": "csv", ".csv": "csv", ".txt": "csv", ".tsv": "tsv", ".tab": "tsv", ".xlsx": "xlsx"}
_FORMATS |= {".parquet": "parquet", ".pq": "parquet"}
_TEXT = pa.large_string()
_NUMBER = rf" *(?:{ANY_NUMBER}|-[$€£][\d.,]+) ?[%€]? *"
# How a header of predictions ends, with a line for each name, any of which may have been numbered.
_ADDED = r"\n((.*_)?mean#\n(.*_)?std#\n(.*_)?lower#\n(.*_)?upper#|predicted#(\nprobability_.*){2,})\Z"
_AUTHOR = b"<cp:lastModifiedBy>covary predict<"


def output_format(path: Path | None) -> str:
    """The format that this name asks for. Raises a `TableError` for an ending that covary does not write."""
    name = path.name.lower() if path else ""
    if (found := _FORMATS.get(Path(name.removesuffix(".gz")).suffix)) is None or name.endswith(".xlsx.gz"):
        raise TableError(f"Cannot write {path}: the formats are .csv, .tsv, .csv.gz, .parquet and .xlsx.")
    return found


def _cells(column: pa.Array) -> list[str]:
    """CSV cells, in which nothing can be taken for a formula, a comment, or the separator of any locale."""
    cells = as_text(column).to_pylist()
    if column.type == _TEXT:
        for i in (matching(column, r"(?s)(?:[\t\r]|\s*[-=+@]).*") & ~matching(column, _NUMBER)).nonzero()[0]:
            cells[i] = "'" + cells[i]
        for i in matching(column, r'(?s).*[",;\t\r\n].*|\s*(?:[#%`]|//|sep=).*').nonzero()[0]:
            cells[i] = '"' + cells[i].replace('"', '""') + '"'
    return cells


def _array(column: pd.Series) -> pa.Array:
    """With a type that is the same in every piece, even in one that has only missing cells."""
    if column.dtype.kind not in "fiub":
        return pa.chunked_array([pa.array(column.astype("string"), _TEXT)]).combine_chunks()
    return pa.array(column.to_numpy(), from_pandas=True)


def _sheet_cells(column: pa.Array) -> list[Any]:
    """Text becomes numbers only where nothing is lost or guessed: not 007, 16 digits, or 1.234 throughout."""
    if column.type == _TEXT:
        plain = matching(column, r"|-?(?:0|[1-9]\d{0,14})(?:\.\d+)?").all()
        if plain and (matching(column, r"|-?\d+").all() or not matching(column, r"|-?\d+|-?[1-9]\d?\d?\.\d{3}").all()):
            column = pc.cast(pc.if_else(pc.equal(column, ""), None, column), pa.float64())
    return column.to_pylist()


def _is_interval(*cells: Any) -> bool:
    """Whether a mean, a deviation and two bounds are a normal 95% interval to the last digits, or are missing."""
    mean, std, lower, upper = (math.nan if cell in ("", None) else float(cell) for cell in cells)
    return math.isnan(mean) or abs(upper - lower - 2 * _Z95 * std) <= 1e-6 * std + 3e-7 * abs(mean)


class TableWriter:
    """Writes the format that `output_format` gives, or to standard output for None, if the whole block succeeds."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._format = path, output_format(path)
        self._packed = path is not None and path.name.lower().endswith(".gz")
        self._separator, self._names, self._rows = "\t" if self._format == "tsv" else ",", list[str](), 0
        self._kind = FileKind("an earlier table of predictions with these columns", self._holds_predictions)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._file: Any = None
            if self._path is not None:
                device = self._path.is_char_device() or self._path.is_fifo()  # /dev/null is not ours to replace
                draft = self._path if device else stack.enter_context(atomic_write(self._path, self._kind))
                self._file = stack.enter_context(draft.open("wb"))
            if self._packed:
                self._file = stack.enter_context(gzip.GzipFile("", "wb", 6, self._file, mtime=0))
            if self._format == "xlsx":
                settings = {"constant_memory": True, "nan_inf_to_errors": True}
                book = stack.enter_context(require("xlsxwriter", "cli", "Writing .xlsx").Workbook(self._file, settings))
                book.set_properties({"author": "covary predict"})
                self._sheet = book.add_worksheet("Predictions")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    def _holds_predictions(self, path: Path) -> bool:
        """Whether a file is in this writer's format, and its last columns are those that `covary predict` adds."""
        if self._format == "xlsx":  # one that was saved again may hold the user's own work
            with zipfile.ZipFile(path) as book:
                return _AUTHOR in book.read("docProps/core.xml")
        with gzip.open(path) if self._packed else path.open("rb") as file:
            if self._format == "parquet":
                names = (stored := parquet().ParquetFile(file)).schema_arrow.names
                rows = [[*row.values()] for batch in islice(stored.iter_batches(20), 1) for row in batch.to_pylist()]
            else:
                names, *rows = islice(csv.reader(map(bytes.decode, file), delimiter=self._separator), 20)
        if re.search(_ADDED.replace("#", r"(_\d+)?"), "\n".join(map(key, names))) is None:
            return False
        # A summary may have the same headings. It is rounded, or its other columns are not those now being written.
        same = not self._names or list(map(key, names)) == list(map(key, self._names))
        again = same and any(len(str(row[-3])) > 10 for row in rows)
        return again or "probability_" in key(names[-1]) or all(_is_interval(*row[-4:]) for row in rows)

    def write(self, text: pd.DataFrame, added: pd.DataFrame) -> None:
        """More rows: the user's cells, and then the added columns, which get _2 where the user's have their names."""
        columns = [_array(column) for frame in (text, added) for _, column in frame.items()]
        if first := not self._names:
            keys = distinct(map(key, [*text, *added]))[text.shape[1] :]
            self._names = [*text, *(name + new.removeprefix(key(name)) for name, new in zip(added, keys, strict=True))]
            if self._path is not None and self._path.is_file():
                require_replaceable(self._path, self._kind)
        if self._format == "parquet":
            table = pa.table(columns, names=self._names)
            if first:
                self._parquet = self._stack.enter_context(parquet().ParquetWriter(self._file, table.schema))
            self._parquet.write_table(table.cast(self._parquet.schema))
        elif self._format == "xlsx":
            for row in [self._names] * first + list(zip(*map(_sheet_cells, columns), strict=True)):
                self._add_to_sheet(row)
        else:
            rows = [_cells(pa.array(self._names, _TEXT))] * first + list(zip(*map(_cells, columns), strict=True))
            content = "".join(self._separator.join(row) + "\n" for row in rows)
            if file := self._file or getattr(sys.stdout, "buffer", None):  # UTF-8, whatever the locale
                file.write(content.encode())
                file.flush()
            else:
                sys.stdout.write(content)

    def _add_to_sheet(self, row: Sequence[Any]) -> None:
        for j, cell in enumerate(row):
            if not isinstance(cell, str):
                failed = cell is not None and self._sheet.write(self._rows, j, cell)
            elif cell.startswith("<r>"):  # XlsxWriter would take it for its own XML
                failed = self._sheet.write_rich_string(self._rows, j, cell[:1], cell[1:2], cell[2:])
            else:
                failed = bool(cell) and self._sheet.write_string(self._rows, j, cell)
            if failed:
                limits = "1,048,576 rows, and 32,767 characters in a cell"
                raise TableError(f"Cannot write {self._path}: a sheet holds at most {limits}. Write .csv or .parquet.")
        self._rows += 1
