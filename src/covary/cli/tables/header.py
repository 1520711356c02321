"""Finding the header among a sheet's first rows, below any titles and above any units."""

import re
from collections.abc import Collection, Iterable
from itertools import pairwise
from statistics import median_high

from covary.cli.tables.cells import UNIT, look, usual_width
from covary.cli.tables.layout import Layout, tally, texts
from covary.cli.tables.names import key
from covary.cli.tables.options import MAX_COLUMNS, limit, shown
from covary.cli.tables.sheets import Sheet
from covary.cli.tables.text import COMMENT, Row
from covary.errors import TableError

_UNITS = re.compile(rf"[(\[].*[)\]]|{UNIT}|deg.*|days|years|utc|yyyy.*|(?!#?n/a).*/.*|:?[-=]+:?", re.I)


def find_layout(sheet: Sheet, header: bool | None, expected: Collection[str]) -> Layout:
    """``header`` is the user's flag, and ``expected`` are the names that a model needs, if there is one."""
    head, keys = _Head(sheet), set(map(key, expected))
    if header is False:
        return head.without_header()
    if (row := head.row_with(keys)) is not None:
        return head.below(row)
    # A model that was fitted to a table without names probably gets another such.
    nameless = bool(keys) and all(re.fullmatch(r"column_\d+", each) for each in keys)
    if (head.valued or not nameless) and (row := head.likeliest_header()) is not None:
        return head.below(row)
    if header:
        return head.below(head.wide[0])
    if nameless:
        return head.without_header()
    head.refuse_numbers_as_names()
    return head.without_header(head.names_in_comment())


def is_count(cells: Iterable[str]) -> bool:
    """Whether these are row numbers, as pandas and R write them."""
    listed = [cell.strip() for cell in cells]
    return any(listed == [str(i) for i in range(start, start + len(listed))] for start in (0, 1))


