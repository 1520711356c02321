"""Text and workbooks as rows of cells, in which the table has yet to be found."""

import io
import json
import math
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from covary.cli.tables import text
from covary.cli.tables.files import File
from covary.cli.tables.options import MAX_WORKBOOK, Reading, limit
from covary.cli.tables.text import Row
from covary.errors import TableError

_DOCUMENT = re.compile(r'\W?\s*(<[!?]|<html|<table|%PDF|\[?\s*\{\s*")', re.I)


class Sheet(NamedTuple):
    name: str
    rows: Callable[[], Iterator[Row]]
    separator: str
    """Empty for a workbook."""
    notes: list[str]


def unit(separator: str) -> str:
    """What a message calls a place in the file."""
    return "line" if separator else "row"


def text_sheet(file: File, reading: Reading) -> Sheet:
    if file.limits.rows < math.inf:  # a quick pass, so that too large a table is refused before any of it is parsed
        with file.open() as stream:
            file.limit_length(sum(block.count(b"\n") for block in file.blocks(stream)) - 1)
    with file.open() as stream:
        encoding, guessed = (reading.encoding, False) if reading.encoding else text.find_encoding(stream)
    with io.TextIOWrapper(file.open(), encoding, errors="replace") as decoded:
        start = decoded.read(4096)
    binary = 50 * len(re.findall("[\x01-\x08\x0e-\x19]", start)) > len(start) or 2 * start.count("\0") > len(start)
    if binary or _DOCUMENT.match(start):
        raise TableError(f"{file.name} is not a table. Give CSV, TSV, columns of text, Excel or Parquet.")

    def lines() -> Iterator[str]:
        with io.TextIOWrapper(file.open(), encoding) as decoded:
            yield from text.read_lines(decoded, file.name, file.limits.rows)

    separator = reading.separator or text.find_separator(lines(), reading.decimal)
    notes = [f"Read the text as {encoding}; --encoding says otherwise."] if guessed else []
    return Sheet(file.name, lambda: text.split(lines(), separator, file.name), separator, notes)


def workbook_sheet(file: File, reading: Reading) -> Sheet:
    path, listing = file.unpacked(), file.scratch()
    limit(file.name, path.stat().st_size, MAX_WORKBOOK, "bytes in a workbook")
    wanted = [] if reading.sheet is None else [reading.sheet]
    command = [sys.executable, "-P", str(Path(__file__).with_name("workbook.py")), *wanted]
    try:
        with path.open("rb") as book, listing.open("wb") as out:
            subprocess.run(command, stdin=book, stdout=out, stderr=subprocess.DEVNULL, timeout=120, check=True)
    except subprocess.SubprocessError:
        fault = "is damaged, locked, too large, or another kind of archive"
        raise TableError(f"{file.name} cannot be read as a workbook: it {fault}. Save the table as CSV.") from None
    with listing.open() as lines:
        about = json.loads(lines.readline())
    if "fault" in about:
        raise TableError(f"{file.name} {about['fault']}")

    def rows() -> Iterator[Row]:
        with listing.open() as lines:
            lines.readline()
            yield from map(json.loads, lines)

    return Sheet(file.name, rows, "", about["notes"])
