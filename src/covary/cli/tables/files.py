"""A table's bytes, from a file or a pipe, gzipped or not."""

import bz2
import gzip
import lzma
import re
import shutil
import sys
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from covary._runtime.files import naming_write_errors
from covary.cli.tables.options import Limits, limit
from covary.errors import TableError

_PACKED: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}


class File:
    """A source that can be read from its start any number of times. "-" is standard input."""

    def __init__(self, source: str | Path, limits: Limits) -> None:
        self.limits = limits
        if str(source) == "-":
            self.name = "Standard input"
            self._path = self._copied(sys.stdin.buffer)
        else:
            self.name = str(source)
            with open(source, "rb") as stream:
                self._path = Path(source) if Path(source).is_file() else self._copied(stream)
        limit(self.name, self._path.stat().st_size, limits.bytes, "bytes")
        with self._path.open("rb") as stream:
            magic = stream.read(8)
        self._opener = next((opener for sign, opener in _PACKED.items() if re.match(sign, magic)), open)
        with self.faults(), self.open() as stream:
            magic = stream.read(8)
        self.is_workbook = magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))
        self.is_parquet = magic.startswith(b"PAR1") and not magic[4:].decode("latin-1").isprintable()

    def open(self) -> IO[bytes]:
        return self._opener(self._path, "rb")

    def unpacked(self) -> Path:
        """The path of an uncompressed copy, for the formats that need random access."""
        if self._opener is open:
            return self._path
        with self.open() as stream:
            return self._copied(stream)

    def blocks(self, stream: IO[bytes]) -> Iterator[bytes]:
        size = 0
        while block := stream.read(2**20):
            size += len(block)
            limit(self.name, size, self.limits.bytes, "bytes")
            yield block

    def limit_length(self, rows: int, columns: int = 1) -> None:
        limit(self.name, rows, self.limits.rows, "rows")
        limit(self.name, rows * columns, self.limits.cells, "cells")

    def scratch(self) -> Path:
        """A temporary name that lasts as long as this does: any piece may still ask for a survey of the whole."""
        folder = tempfile.mkdtemp(prefix="covary-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder, "table")

    def _copied(self, stream: IO[bytes]) -> Path:
        with naming_write_errors(path := self.scratch()), path.open("wb") as copy:
            copy.writelines(self.blocks(stream))
        return path

    @contextmanager
    def faults(self) -> Iterator[None]:
        """Reword the errors of the decoding libraries for the user."""
        try:
            yield
        except TableError:
            raise
        except UnicodeError:
            raise TableError(f"{self.name} has text that cannot be decoded. Name its --encoding.") from None
        except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error, pa.ArrowException) as error:
            if getattr(error, "filename", None):  # the system's fault, such as a full disk, and not the table's
                raise
            raise TableError(f"{self.name} is damaged or cut short ({str(error).strip()[:200]}).") from None
