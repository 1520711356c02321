"""Where the data lie among a sheet's rows: titles, the header, units, comments, empty rows and footers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from covary.cli.tables.cells import UNIT, sort
from covary.cli.tables.options import MAX_COLUMNS, limit, shown
from covary.cli.tables.text import COMMENT, Row
from covary.errors import TableError

_UNITS = re.compile(rf"[(\[].*[)\]]|{UNIT}|deg.*|days|years|utc|yyyy.*|(?!#?n/a).*/.*|:?[-=]+:?", re.I)
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt)\W*", re.I)
_SUMMARY = re.compile(r"(mean|average|avg|median|min|max|std|count)\W*", re.I)


def tidy(name: str) -> str:
    name = re.sub(r"^'(?=\s*[-=+@])|[\0\ufeff\u200b]", "", name)
    return " ".join(unicodedata.normalize("NFC", name).split())


def key(name: str) -> str:
    """What the spellings of one name share."""
    return unicodedata.normalize("NFKC", tidy(name)).casefold()


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with _2, _3, ... after each repeat."""
    names = list(names)
    taken, seen = set(names), Counter[str]()
    for position, name in enumerate(names):
        seen[name] += 1
        if seen[name] > 1:
            while f"{name}_{seen[name]}" in taken:
                seen[name] += 1
            names[position] = f"{name}_{seen[name]}"
            taken.add(names[position])
    return names


def is_count(cells: Iterable[str]) -> bool:
    """Whether these are row numbers, as pandas and R write them."""
    listed = [cell.strip() for cell in cells]
    return any(listed == [str(i) for i in range(start, start + len(listed))] for start in (0, 1))


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _extent(cells: list[str]) -> int:
    return max((position for position, cell in enumerate(cells, 1) if cell.strip()), default=0)


@dataclass
class Layout:
    """What the first rows say about all the rows."""

    width: int
    valued: list[int]  # the columns that hold numbers, dates or times
    start: int = 0  # the first line that can be data
    header: list[str] = field(default_factory=list)
    skipped: dict[int, str] = field(default_factory=dict)  # what each line above `start` is, unless a title

    def tally(self, cells: list[str]) -> tuple[int, int]:
        """How many values and how many words a row has where values belong."""
        sorts = [sort(cells[column]) for column in self.valued if column < len(cells)]
        return sorts.count("value"), sorts.count("word")

    def is_comment(self, cells: list[str]) -> bool:
        if cells[0] == COMMENT or not cells[0].startswith("#"):
            return cells[0] == COMMENT
        return sort(cells[0]) != "missing" and (self.valued[:1] == [0] or len(_filled(cells)) == 1 < self.width)

    def is_footer(self, cells: list[str], above: list[str]) -> bool:
        filled, (values, words) = _filled(cells), self.tally(cells)
        if _TOTAL.fullmatch(filled[0]):
            return bool(words or values) and not any(cell in above for cell in cells if cell.strip() == filled[0])
        if words and _SUMMARY.fullmatch(filled[0]):
            return True
        remark = len(filled) == 1 < self.width and (words > 0 or filled[0].count(" ") > 1)
        return values < max(words, 1) and (remark or len(cells) != self.width) and sort(filled[0]) == "word"


def _head(rows: Iterator[Row], name: str) -> tuple[list[Row], Row | None]:
    """The first rows that hold anything, and the last comment above them."""
    head: list[Row] = []
    comment, size = None, 0
    for line, cells in rows:
        if cells[0] == COMMENT:
            comment = (line, cells) if not head and re.match(r"[#%/].*\w", cells[1]) else comment
        elif any(map(str.strip, cells)):
            limit(name, _extent(cells), MAX_COLUMNS, "columns")
            head.append((line, cells[:MAX_COLUMNS]))
            size += len(cells) + sum(map(len, cells))
            if len(head) >= 200 or (size > 100_000 and len(head) >= 5):
                break
    if not head:
        raise TableError(f"{name} is empty.")
    return head, comment


def _steps_evenly(cells: list[str]) -> bool:
    """Whether these could be the names 0, 1, 2 or 1990, 1995, 2000."""
    numbers = [int(cell) for cell in _filled(cells) if re.fullmatch(r"\d{1,4}", cell, re.A)]
    steps = {after - before for before, after in pairwise(numbers)}
    if len(numbers) < max(3, len(_filled(cells)) - 1) or len(steps) > 1:
        return False
    return (numbers[0], *steps) == (0, 1) or (numbers[0] >= 200 and min(steps) > 0)


