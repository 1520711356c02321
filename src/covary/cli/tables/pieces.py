"""Gathering the rows of data into pieces of bounded size, with a note of every other row."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa

from covary._runtime import sizes
from covary.cli.tables.layout import Layout
from covary.cli.tables.options import shown
from covary.cli.tables.sheets import Sheet, unit
from covary.cli.tables.text import COMMENT, Row
from covary.errors import TableError

_FOOTER = 30  # rows held back from each piece, in case they are the last


@dataclass
class Piece:
    columns: list[pa.Array]
    lines: np.ndarray
    notes: list[str]


def gather(sheet: Sheet, layout: Layout) -> Iterator[Piece]:
    draft, last, size = _Draft(sheet, layout.width), deque[Row](), 0
    for row in sheet.rows():
        line, cells = row
        content = "".join(cells)
        if not content or content.isspace():
            draft.note("Skipped as empty", line, [])
        elif line < layout.start:
            what = layout.skipped.get(line, "a comment" if cells[0].startswith("#") else "a title")
            if what != "header":
                draft.note(f"Skipped as {what}", *row)
            elif cells[0] == COMMENT:
                draft.note("Took the names from a comment", *row)
        elif content[0] == "#" and layout.is_comment(cells):
            draft.note("Skipped as a comment", *row)
        elif layout.is_header(cells):
            draft.note("Skipped as a repeat of the header", *row)
        else:
            last.append(row)
            size += len(content) + 8 * layout.width
            if len(last) > _FOOTER:
                if draft.lines and (size > sizes.TABLE_PIECE_BYTES or len(draft.lines) >= sizes.TABLE_PIECE_ROWS):
                    yield draft.finished()
                    draft, size = _Draft(sheet, layout.width), 0
                draft.keep(*last.popleft())
    body, footer = list(last), list[Row]()
    while len(body) > 1 and layout.is_footer(body[-1][1], [*draft.cells, *chain(*(row[1] for row in body[:-1]))]):
        footer.insert(0, body.pop())
    for row in body:
        draft.keep(*row)
    for row in footer:
        draft.note("Skipped as a footer", *row)
    if draft.lines:
        yield draft.finished()


class _Draft:
    """A piece as it grows. It has one note for all the lines of a sort."""

    def __init__(self, sheet: Sheet, width: int) -> None:
        self.sheet, self.width, self.unit = sheet, width, unit(sheet.separator)
        self.cells: list[str] = []  # a list for each row would keep the garbage collector busier than the parser
        self.lines: list[int] = []
        self._counts, self._firsts = Counter[str](), dict[str, Row]()

    def keep(self, line: int, cells: list[str]) -> None:
        width, separator = self.width, self.sheet.separator
        if len(cells) != width:
            if "".join(cells[width:]).strip() or separator == " ":  # spaces cannot say which cell is missing
                fault = f"{shown((separator or ', ').join(cells))} has {len(cells)} cells where the table has {width}"
                way = "Correct it, put quotes round a cell that holds the separator, or name the --separator"
                raise TableError(f"{self.sheet.name}, {self.unit} {line}: {fault}. {way}.")
            if len(cells) < width:
                self.note("Filled up with missing cells", line, cells)
            cells = cells[:width] + [""] * (width - len(cells))
        self.cells.extend(cells)
        self.lines.append(line)

    def note(self, what: str, line: int, cells: list[str]) -> None:
        self._counts[what] += 1
        self._firsts.setdefault(what, (line, cells))

    def finished(self) -> Piece:
        cells = pa.array(self.cells, pa.large_string())
        columns = [cells.take(np.arange(column, len(cells), self.width)) for column in range(self.width)]
        return Piece(columns, np.array(self.lines), list(map(self._worded, self._counts)))

    def _worded(self, what: str) -> str:
        count, (line, cells) = self._counts[what], self._firsts[what]
        where = f"{self.unit} {line}" if count == 1 else f"{count:,} {self.unit}s, from {self.unit} {line}"
        content = " ".join(cell for cell in cells if cell != COMMENT).strip()
        return f"{what}: {where} ({shown(content)})." if content else f"{what}: {where}."
