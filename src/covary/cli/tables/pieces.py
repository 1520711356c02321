"""Gathering the rows of data into pieces of bounded size, with a note of every other row."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa

from covary.cli.tables.layout import Layout
from covary.cli.tables.options import shown
from covary.cli.tables.text import COMMENT, Row
from covary.errors import TableError

PIECE_ROWS, PIECE_SIZE = 50_000, 2**23
_FOOTER = 30  # rows held back from each piece, in case they are the last


@dataclass
class Piece:
    columns: list[pa.Array]
    lines: np.ndarray
    notes: list[str]


class _Remarks:
    """Notes on lines, one for all the lines of a sort."""

    def __init__(self, unit: str) -> None:
        self.unit, self.counts, self.firsts = unit, Counter[str](), dict[str, tuple[int, str]]()

    def add(self, what: str, line: int, cells: list[str]) -> None:
        self.counts[what] += 1
        if what not in self.firsts:
            self.firsts[what] = line, " ".join(cell for cell in cells if cell != COMMENT).strip()

    def take(self) -> list[str]:
        notes = []
        for what, (line, content) in self.firsts.items():
            n = self.counts.pop(what)
            where = f"{self.unit} {line}" if n == 1 else f"{n:,} {self.unit}s, from {self.unit} {line}"
            notes.append(f"{what}: {where}{f' ({shown(content)})' if content else ''}.")
        self.firsts.clear()
        return notes


def gather(rows: Iterator[Row], layout: Layout, name: str, unit: str, separator: str) -> Iterator[Piece]:
    remarks, width, size = _Remarks(unit), layout.width, 0
    last: deque[Row] = deque()
    flat: list[str] = []  # a list for each row would keep the garbage collector busier than the parser
    lines: list[int] = []

    def keep(line: int, cells: list[str]) -> None:
        if len(cells) != width:
            if "".join(cells[width:]).strip() or separator == " ":  # spaces cannot say which cell is missing
                fault = f"{shown((separator or ', ').join(cells))} has {len(cells)} cells where the table has {width}"
                way = "Correct it, put quotes round a cell that holds the separator, or name the --separator"
                raise TableError(f"{name}, {unit} {line}: {fault}. {way}.")
            if len(cells) < width:
                remarks.add("Filled up with missing cells", line, cells)
            cells = cells[:width] + [""] * (width - len(cells))
        flat.extend(cells)
        lines.append(line)

    def piece() -> Piece:
        cells = pa.array(flat, pa.large_string())
        columns = [cells.take(np.arange(column, len(flat), width)) for column in range(width)]
        return Piece(columns, np.array(lines), remarks.take())

    for row in rows:
        line, cells = row
        content = "".join(cells)
        if not content or content.isspace():
            remarks.add("Skipped as empty", line, [])
        elif line < layout.start:
            what = layout.skipped.get(line, "a comment" if cells[0][:1] == "#" else "a title")
            if what != "header" or cells[0] == COMMENT:
                remarks.add("Took the names from a comment" if what == "header" else f"Skipped as {what}", *row)
        elif content[0] == "#" and layout.is_comment(cells):
            remarks.add("Skipped as a comment", *row)
        elif cells == layout.header and layout.tally(cells)[1]:
            remarks.add("Skipped as a repeat of the header", *row)
        else:
            last.append(row)
            size += len(content) + 8 * width
            if len(last) > _FOOTER:
                if lines and (size > PIECE_SIZE or len(lines) >= PIECE_ROWS):
                    yield piece()
                    flat, lines, size = [], [], 0
                keep(*last.popleft())
    footer: list[Row] = []
    while len(last) > 1 and layout.is_footer(last[-1][1], [*flat, *chain(*(row for _, row in list(last)[:-1]))]):
        footer.insert(0, last.pop())
    for row in last:
        keep(*row)
    for row in footer:
        remarks.add("Skipped as a footer", *row)
    if lines:
        yield piece()
