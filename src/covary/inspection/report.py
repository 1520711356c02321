"""What an inspection found, and how it prints."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["device", "dtype", "baked device", "branch"]

_ROWS_SHOWN = 40


@dataclass(frozen=True)
class Source:
    """The user's line. ``library`` is the package that acted on its behalf, if there was one besides torch."""

    file: str
    line: int
    code: str = ""
    library: str | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Value:
    """A tensor. What a graph does not record is None, and a free size is its name."""

    name: str
    shape: tuple[int | str, ...] | None = None
    dtype: str | None = None
    device: str | None = None
    source: Source | None = None

    def __str__(self) -> str:
        return " ".join(filter(None, [self.name, *self._cells()[:3]]))

    def _cells(self) -> list[str]:
        shape = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        where = f"{os.path.basename(self.source.file)}:{self.source.line}" if self.source else ""
        return [shape, self.dtype or "", self.device or "", where]


@dataclass(frozen=True)
class Operation(Value):
    """The call of ``operator`` on the values named by ``arguments``. It stands for its result, or the first of them."""

    operator: str = ""
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Leak:
    """Something that ties the computation to one device, one dtype or one input. ``value`` names its place."""

    kind: Kind
    message: str
    fix: str
    source: Source | None
    value: str = ""

    @property
    def file(self) -> str | None:
        return self.source.file if self.source else None

    @property
    def line(self) -> int | None:
        return self.source.line if self.source else None

    def __str__(self) -> str:
        source = self.source
        inside = f" (inside {source.library})" if source and source.library else ""
        lines = [f"{source or 'unknown line'}{inside}: {self.message}", source and source.code, f"Fix: {self.fix}"]
        return "\n    ".join(printable(line) for line in lines if line)


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as tables, with the middle of a long one left out; `table` gives them whole."""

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

    def table(self, rows: int | None = None) -> str:
        """The report as text, with at most ``rows`` in each table besides those that leak."""
        marked = {leak.value for leak in self.leaks}

        def section(title: str, values: Sequence[Value]) -> list[str]:
            if not values:
                return []
            body: list[list[str]] = [["", title, "shape", "dtype", "device", "source"]]
            for i, value in enumerate(values):
                if rows is None or min(i, len(values) - 1 - i) < rows / 2 or value.name in marked:
                    body.append(["!" * (value.name in marked), _label(value), *value._cells()])
                elif body[-1][1] != "...":
                    body.append(["", "...", "", "", "", ""])
            return [*_aligned(body), ""]

        facts = self.metadata | ({} if self.size is None else {"size": f"{self.size:,} bytes"})
        count = len(self.leaks)
        return "\n".join(
            [
                *([*_aligned([["", name, str(fact)] for name, fact in facts.items()]), ""] if facts else []),
                *section("Inputs", self.inputs),
                *section("Outputs", self.outputs),
                *section(f"Constants ({len(self.constants)})", self.constants),
                *section(f"Operations ({len(self.operations)})", self.operations),
                *map(printable, self.notes),
                f"{count} leak{'s' * (count > 1)}:" if count else "No leaks.",
                *map(str, self.leaks),
            ]
        )

    def __repr__(self) -> str:
        return self.table(_ROWS_SHOWN)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Draw the graph with its leaks marked, as ``.svg`` or as Graphviz ``.dot``."""
        from covary.inspection.drawing import draw

        draw(self, path)


def _label(value: Value) -> str:
    if not isinstance(value, Operation):
        return value.name
    call = f"{value.name} = {value.operator}({', '.join(value.arguments)})"
    return call if len(call) <= 60 else f"{call[:56]}...)"


def printable(text: str) -> str:
    """Names come from files of any origin, and must not be able to steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _aligned(table: Iterable[Sequence[str]]) -> list[str]:
    rows = [[printable(cell) for cell in row] for row in table]
    widths = [max(1, *map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def unique(leaks: Iterable[Leak]) -> list[Leak]:
    """One leak for each line and kind, however often a loop ran it."""
    found: dict[object, Leak] = {}
    for leak in leaks:
        found.setdefault((leak.kind, leak.source or leak.value), leak)
    return list(found.values())


def baked_device(operation: Operation, device: str) -> Leak:
    return Leak(
        "baked device",
        f"The graph makes {operation.operator} on {device}, wherever its inputs are.",
        "A graph records even device=x.device as a constant. Use x.new_zeros, x.new_ones, torch.zeros_like or "
        ".type_as(x), or keep the tensor in a buffer, and capture again.",
        operation.source,
        operation.name,
    )


def baked_constant(constant: Value) -> Leak:
    return Leak(
        "device",
        f"The graph holds the constant {constant}, which .to(device) does not move.",
        "Keep it in a buffer with register_buffer, and capture again.",
        constant.source,
        constant.name,
    )
