"""What the user can say about a table, and how large it may be."""

import io
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from covary.errors import TableError

Kind = Literal["number", "date", "time", "category"]

MAX_COLUMNS = 10_000
MAX_CELL = 131_072  # characters, as in the csv module
MAX_LINE = 2**21
MAX_WORKBOOK = 100 * 2**20
# The bounds of a streamed piece. They are not in `_runtime.sizes`, because that imports torch.
PIECE_ROWS, PIECE_BYTES = 50_000, 2**23


class Limits(NamedTuple):
    bytes: float
    rows: float
    cells: float


WHOLE = Limits(bytes=2**30, rows=10_000_000, cells=100_000_000)
STREAMED = Limits(math.inf, math.inf, math.inf)

_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " ", "whitespace": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


@dataclass(frozen=True)
class Reading:
    """The user's flags. None means: find out, and refuse if it is ambiguous."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    sheet: str | None = None
    dayfirst: bool | None = None
    na: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.separator is not None:
            separator = _SEPARATORS.get(self.separator.lower(), self.separator)
            if len(separator) != 1 or separator in '"\r\n':
                raise TableError(f"--separator takes one character, `tab` or `space`, not {self.separator!r}.")
            object.__setattr__(self, "separator", separator)
        if self.decimal not in (None, ".", ","):
            raise TableError(f"--decimal takes '.' or ',', not {self.decimal!r}.")
        try:
            io.TextIOWrapper(io.BytesIO(), "utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise TableError(f"--encoding {self.encoding!r} is unknown. Try utf-8, utf-16 or cp1252.") from None


def limit(name: str, count: int, most: float, what: str) -> None:
    if count > most:
        raise TableError(f"{name} is past the limit of {most:,} {what}.")


def shown(cell: str) -> str:
    """A cell as a message quotes it."""
    return repr(cell if len(cell) <= 60 else cell[:57] + "...")
