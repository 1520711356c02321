"""Telling a sheet's rows of data from its comments and footers, once its first rows have shown what data look like."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from covary.cli.tables.cells import look
from covary.cli.tables.text import COMMENT

_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt)\W*", re.I)
_SUMMARY = re.compile(r"(mean|average|avg|median|min|max|std|count)\W*", re.I)


class Tally(NamedTuple):
    """Counts of what a row holds in the columns where numbers, dates or times belong."""

    values: int
    words: int

    @property
    def clean(self) -> bool:
        return self.values > 0 and not self.words


def tally(cells: list[str], valued: list[int]) -> Tally:
    looks = [look(cells[column]) for column in valued if column < len(cells)]
    return Tally(looks.count("value"), looks.count("word"))


def texts(cells: list[str]) -> list[str]:
    """The cells that hold anything."""
    return [cell.strip() for cell in cells if cell.strip()]


@dataclass(frozen=True)
class Layout:
    """What the first rows say about all the rows."""

    width: int
    valued: list[int]
    """The columns that hold numbers, dates or times."""
    header: list[str]
    start: int
    """The first line that can be data."""
    skipped: dict[int, str]
    """Which lines above ``start`` are the "header" or "units"."""

    def is_comment(self, cells: list[str]) -> bool:
        if cells[0] == COMMENT:
            return True
        if not cells[0].startswith("#") or look(cells[0]) == "missing":
            return False
        # Otherwise it may be a label, such as the color #f00.
        return 0 in self.valued or len(texts(cells)) == 1 < self.width

    def is_header(self, cells: list[str]) -> bool:
        return cells == self.header and tally(cells, self.valued).words > 0

    def is_footer(self, cells: list[str], above: list[str]) -> bool:
        """Whether a last row is a footer. If "Total" is among the cells ``above`` it, that is a category."""
        (first, *others), (values, words) = texts(cells), tally(cells, self.valued)
        if _TOTAL.fullmatch(first):
            return bool(words or values) and not any(cell in above for cell in cells if cell.strip() == first)
        if words and _SUMMARY.fullmatch(first):
            return True
        remark = not others and self.width > 1 and (words > 0 or first.count(" ") > 1)
        return values < max(words, 1) and (remark or len(cells) != self.width) and look(first) == "word"
