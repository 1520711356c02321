"""The entries of a report: tensors, operations, leaks and their source lines."""

import ntpath  # it knows both kinds of slash, and a file may come from either system
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Kind = Literal["device", "dtype", "baked device", "branch"]


@dataclass(frozen=True)
class Source:
    """A line of the user's code.

    Attributes:
        file, line: Where it is.
        code: Its text, if known.
        library: The package that the line called and that did the work, if there was one besides torch.
    """

    file: str
    line: int
    code: str = ""
    library: str | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Value:
    """A tensor in a report. Whatever a graph does not record is None.

    Attributes:
        name: That of an input, parameter or buffer, or a label such as "%3" for a result.
        shape: Its sizes. A free size is given by its name.
        dtype, device: Such as "float32" and "cpu".
        source: The line that made it or first used it.
    """

    name: str
    shape: tuple[int | str, ...] | None = None
    dtype: str | None = None
    device: str | None = None
    source: Source | None = None

    def __str__(self) -> str:
        return " ".join(filter(None, [self.name, shape_text(self), self.dtype, self.device]))


@dataclass(frozen=True)
class Operation(Value):
    """The call of ``operator`` on the values named by ``arguments``. It stands for its result, or the first of them."""

    operator: str = ""
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Leak:
    """Something that ties the computation to one device, one dtype or one input.

    Attributes:
        kind: "device" or "dtype" for a tensor that does not follow the inputs', "baked device" for a device that a
            graph has recorded, or "branch" for a value that Python reads, which a trace would fix.
        message, fix: What happens, and what to write instead.
        source: The line, if known.
        value: The name of the `Value` at which it happens.
    """

    kind: Kind
    message: str
    fix: str
    source: Source | None
    value: str = ""

    @property
    def file(self) -> str | None:
        """The source's file, if known."""
        return self.source.file if self.source else None

    @property
    def line(self) -> int | None:
        """The source's line number, if known."""
        return self.source.line if self.source else None

    def __str__(self) -> str:
        source = self.source
        inside = f" (inside {source.library})" if source and source.library else ""
        lines = [f"{source or 'unknown line'}{inside}: {self.message}", source and source.code, f"Fix: {self.fix}"]
        return "\n    ".join(printable(line) for line in lines if line)


def shape_text(value: Value) -> str:
    """Such as "[n, 3]". Empty if the shape is unknown."""
    return "" if value.shape is None else f"[{', '.join(map(str, value.shape))}]"


def cells(value: Value) -> list[str]:
    """The value's shape, dtype, device and source line, as the cells of a table."""
    where = f"{ntpath.basename(value.source.file)}:{value.source.line}" if value.source else ""
    return [shape_text(value), value.dtype or "", value.device or "", where]


def printable(text: str) -> str:
    """The text with control characters escaped, since names from any file must not be able to steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def unique(leaks: Iterable[Leak]) -> list[Leak]:
    """One leak for each line and kind, however often a loop ran it."""
    found: dict[object, Leak] = {}
    for leak in leaks:
        found.setdefault((leak.kind, leak.source or leak.value), leak)
    return list(found.values())
