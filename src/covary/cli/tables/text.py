"""From bytes to rows of cells: the encoding, the separator, quotes and comment lines."""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO

import charset_normalizer

from covary.cli.tables.cells import Look, look, usual_width
from covary.cli.tables.options import MAX_LINE, limit, shown
from covary.errors import TableError

Row = tuple[int, list[str]]  # the line on which it starts, and its cells
COMMENT = "#\0"  # a comment line is the row [COMMENT, its text]
_NO_SEPARATOR = "\x1f"
_COMMENT = re.compile(r"\s*(#(\s|$|#+\s|#{2,}$|[-=]{2})|//\s|%(\s|$|%)|```)|sep=.\W*$")


def find_encoding(file: IO[bytes]) -> tuple[str, bool]:
    """The encoding, and whether it is a guess."""
    block = file.read(2**20)
    if block.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32", False
    if block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16", False
    even, odd = block[::2].count(0), block[1::2].count(0)
    if abs(even - odd) > len(block) / 4:
        return "utf-16-be" if even > odd else "utf-16-le", False
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        while block:
            decoder.decode(block)
            block = file.read(2**20)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        sample = b"\n".join(line for line in error.object.splitlines() if not line.isascii())[:20_000]
        # Detectors take a few accents for any code page at all, so they are asked only about other scripts.
        other = re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", sample)
        best = charset_normalizer.from_bytes(sample).best() if other else None
        return best.encoding if best else "cp1252", True
    return "utf-8", False


def read_lines(file: IO[str], name: str, most: float) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), "")):
        if len(line) > MAX_LINE or number > most:
            limit(name, number, most, "rows")
            limit(name, len(line), MAX_LINE, "characters in a line")
        yield line.lstrip("\ufeff")


def split(lines: Iterable[str], separator: str, name: str) -> Iterator[Row]:
    """The rows. The separator " " stands for any run of spaces and tabs."""
    numbered, spaced = enumerate(lines, 1), separator == " "

    def record(held: list[str]) -> Iterator[str]:
        """The line that is held, and as many more as its open quote draws in, which are then held too."""
        yield held[0]
        size = 0
        for _, line in numbered:
            held.append(line)
            size += len(line)
            limit(name, size, MAX_LINE, "characters in a row")
            yield line
        held.append("")  # the file ended inside the quote

    for number, line in numbered:
        if line[:1] in "#/%` \ts" and _COMMENT.match(line):  # the first test spares most lines the pattern
            yield number, [COMMENT, line.strip()]
        elif '"' not in line and spaced:
            yield number, line.partition(" # ")[0].split() or [""]
        elif '"' not in line:
            yield number, line.rstrip("\n").split(separator)
        else:
            held = [line.replace("\t", " ").strip() + "\n" if spaced else line]
            try:
                cells = next(csv.reader(record(held), delimiter=separator, skipinitialspace=True))
                if len(held) > 1:  # a stray quote must not swallow the rows after it
                    next(csv.reader(held, delimiter=separator, skipinitialspace=True, strict=True))
            except csv.Error:
                fault = f"a quote in {shown(line.strip())} is not closed, or its cell is too long"
                raise TableError(f"{name}, line {number}: {fault}. Close the quote or remove it.") from None
            yield number, cells


def find_separator(lines: Iterable[str], decimal: str | None) -> str:
    """The separator that gives rows of one length, with values in their cells, under a header of that length."""
    sample, size = list[str](), 0
    for line in lines:
        if not sample and (told := re.match(r'"?sep=([^"\r\n])', line)):
            return told[1]
        if line.strip() and not _COMMENT.match(line):
            sample.append(line)
            size += len(line)
        if len(sample) >= 200 or (size > 50_000 and len(sample) >= 5):
            break
    tried = {separator: _looks(sample, separator) for separator in "\t;|, "}
    scores = {_NO_SEPARATOR: 0.5} | {separator: _score(rows, separator) for separator, rows in tried.items()}
    best = max(scores, key=scores.__getitem__)
    # One column of 1,5 or of 3 May 2024 splits evenly too, but its name does not.
    if best in tried and len(sample) > 1 and all(look(line) != "word" for line in sample[1:]):
        return _NO_SEPARATOR if len(tried[best][0]) == 1 or best == decimal else best
    return best


def _looks(sample: list[str], separator: str) -> list[list[Look]]:
    rows: list[list[Look]] = []
    with suppress(TableError):  # the sample may end inside a quote
        rows.extend([look(cell) for cell in cells[:500]] for _, cells in split(sample, separator, ""))
    return rows


def _score(rows: list[list[Look]], separator: str) -> float:
    if (width := usual_width(rows)) == 1:
        return 0
    full = [row for row in rows if len(row) == width]
    even = len(full) / len(rows)
    values = sum(width - row.count("word") for row in full) / (width * len(full))
    named = any("value" not in row for row in full[:3])
    if separator != " ":
        return even + values / 2 + named / 4
    return even + values / 2 + named / 4 - 0.1 if values or even == 1 else 0  # any prose has spaces
