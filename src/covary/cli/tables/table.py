"""A table of cells whose columns are typed on demand, so that a column nobody uses can cause no error."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from covary.cli.tables.cells import count, matching
from covary.cli.tables.columns import Column, Parsed, Survey
from covary.cli.tables.layout import is_count, key, tidy
from covary.cli.tables.options import Kind, Reading, shown
from covary.cli.tables.pieces import Piece
from covary.cli.tables.sources import Source
from covary.errors import TableError


class Table:
    """A table or a piece of one. `lines` has each row's line in the source, and `notes` says what was skipped."""

    def __init__(self, survey: Survey, piece: Piece, kept: Iterable[int], kinds: Mapping[str, Kind]) -> None:
        self._survey, self._source, self._piece, self._kinds = survey, survey.source, piece, kinds
        self._positions = {self._source.names[position]: position for position in kept}
        self.names: tuple[str, ...] = tuple(self._positions)
        self.lines: np.ndarray = piece.lines
        self.notes: list[str] = piece.notes

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, wanted: str) -> str:
        """The name that a user means: in any letter case or padding, or as a position counted from 1."""
        if tidy(wanted) in self._positions:
            return tidy(wanted)
        alike = [name for name in self.names if key(name) == key(wanted)]
        if len(alike) == 1:
            return alike[0]
        if not any(self._source.header) and f"column_{wanted.strip()}" in self._positions:
            return f"column_{wanted.strip()}"
        if name := {str(position): name for position, name in enumerate(self.names, 1)}.get(wanted.strip()):
            return name
        keys = {key(name): name for name in self.names}
        near = alike or [keys[each] for each in difflib.get_close_matches(key(wanted), keys)]
        hint = f" Did you mean {' or '.join(map(shown, near))}?" if near else ""
        listed = ", ".join(map(shown, self.names[:20])) + (", ..." if len(self.names) > 20 else "")
        titles = "".join(f" {note}" for note in self.notes if "title" in note)
        raise TableError(f"{self._source.name} has no column {shown(wanted)}.{hint} Its columns are {listed}.{titles}")

    def column(self, name: str, like: Kind | None = None) -> Parsed:
        """The column as the kind `like`, or else as the model says, or else as what it holds."""
        found = self.find(name)
        like = like or self._kinds.get(name) or self._kinds.get(found)
        return Column(self._survey, self._piece, self._positions[found]).parse(like)

    def text(self) -> pd.DataFrame:
        """The cells as the user wrote them."""
        return pa.table({name: self._piece.columns[i] for name, i in self._positions.items()}).to_pandas()


def read_table(source: str | Path, reading: Reading) -> Table:
    """The whole table, within the limits. The source "-" is standard input."""
    opened = Source(source, reading, None)
    pieces = list(opened.pieces())
    columns = [pa.concat_arrays(parts) for parts in zip(*(piece.columns for piece in pieces), strict=True)]
    notes = [note for piece in pieces for note in piece.notes]
    whole = Piece(columns, np.concatenate([piece.lines for piece in pieces]), notes)
    kept = [i for i, cells in enumerate(columns) if opened.header[i] or count(matching(cells, r"\s*")) < len(cells)]
    if len(kept) < len(columns):
        notes.append(f"Skipped columns with no name and no values: {len(columns) - len(kept):,}.")
    if len(kept) > 2 and any(opened.header) and not opened.header[kept[0]] and is_count(columns[kept[0]].to_pylist()):
        notes.append("Skipped the first column, which has no name and only numbers the rows.")
        del kept[0]
    return Table(Survey(opened, lambda: iter([whole])), whole, kept, {})


def stream_table(source: str | Path, reading: Reading, kinds: Mapping[str, Kind]) -> Iterator[Table]:
    """A table of any length, as pieces of bounded size in their order. `kinds` are the columns that a model needs."""
    opened = Source(source, reading, kinds)
    survey = Survey(opened, opened.pieces)
    for piece in opened.pieces():
        yield Table(survey, piece, range(len(opened.names)), kinds)