class _Head:
    """The first rows that hold anything, and what they have in common. A row is known by its index among them."""

    def __init__(self, sheet: Sheet) -> None:
        first, self.comment = _first_rows(sheet)
        self.sheet, self.lines, self.rows = sheet, [line for line, _ in first], [cells for _, cells in first]
        self.looks = [[look(cell) for cell in cells] for cells in self.rows]
        self.width = usual_width(self.looks)
        with_values = [i for i, looks in enumerate(self.looks) if "value" in looks] or range(len(first))
        typical = [i for i in with_values if len(self.rows[i]) == self.width]
        columns = zip(*(looks for looks in self.looks[typical[0] :] if len(looks) == self.width), strict=True)
        self.valued = [j for j, looks in enumerate(columns) if looks.count("value") >= max(1, looks.count("word"))]
        self.tallies = [tally(cells, self.valued) for cells in self.rows]
        self.numbered = is_count(self.rows[i][0] for i in typical)
        self.usual = median_high(len(texts(self.rows[i])) for i in typical)
        """How many of its cells a row of data fills."""
        self.wide = [i for i, cells in enumerate(self.rows) if 2 * len(texts(cells)) > self.usual]
        """The rows that fill too many for a title."""
        self.first_data = self._first_data()

    def _first_data(self) -> int:
        if not self.valued:
            return self.wide[0] + 1
        # Details such as "Height,12" resemble data, but they are narrower than the row of words below them.
        top = next((i for i, cells in enumerate(self.rows) if _extent(cells) >= self.usual), 0)
        all_words = "value" not in self.looks[top] and self.tallies[top].words == len(self.valued)
        start = top if all_words else 0
        return next((i for i in self.wide if i >= start and self.tallies[i].clean), len(self.rows))

    def row_with(self, keys: set[str]) -> int | None:
        rows = enumerate(self.rows[: self.first_data + 1])
        return next((i for i, cells in rows if keys and keys <= set(map(key, cells))), None)

    def likeliest_header(self) -> int | None:
        return max(filter(self._could_name, range(self.first_data)), key=self._merit, default=None)

    def _could_name(self, i: int) -> bool:
        cells, (values, words) = self.rows[i], self.tallies[i]
        unnamed = 1 if self.numbered else 0  # R gives its row numbers no name
        if self.sheet.separator == " " and len(cells) not in (self.width, self.width - unnamed):
            return False
        if not self.valued:  # a name does not come again in its own column
            return i in self.wide and not any(below[:1] == cells[:1] for below in self.rows[i + 1 :])
        return words > values and (_extent(cells) > 1 or self.usual == 1) and not re.match(r"#.* ", cells[0])

    def _merit(self, i: int) -> tuple[int, ...]:
        """A header's rank: most distinct names, then the right width, the fewest units, and nearness to the data."""
        names = set(texts(self.rows[i]))
        merit = min(len(names), self.width) - self.tallies[i].values, len(self.rows[i]) == self.width
        if len(self.valued) <= 1:  # with one column of values, the later row may be a faulty one
            return *merit, -i
        return *merit, sum(not _is_unit(name) for name in names), i

    def refuse_numbers_as_names(self) -> None:
        first, *others = self.wide
        if others and _steps_evenly(self.rows[first]) and not any(_steps_evenly(self.rows[i]) for i in others):
            raise TableError(
                f"{self.sheet.name}, line {self.lines[first]}: {shown(', '.join(self.rows[first]))} could be names or "
                "data. Say which with --header or --no-header."
            )

    def names_in_comment(self) -> Row | None:
        """As in the last line of NumPy's "# x y"."""
        if self.comment is None:
            return None
        (line, (_, text)), separator = self.comment, self.sheet.separator
        for names in (text.lstrip("#%/ ").split(separator), text.split()[1:], text.split(separator)):
            if len(texts(names)) == len(names) == self.width and not tally(names, self.valued).values:
                return line, names
        return None

    def without_header(self, comment: Row | None = None) -> Layout:
        first_full = next((i for i in self.wide if len(self.rows[i]) == self.width), None)
        first_clean = next((i for i, each in enumerate(self.tallies) if each.clean), None)
        start = min((i for i in (first_full, first_clean) if i is not None), default=0)
        names, skipped = ([], {}) if comment is None else (comment[1], {comment[0]: "header"})
        return Layout(self.width, self.valued, names, self.lines[start], skipped)

    def below(self, header: int) -> Layout:
        names, skipped = list(self.rows[header]), {self.lines[header]: "header"}
        if self.numbered and len(names) == self.width - 1 and self.usual == self.width:
            names.insert(0, "")
        names[0] = re.sub(r"^#(?=\w)", "", names[0])
        for i in range(header + 1, min(self.first_data, header + 3, len(self.rows) - 1)):
            values, words = self.tallies[i]
            if values or not (words > 1 or all(map(_is_unit, texts(self.rows[i])))):
                break
            skipped[self.lines[i]] = "units"
        start, width = max(skipped) + 1, len(names)
        if width < self.width or not names[-1].strip():  # a separator at the end of each line adds no column
            data = [cells[: self.width] for line, cells in zip(self.lines, self.rows, strict=True) if line >= start]
            width = max(_extent(names), min(max(map(_extent, data), default=0), width))
        return Layout(width, self.valued, names, start, skipped)


def _first_rows(sheet: Sheet) -> tuple[list[Row], Row | None]:
    """Those that hold anything, and the last comment above them."""
    head: list[Row] = []
    comment, size = None, 0
    for line, cells in sheet.rows():
        if cells[0] == COMMENT:
            if not head and re.match(r"[#%/].*\w", cells[1]):
                comment = line, cells
        elif any(map(str.strip, cells)):
            limit(sheet.name, _extent(cells), MAX_COLUMNS, "columns")
            head.append((line, cells[:MAX_COLUMNS]))
            size += len(cells) + sum(map(len, cells))
            if len(head) >= 200 or (size > 100_000 and len(head) >= 5):
                break
    if not head:
        raise TableError(f"{sheet.name} is empty.")
    return head, comment


def _extent(cells: list[str]) -> int:
    """The position, from 1, of the last cell that holds anything."""
    return max((position for position, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _is_unit(cell: str) -> bool:
    return bool(_UNITS.fullmatch(cell[:60]))


def _steps_evenly(cells: list[str]) -> bool:
    """Whether these could be the names 0, 1, 2 or 1990, 1995, 2000."""
    numbers = [int(cell) for cell in texts(cells) if re.fullmatch(r"\d{1,4}", cell, re.A)]
    steps = {after - before for before, after in pairwise(numbers)}
    if len(numbers) < max(3, len(texts(cells)) - 1) or len(steps) > 1:
        return False
    return (numbers[0], *steps) == (0, 1) or (numbers[0] >= 200 and min(steps) > 0)
