"""A table of cells, typed on demand."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from covary.cli.tables.options import Kind, Reading
from covary.errors import TableError


@dataclass(frozen=True)
class Parsed:
    kind: Kind
    values: pd.Series
    warnings: list[str] = field(default_factory=list)


class Table:
    def __init__(self, cells: pd.DataFrame, reading: Reading) -> None:
        self._cells, self._reading = cells, reading
        self.names: tuple[str, ...] = tuple(cells.columns)
        self.lines = np.arange(len(cells)) + 2
        self.notes: list[str] = []

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, wanted: str) -> str:
        for position, name in enumerate(self.names, 1):
            if wanted.strip().casefold() in (name.casefold(), str(position)):
                return name
        raise TableError(f"There is no column {wanted!r}. The columns are: {', '.join(self.names)}.")

    def column(self, name: str, like: Kind | None = None) -> Parsed:
        name = self.find(name)
        cells = self._cells[name].mask(self._cells[name].isin(["", "NA", *self._reading.na]))
        if like != "category" and name not in map(self.find, self._reading.categories):
            try:
                return Parsed("number", cells.astype(float))
            except ValueError:
                dates = pd.to_datetime(cells, format="ISO8601", errors="coerce")
                if dates.notna().any():
                    return Parsed("date", dates)
        return Parsed("category", cells.astype(object).where(cells.notna(), None))

    def text(self) -> pd.DataFrame:
        return self._cells


def read_table(source: str | Path, reading: Reading) -> Table:
    return Table(pd.read_csv(sys.stdin.buffer if source == "-" else source, dtype=str, na_filter=False), reading)


def stream_table(source: str | Path, reading: Reading, kinds: Mapping[str, Kind]) -> Iterator[Table]:
    yield read_table(source, reading)
