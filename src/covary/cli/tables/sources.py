"""Files of any format, as pieces of text columns. A source can be read from its start any number of times."""

import bz2
import gzip
import io
import json
import lzma
import re
import shutil
import subprocess
import sys
import tempfile
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from covary._files import naming
from covary.cli.tables import options, text
from covary.cli.tables.layout import distinct, find_layout, tidy
from covary.cli.tables.options import Reading, limit, shown
from covary.cli.tables.pieces import PIECE_ROWS, PIECE_SIZE, Piece, gather
from covary.cli.tables.text import Row
from covary.errors import TableError

_PACKED: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Source:
    """A table's names and rows. `separator` is empty for the formats that store numbers as numbers."""

    def __init__(self, source: str | Path, reading: Reading, known: Collection[str] | None) -> None:
        self.name = "Standard input" if str(source) == "-" else str(source)
        self.reading, self._whole = reading, known is None
        self.unit, self.separator, self.notes = "row", "", list[str]()
        self._rows: Callable[[], Iterator[Row]] | None = None
        with ExitStack() as opened:
            file = sys.stdin.buffer if str(source) == "-" else opened.enter_context(open(source, "rb"))
            self._path = Path(source) if str(source) != "-" and Path(source).is_file() else self._spool(file)
        with self._faults():
            header = self._start(known or ())
        limit(self.name, len(header), options.MAX_COLUMNS, "columns")
        limit(self.name, max(map(len, header), default=0), options.MAX_CELL, "characters in a cell")
        self.header = [tidy(name) for name in header]
        given = [name or f"column_{position}" for position, name in enumerate(self.header, 1)]
        self.names = distinct(given)
        if repeats := [shown(new) for old, new in zip(given, self.names, strict=True) if old != new]:
            self.notes.append(f"Renamed repeated columns to {', '.join(repeats[:10])}.")

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except TableError:
            raise
        except UnicodeError:
            raise TableError(f"{self.name} has text that cannot be decoded. Name its --encoding.") from None
        except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error, pa.ArrowException) as error:
            raise TableError(f"{self.name} is damaged or cut short ({str(error).strip()[:200]}).") from None

    def _blocks(self, file: IO[bytes]) -> Iterator[bytes]:
        size = 0
        while block := file.read(2**20):
            size += len(block) * self._whole
            limit(self.name, size, options.MAX_BYTES, "bytes")
            yield block

    def _scratch(self) -> Path:
        folder = tempfile.mkdtemp(prefix="covary-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)  # any piece may still ask for a survey
        return Path(folder, "table")

    def _spool(self, file: IO[bytes]) -> Path:
        with naming(path := self._scratch()), path.open("wb") as copy:
            copy.writelines(self._blocks(file))
        return path

    def _start(self, known: Collection[str]) -> list[str]:
        """Find the format and the layout, and give the header's cells."""
        limit(self.name, self._path.stat().st_size * self._whole, options.MAX_BYTES, "bytes")
        with self._path.open("rb") as raw:
            magic = raw.read(8)
        unpack: Any = next((opener for sign, opener in _PACKED.items() if re.match(sign, magic)), open)
        self._open: Callable[[], IO[bytes]] = partial(unpack, self._path, "rb")
        with self._open() as file:
            magic = file.read(8)
            file.seek(0)
            parquet = magic.startswith(b"PAR1") and not magic[4:].decode("latin-1").isprintable()
            if unpack is not open and (parquet or magic.startswith(_WORKBOOKS)):
                self._path = self._spool(file)
        if magic.startswith(_WORKBOOKS):
            self._start_workbook()
        elif self.reading.sheet is not None:
            raise TableError(f"{self.name} is not a workbook, so it has no sheets. Leave out --sheet.")
        elif parquet:
            with pq.ParquetFile(self._path) as stored:
                self._limit(stored.metadata.num_rows, len(stored.schema_arrow))
                return [re.sub(r"^__index_level_\d+__$", "", name) for name in stored.schema_arrow.names]
        else:
            self._start_text()
        assert self._rows is not None
        self._layout = find_layout(self._rows(), self.name, self.separator, self.reading.header, known)
        if not self._layout.header and self.reading.header is None:
            self.notes.append("Found no header, so the columns are column_1, column_2, ...; --header says otherwise.")
        return (self._layout.header + [""] * self._layout.width)[: self._layout.width]

    def _start_workbook(self) -> None:
        limit(self.name, self._path.stat().st_size, options.MAX_WORKBOOK, "bytes in a workbook")
        sheet = [] if self.reading.sheet is None else [self.reading.sheet]
        command, listing = [sys.executable, "-P", str(Path(__file__).with_name("workbook.py")), *sheet], self._scratch()
        try:
            with self._path.open("rb") as book, listing.open("wb") as out:
                subprocess.run(command, stdin=book, stdout=out, stderr=subprocess.DEVNULL, timeout=120, check=True)
        except subprocess.SubprocessError:
            fault = "is damaged, locked, too large, or another kind of archive"
            raise TableError(f"{self.name} cannot be read as a workbook: it {fault}. Save the table as CSV.") from None
        with listing.open() as file:
            about = json.loads(file.readline())
        if "fault" in about:
            raise TableError(f"{self.name} {about['fault']}")

        def rows() -> Iterator[Row]:
            with listing.open() as file:
                file.readline()
                yield from map(json.loads, file)

        self._rows, self.notes = rows, about["notes"]

    def _start_text(self) -> None:
        if self._whole:  # a quick pass, so that too large a table is refused before any of it is parsed
            with self._open() as file:
                self._limit(sum(block.count(b"\n") for block in self._blocks(file)) - 1, 1)
        with self._open() as file:
            encoding, guessed = (self.reading.encoding, False) if self.reading.encoding else text.find_encoding(file)
        if guessed:
            self.notes.append(f"Read the text as {encoding}; --encoding says otherwise.")
        with io.TextIOWrapper(self._open(), encoding, errors="replace") as decoded:
            start = decoded.read(4096)
        binary = 50 * len(re.findall("[\x01-\x08\x0e-\x19]", start)) > len(start) or 2 * start.count("\0") > len(start)
        if binary or re.match(r'\W?\s*(<[!?]|<html|<table|%PDF|\[?\s*\{\s*")', start, re.I):
            raise TableError(f"{self.name} is not a table. Give CSV, TSV, columns of text, Excel or Parquet.")

        def lines() -> Iterator[str]:
            with io.TextIOWrapper(self._open(), encoding) as file:
                yield from text.read_lines(file, self.name, options.MAX_ROWS if self._whole else sys.maxsize)

        self.unit, self.separator = "line", self.reading.separator or text.find_separator(lines(), self.reading.decimal)
        self._rows = lambda: text.split(lines(), self.separator, self.name)

    def _limit(self, rows: int, columns: int) -> None:
        limit(self.name, rows * self._whole, options.MAX_ROWS, "rows")
        limit(self.name, rows * columns * self._whole, options.MAX_CELLS, "cells")

    def pieces(self) -> Iterator[Piece]:
        rows = size = 0
        with self._faults():
            if self._rows is None:
                pieces = self._parquet()
            else:
                pieces = gather(self._rows(), self._layout, self.name, self.unit, self.separator)
            for piece in pieces:
                piece.notes[:0] = [] if rows else self.notes
                rows, size = rows + len(piece.lines), size + sum(column.nbytes for column in piece.columns)
                self._limit(rows, len(self.names))
                limit(self.name, (size - 8 * rows * len(self.names)) * self._whole, options.MAX_BYTES, "bytes")
                longest = max(pc.max(pc.utf8_length(column)).as_py() for column in piece.columns)
                limit(self.name, longest, options.MAX_CELL, "characters in a cell")
                yield piece
        if not rows and (self._whole or not self.names):
            raise TableError(f"{self.name} has no rows of data. If its only line is data, pass --no-header.")
        if not rows:  # an empty batch in a pipeline still has columns
            yield Piece([pa.array([], pa.large_string())] * len(self.names), np.arange(0), self.notes)

    def _parquet(self) -> Iterator[Piece]:
        def as_text(column: pa.Array) -> pa.Array:
            column.validate(full=True)
            try:
                return pc.cast(column, pa.large_string()).fill_null("")
            except pa.ArrowException:  # lists and raw bytes, which can still be passed through or ignored
                return pa.array(["" if cell is None else str(cell) for cell in column.to_pylist()], pa.large_string())

        done, rows = 0, min(PIECE_ROWS, PIECE_SIZE // (16 * len(self.names) + 1))
        with pq.ParquetFile(self._path, buffer_size=2**16, pre_buffer=False) as stored:
            for batch in stored.iter_batches(rows, use_threads=False):
                if len(batch) and batch.num_columns:
                    yield Piece(list(map(as_text, batch.columns)), done + 1 + np.arange(len(batch)), [])
                done += len(batch)
