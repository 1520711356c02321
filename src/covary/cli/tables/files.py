"""From a file or a pipe to lines of text, rows of a workbook, or typed columns of Parquet."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import pandas as pd
import pyarrow as pa
from xopen import xopen

from covary._runtime.extras import require
from covary._runtime.files import naming_write_errors
from covary.cli.tables import options
from covary.cli.tables.options import MAX_LINE, MAX_WORKBOOK, Limits, limit
from covary.errors import TableError

Row = tuple[int, list[str]]  # the line on which it starts, and its cells
# With every code page to choose from, half of all cp1252 files are misread. The earlier one wins a tie.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252", "utf_16_le", "utf_16_be", "gbk", "cp932", "cp1251"]


class File:
    """A source that can be read from its start any number of times. "-" is standard input."""

    def __init__(self, source: str | Path, limits: Limits) -> None:
        self.limits, self.name = limits, "Standard input" if str(source) == "-" else str(source)
        if str(source) == "-":
            self._path = self._copied(sys.stdin.buffer)
        else:
            with open(source, "rb") as stream:
                self._path = Path(source) if Path(source).is_file() else self._copied(stream)
        limit(self.name, self._path.stat().st_size, limits.bytes, "bytes")
        with self._open() as stream:
            magic = stream.read(8)
        self.is_workbook = magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))
        self.is_parquet = magic.startswith(b"PAR1") and not magic[4:].decode("latin-1").isprintable()
        with self._path.open("rb") as raw, self._open() as stream:
            if (self.is_workbook or self.is_parquet) and raw.read(8) != magic:  # these need random access
                self._path = self._copied(stream)

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        """Decompressed. xopen is not told the name, so that it goes by the content."""
        flags = os.O_RDONLY | getattr(os, "O_BINARY", 0)
        with open(os.open(self._path, flags), "rb") as raw, self._faults(), xopen(raw, "rb", threads=0) as stream:
            yield stream

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise TableError(f"{self.name} has text that cannot be decoded. Name its --encoding.") from None
        except Exception as error:  # each decompressor has errors of its own
            if isinstance(error, TableError | MemoryError) or getattr(error, "filename", None):  # such as a full disk
                raise
            raise TableError(f"{self.name} is damaged or cut short ({str(error).strip()[:200]}).") from None

    def blocks(self, stream: IO[bytes]) -> Iterator[bytes]:
        size = 0
        while block := stream.read(2**16):
            limit(self.name, size := size + len(block), self.limits.bytes, "bytes")
            yield block

    def _scratch(self) -> Path:
        """A temporary name that lasts as long as this does: any piece may still ask about the whole."""
        folder = tempfile.mkdtemp(prefix="covary-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder, "table")

    def _copied(self, stream: IO[bytes]) -> Path:
        with naming_write_errors(path := self._scratch()), path.open("wb") as copy:
            copy.writelines(self.blocks(stream))
        return path

    def scan(self) -> bytes:
        """The first block with a byte beyond ASCII, or else the first. This quick pass also refuses too many rows."""
        sample, rows = b"", -1
        with self._open() as stream:
            for block in self.blocks(stream):
                limit(self.name, rows := rows + block.count(b"\n"), self.limits.rows, "rows")
                if not sample or (sample.isascii() and not block.isascii()):
                    sample = block
                    while sample[-1] > 127 and len(sample) < 2**17 and (more := stream.read(4)):
                        sample += more  # to end between two characters
        return sample

    def lines(self, encoding: str) -> Iterator[str]:
        with self._open() as stream, io.TextIOWrapper(stream, encoding) as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), "")):
                if len(line) > MAX_LINE or number > self.limits.rows:
                    limit(self.name, number, self.limits.rows, "rows")
                    limit(self.name, len(line), MAX_LINE, "characters in a line")
                yield line.lstrip("\ufeff")

    def workbook(self, sheet: str | None) -> tuple[Path, list[str]]:
        """A file with the rows of the sheet for `listed_rows`, and notes."""
        limit(self.name, self._path.stat().st_size, MAX_WORKBOOK, "bytes in a workbook")
        command = [sys.executable, "-P", str(Path(__file__).with_name("workbook.py")), sheet or ""]
        try:
            with self._path.open("rb") as book, (listing := self._scratch()).open("wb") as out:
                subprocess.run(command, stdin=book, stdout=out, stderr=subprocess.DEVNULL, timeout=120, check=True)
        except subprocess.SubprocessError:
            fault = "is damaged, locked, too large, or another kind of archive"
            raise TableError(f"{self.name} cannot be read as a workbook: it {fault}. Save the table as CSV.") from None
        with listing.open() as lines:
            about = json.loads(lines.readline())
        if "fault" in about:
            raise TableError(f"{self.name} {about['fault']}")
        return listing, about["notes"]

    def parquet_shape(self) -> tuple[list[str], int]:
        """The header, and the number of rows."""
        with self._faults(), parquet().ParquetFile(self._path) as file:
            return [re.sub(r"^__index_level_\d+__$", "", n) for n in file.schema_arrow.names], file.metadata.num_rows

    def parquet_batches(self) -> Iterator[list[pa.Array]]:
        with self._faults(), parquet().ParquetFile(self._path, buffer_size=2**16, pre_buffer=False) as file:
            described = (file.schema_arrow.pandas_metadata or {}).get("columns", [])
            periods = {each["field_name"]: each["numpy_type"] for each in described if "period[" in each["numpy_type"]}
            rows = min(options.PIECE_ROWS, options.PIECE_BYTES // (16 * len(file.schema_arrow) + 1))
            for batch in file.iter_batches(rows, use_threads=False):
                batch.validate(full=True)
                if len(batch) and batch.num_columns:
                    yield list(map(_plain_type, batch.columns, map(periods.get, batch.schema.names)))


def parquet() -> Any:
    return require("pyarrow.parquet", "cli", "Parquet")  # slow to import


def _plain_type(column: pa.Array, period: str | None) -> pa.Array:
    """A pandas period as its start, and a duration in seconds, as the estimators take them."""
    if period:
        return pa.array(pd.api.types.pandas_dtype(period).__from_arrow__(column).to_timestamp())
    if pa.types.is_duration(column.type):
        return pa.array(column.to_pandas().dt.total_seconds())
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def listed_rows(listing: Path) -> Iterator[Row]:
    with listing.open() as lines:
        lines.readline()
        yield from map(json.loads, lines)


def find_encoding(sample: bytes, name: str) -> str:
    steps = len(sample) // 513 or 1  # all of it, in stretches so short that a few letters count among the digits
    shortlist = (
        _ENCODINGS if re.search(rb"[\x80-\xff].?[\x80-\xff]", sample) else _ENCODINGS[:-3]
    )  # a lone £ is no word
    matches = charset_normalizer.from_bytes(sample, steps, chunk_size=512, threshold=1, cp_isolation=shortlist)
    # Its own ranking favors two-byte encodings, and so takes °C for a Chinese character.
    ranked = [(m.encoding != "utf_8", m.chaos, _ENCODINGS.index(e)) for m in matches for e in m.could_be_from_charset]
    if not ranked:
        raise TableError(f"{name} is not a table in a known encoding. If it is text, name its --encoding.")
    return _ENCODINGS[min(ranked)[2]]
