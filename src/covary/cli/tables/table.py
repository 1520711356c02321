"""A table of cells whose columns are typed on demand, so that a column nobody uses can cause no error."""

import difflib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa

from covary.cli.tables import options
from covary.cli.tables.cells import as_text, key, matching, tidy
from covary.cli.tables.columns import Column, Parsed
from covary.cli.tables.files import File
from covary.cli.tables.layout import is_count
from covary.cli.tables.options import Kind, Reading, shown
from covary.cli.tables.source import Piece, Source
from covary.errors import TableError


class Table:
    """A table or a piece of one. `lines` has each row's line in the source, and `notes` says what was skipped."""

    def __init__(self, source: Source, piece: Piece, kept: Iterable[int]) -> None:
        self._source, self._piece, self._parsed = source, piece, dict[tuple[str, Kind | None], Parsed]()
        self._positions = {source.names[position]: position for position in kept}
        self.names, self.lines, self.notes = tuple(self._positions), piece.lines, piece.notes

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, wanted: str, by_position: bool = True) -> str:
        """The name that a user means: in any letter case or padding, or as a position counted from 1."""
        if tidy(wanted) in self._positions:
            return tidy(wanted)
        alike = [name for name in self.names if key(name) == key(wanted)]
        if len(alike) == 1:
            return alike[0]
        if by_position and (name := self._at(wanted.strip())):
            return name
        keys = {key(name): name for name in self.names}
        near = alike or [keys[each] for each in difflib.get_close_matches(key(wanted), keys)]
        hint = f" Did you mean {' or '.join(map(shown, near))}?" if near else ""
        listed = ", ".join(map(shown, self.names[:20])) + (", ..." if len(self.names) > 20 else "")
        titles = "".join(f" {note}" for note in self.notes if "title" in note)
        raise TableError(f"{self._source.name} has no column {shown(wanted)}.{hint} Its columns are {listed}.{titles}")

    def _at(self, position: str) -> str | None:
        if not any(self._source.header) and f"column_{position}" in self._positions:  # empty columns count here
            return f"column_{position}"
        return {str(number): name for number, name in enumerate(self.names, 1)}.get(position)

    def column(self, name: str, kind: Kind | None = None) -> Parsed:
        """The column as this kind, or else as what it holds."""
        if (name, kind) not in self._parsed:
            position = self._positions[self.find(name)]
            self._parsed[name, kind] = Column(self._source, self._piece, position, kind).parsed()
        return self._parsed[name, kind]

    def place(self, row: int) -> str:
        """Such as "t.csv, line 12"."""
        return f"{self._source.name}, {self._source.unit} {self.lines[row]}"

    def text(self) -> pd.DataFrame:
        """The cells as the user wrote them."""
        return pa.table({name: as_text(self._piece.columns[i]) for name, i in self._positions.items()}).to_pandas()


def read_table(source: str | Path, reading: Reading) -> Table:
    """The whole table, within the limits. The source "-" is standard input."""
    opened = Source(File(source, options.WHOLE), reading)
    columns, lines, notes = whole = opened.whole()
    if not len(lines):
        raise TableError(f"{opened.name} has no rows of data. If its only line is data, pass --no-header.")
    kept = [i for i, cells in enumerate(columns) if opened.header[i] or not matching(as_text(cells), r"\s*").all()]
    if len(kept) < len(columns):
        notes.append(f"Skipped columns with no name and no values: {len(columns) - len(kept):,}.")
    unnamed = len(kept) > 2 and any(opened.header) and not opened.header[kept[0]]
    if unnamed and is_count(as_text(columns[kept[0]]).to_pylist()):
        notes.append("Skipped the first column, which has no name and only numbers the rows.")
        del kept[0]
    return Table(opened, whole, kept)


def stream_table(source: str | Path, reading: Reading, expected: Collection[str]) -> Iterator[Table]:
    """A table of any length, as pieces of bounded size in their order. A model needs the ``expected`` names."""
    opened = Source(File(source, options.STREAMED), reading, expected)
    for piece in opened.pieces():
        yield Table(opened, piece, range(len(opened.names)))