def find_layout(rows: Iterator[Row], name: str, separator: str, header: bool | None, known: Collection[str]) -> Layout:
    """`known` are the names that a model expects, if there is one."""
    head, comment = _head(rows, name)
    sorts = [[sort(cell) for cell in cells] for _, cells in head]
    valuable = [i for i, row in enumerate(sorts) if "value" in row] or range(len(head))
    widths = Counter(len(sorts[i]) for i in valuable)
    width = max(widths, key=lambda width: (widths[width], width))
    full = [i for i in valuable if len(sorts[i]) == width]
    columns = list(zip(*(row for row in sorts[full[0] :] if len(row) == width), strict=True))
    layout = Layout(width, [j for j, c in enumerate(columns) if c.count("value") >= max(1, c.count("word"))])
    usual = sorted(len(_filled(head[i][1])) for i in full)[len(full) // 2]
    wide = [i for i, (_, cells) in enumerate(head) if 2 * len(_filled(cells)) > usual]
    tallies = [layout.tally(cells) for _, cells in head]
    # Details such as "Height,12" resemble data, but they are narrower than the row of words below them.
    top = next((i for i, (_, cells) in enumerate(head) if _extent(cells) >= usual), 0)
    top *= "value" not in sorts[top] and tallies[top][1] == len(layout.valued)
    clean = (i for i in wide if i >= top and tallies[i][0] and not tallies[i][1])
    data = next(clean, len(head) if layout.valued else wide[0] + 1)
    numbered = is_count(head[i][1][0] for i in full)

    def could_name(i: int) -> bool:
        cells, (values, words) = head[i][1], tallies[i]
        if separator == " " and len(cells) not in (width, width - numbered):
            return False
        if not layout.valued:  # a name does not come again in its own column
            return i in wide and not any(row[:1] == cells[:1] for _, row in head[i + 1 :])
        return words > values and (_extent(cells) > 1 or usual == 1) and not re.match(r"#.* ", cells[0])

    def merit(i: int) -> tuple[int, ...]:
        names = set(_filled(head[i][1]))
        plain = sum(not _UNITS.fullmatch(cell[:60]) for cell in names)
        order = i if len(layout.valued) > 1 else -i  # with one column of values, the later row may be a faulty one
        return min(len(names), width) - tallies[i][0], len(head[i][1]) == width, plain * (len(layout.valued) > 1), order

    expected = set(map(key, known))
    by_position = bool(expected) and all(re.fullmatch(r"column_\d+", each) for each in expected)
    found = next((i for i in range(len(head))[: data + 1] if expected and expected <= set(map(key, head[i][1]))), None)
    if found is None and (layout.valued or not by_position):
        found = max(filter(could_name, range(data)), key=merit, default=None)
    if header is False:
        found = None
    elif found is None and header:
        found = wide[0]
    elif found is None and not by_position and [i for i in wide if _steps_evenly(head[i][1])] == wide[:1] != wide:
        line, cells = head[wide[0]]
        fault = f"{shown(', '.join(cells))} could be names or data"
        raise TableError(f"{name}, line {line}: {fault}. Say which with --header or --no-header.")

    if found is None:
        first = next((i for i in wide if len(head[i][1]) == width or (tallies[i][0] and not tallies[i][1])), 0)
        first = min([first, *(i for i, (values, words) in enumerate(tallies) if values and not words)])
        layout.start = head[first][0]
        if comment and header is None and not by_position:
            text = comment[1][1]
            for names in (text.lstrip("#%/ ").split(separator), text.split()[1:], text.split(separator)):
                if len(_filled(names)) == len(names) == width and layout.tally(names)[0] == 0:
                    layout.header, layout.skipped = names, {comment[0]: "header"}
                    break
    else:
        line, names = head[found]
        layout.start, layout.skipped = line + 1, {line: "header"}
        layout.header = [""] * (numbered and len(names) == width - 1 and usual == width) + names
        layout.header[0] = re.sub(r"^#(?=\w)", "", layout.header[0])
        for i in range(found + 1, min(data, found + 3, len(head) - 1)):
            values, words = tallies[i]
            if values or not (words > 1 or all(_UNITS.fullmatch(cell[:60]) for cell in _filled(head[i][1]))):
                break
            layout.start, layout.skipped[head[i][0]] = head[i][0] + 1, "units"
    reach = max((_extent(cells[:width]) for line, cells in head if line >= layout.start), default=0)
    if layout.header and (len(layout.header) < width or not layout.header[-1].strip()):
        layout.width = max(_extent(layout.header), min(reach, len(layout.header)))
    else:
        layout.width = len(layout.header) or width
    return layout
