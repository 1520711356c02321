"""What an inspection found, and how it prints."""

import os
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from covary.inspection.drawing import draw
from covary.inspection.records import Leak, Operation, Value, cells, printable

_ROWS_SHOWN, _WIDTH = 20, 100


@dataclass(frozen=True, repr=False)
class Report:
    """What `inspect` found: the inputs, outputs, operations in order, constants and leaks.

    It prints as tables, with the middle of a long one left out. `table` gives them whole.
    """

    inputs: list[Value]
    outputs: list[Value]
    operations: list[Operation]
    constants: list[Value]
    """Every tensor that is held instead of computed, parameters and buffers included."""
    leaks: list[Leak]
    notes: list[str] = field(default_factory=list)
    """What could not be checked."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """What `covary.export` wrote into a file."""
    size: int | None = None
    """A file's bytes, with its external data."""
    format: str | None = None
    """A file's format."""

    @property
    def constants_by_library(self) -> dict[str | None, list[Value]]:
        """The constants that another package, such as Pyro, made for itself. The subject's own are under None."""
        found: dict[str | None, list[Value]] = {None: []}
        marked = {leak.value for leak in self.leaks}  # these stay with the user's, who usually passed a plain number
        for value in self.constants:
            made = value.name.startswith(("%", "constant ")) and value.name not in marked
            library = value.source.library if value.source and made else None
            found.setdefault(None if library in ("covary", "torch") else library, []).append(value)
        return found

    def table(self, rows: int | None = None) -> str:
        """The report as text, with at most ``rows`` in each table besides those that leak."""
        marked = {leak.value for leak in self.leaks}

        blocks = [
            _aligned([["", name, text] for name, text in self._facts().items()]),
            _section("Inputs", self.inputs, marked, rows),
            _section("Outputs", self.outputs, marked, rows),
            *(
                _section(f"{f'Constants of {maker}' if maker else 'Constants'} ({len(values)})", values, marked, rows)
                for maker, values in self.constants_by_library.items()
            ),
            _section(f"Operations ({len(self.operations)})", self.operations, marked, rows),
            _counted(self.operations) if len(self.operations) > _ROWS_SHOWN else [],
            [printable(note) for note in self.notes],
            [f"{len(self.leaks)} leak{'s' * (len(self.leaks) > 1)}:" if self.leaks else "No leaks."],
            *([str(leak)] for leak in self.leaks),
        ]
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def _facts(self) -> dict[str, str]:
        # The tables show the inputs and outputs.
        facts = {name: fact for name, fact in self.metadata.items() if name not in ("inputs", "outputs")}
        measured = {"format": self.format, "size": None if self.size is None else _bytes(self.size)}
        # What was measured comes first, and no metadata may overrule it.
        return {
            name.replace("_", " "): _in_brief(fact)
            for name, fact in (measured | facts | measured).items()
            if fact is not None
        }

    def __repr__(self) -> str:
        return self.table(_ROWS_SHOWN)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Draw the graph with its leaks marked, as ``.svg`` or as Graphviz ``.dot``."""
        draw(self.inputs, self.constants, self.operations, self.leaks, path)


def _bytes(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{size} bytes"


def _section(title: str, values: Sequence[Value], marked: set[str], rows: int | None) -> list[str]:
    if not values:
        return []

    def is_shown(position: int) -> bool:
        near_an_end = rows is None or len(values) <= rows + 1 or min(position, len(values) - 1 - position) < rows / 2
        return near_an_end or values[position].name in marked

    body = []
    for shown, positions in groupby(range(len(values)), is_shown):
        run = [values[position] for position in positions]
        if shown:
            body += [["!" if value.name in marked else "", _label(value), *cells(value)] for value in run]
        else:
            body.append(["", f"... {len(run)} more", "", "", "", ""])
    table = [["", title, "shape", "dtype", "device", "source"], *body]
    filled = [i for i in range(6) if i < 2 or any(row[i] for row in body)]
    return _aligned([row[i] for i in filled] for row in table)


def _counted(operations: Sequence[Operation]) -> list[str]:
    counts = Counter(printable(operation.operator) for operation in operations).most_common()
    text = ", ".join(f"{count}\0{name}" for name, count in counts)  # no line breaks after a count
    lines = textwrap.wrap(text, _WIDTH, initial_indent="   ", subsequent_indent="   ")
    return ["   Operations by kind", *(line.replace("\0", " ") for line in lines)]


def _label(value: Value) -> str:
    if not isinstance(value, Operation):
        return value.name
    call = f"{value.name} = {value.operator}({', '.join(map(_short, value.arguments))})"
    return call if len(call) <= 60 else f"{call[:56]}...)"


def _short(name: str) -> str:
    """The end of a long path of attributes, which the table of constants gives whole."""
    return name if len(name) <= 24 or "." not in name else f"*.{'.'.join(name.split('.')[-2:])}"


def _in_brief(fact: Any) -> str:
    """A list as its items, and a record that has a name as that name."""
    if isinstance(fact, list):
        return ", ".join(map(_in_brief, fact))
    return str(fact.get("name", fact) if isinstance(fact, dict) else fact)


def _aligned(table: Iterable[Sequence[str]]) -> list[str]:
    rows = [[printable(cell) for cell in row] for row in table]
    widths = [max(1, *map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
