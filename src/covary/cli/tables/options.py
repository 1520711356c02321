"""What the user can say about a table."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["number", "date", "time", "category"]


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
    categories: tuple[str, ...] = ()
