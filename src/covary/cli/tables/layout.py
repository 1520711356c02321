"""Finding the table in an untidy sheet: its separator, its header, and which rows are data."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, pairwise
from statistics import median_high

from covary.cli.tables.cells import Look, key, look
from covary.cli.tables.files import Row
from covary.cli.tables.numbers import UNIT
from covary.cli.tables.options import MAX_CELL, MAX_COLUMNS, MAX_LINE, limit, shown
from covary.errors import TableError

COMMENT = "#\0"  # a comment line is the row [COMMENT, its text]
_COMMENT = re.compile(r"\s*(#(\s|$|#+\s|#{2,}$|[-=]{2})|//\s|%(\s|$|%)|```)|sep=.\W*$")
_DOCUMENT = re.compile(r'\W?\s*(<[!?]|<html|<table|%PDF|\[?\s*\{\s*")', re.I)
_UNITS = re.compile(rf"[(\[].*[)\]]|{UNIT}|deg.*|days|years|utc|yyyy.*|(?!#?n/a).*/.*|:?[-=]+:?", re.I)
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt)\W*", re.I)
_SUMMARY = re.compile(r"(mean|average|avg|median|min|max|std|count)\W*", re.I)
_NO_SEPARATOR = "\x1f"
_FOOTER = 30  # rows that are held back, in case they are the last


def split(lines: Iterable[str], separator: str, name: str, padded: bool = True) -> Iterator[Row]:
    """The rows. The separator " " stands for any run of spaces and tabs. ``padded`` allows spaces before a quote."""
    number, held = 1, list[str]()

    def feed() -> Iterator[str]:
        for line in lines:
            if not held and line[:1] in "#/%` \ts" and _COMMENT.match(line):  # most lines are spared the pattern
                held.append(line)
                yield COMMENT
                continue
            if separator == " ":
                line = (line if '"' in line else line.partition(" # ")[0]).replace("\t", " ").strip() + "\n"
            held.append(line)
            if len(held) > 1 and len(held).bit_count() == 1:  # at each doubling
                limit(name, sum(map(len, held)), MAX_LINE, "characters in a row")
            yield line
        held.append("")  # in case the file ends inside a quote

    try:
        for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=padded or separator == " "):
            if len(held) > 1:  # a stray quote must not swallow the rows after it
                next(csv.reader(held, delimiter=separator, skipinitialspace=True, strict=True))
            yield number, [COMMENT, held[0].strip()] if cells == [COMMENT] else cells or [""]
            number += len(held)
            held.clear()
    except csv.Error:
        fault = f"has a quote that is not closed, or is past the limit of {MAX_CELL:,} characters in a cell"
        raise TableError(f"{name}, line {number}: {shown(held[0].strip())} {fault}.") from None


def find_separator(lines: Iterable[str], decimal: str | None, name: str) -> tuple[str, bool]:
    """The one that gives even rows with values in them, under a header as long; and whether quotes are padded."""
    sample, size, told = list[str](), 0, ""
    for line in lines:
        if not sample and (declared := re.match(r'"?sep=([^"\r\n])', line)):
            told = declared[1]
        if line.strip() and not _COMMENT.match(line):
            sample.append(line)
            size += len(line)
        if len(sample) >= 200 or (size > 50_000 and len(sample) >= 5):
            break
    start = "".join(sample)[:4096]
    binary = 50 * len(re.findall("[\x01-\x08\x0e-\x19]", start)) > len(start) or 3 * start.count("\0") > len(start)
    if binary or _DOCUMENT.match(start):
        raise TableError(f"{name} is not a table. Give CSV, TSV, text, Excel or Parquet, or name its --encoding.")
    tried: dict[str, list[list[Look]]] = {separator: [] for separator in "\t;|, "}
    for separator, rows in tried.items():
        with suppress(TableError):  # the sample may end inside a quote
            rows.extend(list(map(look, cells[:500])) for _, cells in split(sample, separator, name))
    scores = {_NO_SEPARATOR: 0.5} | {separator: _score(rows, separator) for separator, rows in tried.items()}
    best = max(scores, key=scores.__getitem__)
    # One column of 1,5 or of 3 May 2024 splits evenly too, but its name does not.
    if tried.get(best) and len(sample) > 1 and all(look(line) != "word" for line in sample[1:]):
        best = _NO_SEPARATOR if len(tried[best][0]) == 1 or best == decimal else best
    return told or best, any(re.search(r'(^|[\t;|,]) +"', line) for line in sample)


def _score(rows: list[list[Look]], separator: str) -> float:
    if (width := _usual_width(rows)) == 1:
        return 0
    full = [row for row in rows if len(row) == width]
    even, named = len(full) / len(rows), any("value" not in row for row in full[:3])
    values = sum(width - row.count("word") for row in full) / (width * len(full))
    if separator == " " and not values and even < 1:  # any prose has spaces
        return 0
    return even + values / 2 + named / 4 - 0.1 * (separator == " ")


def _usual_width(rows: list[list[Look]]) -> int:
    """The commonest length of the rows that hold values, or of all rows if none does. A tie goes to the longer."""
    widths = Counter(map(len, [row for row in rows if "value" in row] or rows))
    return max(widths, key=lambda width: (widths[width], width), default=1)


class Layout:
    """What the first rows say about all the rows. Among those first rows, one is known by its index.

    ``separator`` is empty for a workbook, ``header`` is the user's flag, and a model needs the ``expected`` names.
    """

    def __init__(self, name: str, rows: Iterable[Row], separator: str, header: bool | None, expected: Collection[str]):
        self._name, self._separator, self.unit = name, separator, "line" if separator else "row"
        self._read_head(rows)
        self.names: list[str] = []
        self._skipped: dict[int, str] = {}
        keys = set(map(key, expected))
        # A model that was fitted to a table without names probably gets another such.
        nameless = bool(keys) and all(re.fullmatch(r"column_\d+", each) for each in keys)
        above = enumerate(self._rows[: self._first_data + 1])
        row = next((i for i, cells in above if keys and keys <= set(map(key, cells))), None)
        if row is None and (self._valued or not nameless):
            row = max(filter(self._could_name, range(self._first_data)), key=self._merit, default=None)
        if row is None and not nameless and self._has_bounds_as_names(self._wide[0]):
            row = self._wide[0]
        if header or (header is None and row is not None):
            self._take_header(self._wide[0] if row is None else row)
            return
        full = [i for i in self._wide if len(self._rows[i]) == self.width]
        self._start = self._lines[min(full[:1] + self._clean[:1], default=0)]
        if header is None and not nameless:
            self._refuse_numbers_as_names()
            self._take_comment()

    def _read_head(self, rows: Iterable[Row]) -> None:
        self._lines, self._rows, self._comments, size = list[int](), list[list[str]](), list[Row](), 0
        for line, cells in rows:
            if cells[0] == COMMENT:
                if all(row[0][:1] == "#" for row in self._rows) and re.match(r"[#%/].*\w", cells[1]):
                    self._comments = [(line, cells)]
            elif _texts(cells):
                limit(self._name, _extent(cells), MAX_COLUMNS, "columns")
                self._lines.append(line)
                self._rows.append(cells[:MAX_COLUMNS])
                size += len(cells) + sum(map(len, cells))
                if len(self._rows) >= 200 or (size > 100_000 and len(self._rows) >= 5):
                    break
        if not self._rows:
            raise TableError(f"{self._name} is empty.")
        looks = [list(map(look, cells)) for cells in self._rows]
        self.width = _usual_width(looks)
        # Most rows may end in a remark, for which the header has no name.
        bare = _usual_width([row[: _extent(["" if each == "word" else each for each in row])] for row in looks])
        worded = {len(row) for row in looks if "value" not in row}
        if self._separator == " " and bare > 1 and bare in worded and self.width not in worded:
            self.width = bare
            looks = [row[:bare] if "value" in row and set(row[bare:]) == {"word"} else row for row in looks]
        with_values = [i for i, row in enumerate(looks) if "value" in row] or range(len(looks))
        typical = [i for i in with_values if len(looks[i]) == self.width] or list(with_values)
        columns = list(zip(*(row for row in looks[typical[0] :] if len(row) == self.width), strict=True))
        self._ends_in_values = bool(columns) and 2 * columns[-1].count("word") < len(columns[-1])
        self._valued = [j for j, each in enumerate(columns) if each.count("value") >= max(1, each.count("word"))]
        self._tallies = list(map(self._tally, self._rows))
        self._clean = [i for i, (values, words) in enumerate(self._tallies) if values and not words]
        self._numbered = is_count(self._rows[i][0] for i in typical)
        self._filled = median_high(len(_texts(self._rows[i][: self.width])) for i in typical) or 1
        self._wide = [i for i, cells in enumerate(self._rows) if 2 * len(_texts(cells)) > self._filled]  # no titles
        # Details such as "Height,12" resemble data, but they are narrower than the row of words below them.
        top = next((i for i, cells in enumerate(self._rows) if _extent(cells) >= self._filled), 0)
        start = top if "value" not in looks[top] and self._tallies[top][1] == len(self._valued) else 0
        data = (i for i in self._clean if i >= start and i in self._wide and not self._is_units(i))
        self._first_data = next(data, len(looks)) if self._valued else self._wide[0] + 1

    def _tally(self, cells: list[str]) -> tuple[int, int]:
        """How many values, and how many words, a row holds in the columns where numbers, dates or times belong."""
        looks = [look(cells[column]) for column in self._valued if column < len(cells)]
        return looks.count("value"), looks.count("word")

    def _is_units(self, i: int) -> bool:
        cells = _texts(self._rows[i])
        formats = all(re.fullmatch(r"\d+[dns]", cell) for cell in cells) and "word" in map(look, cells)  # as "5s 10d"
        return formats or (not self._tallies[i][0] and all(_UNITS.fullmatch(cell[:60]) for cell in cells))

    def _could_name(self, i: int) -> bool:
        cells, (values, words) = self._rows[i], self._tallies[i]
        if self._separator == " " and len(cells) not in (self.width, self.width - self._numbered):  # R's row names
            return False
        if not self._valued:  # a name does not come again in its own column
            return i in self._wide and not any(below[:1] == cells[:1] for below in self._rows[i + 1 :])
        return words > values and (_extent(cells) > 1 or self._filled == 1) and not re.match(r"#.* ", cells[0])

    def _has_bounds_as_names(self, i: int) -> bool:
        """As in "region,<18,65+", where none comes again below."""
        cells = [(j, cell) for j, cell in enumerate(self._rows[i]) if look(cell) == "value"]
        again = any(below[j : j + 1] == [cell] for j, cell in cells for below in self._rows[i + 1 :])
        return bool(cells) and not again and all(re.search(r"^\s*[<>≤≥]|\+\s*$", cell) for _, cell in cells)

    def _merit(self, i: int) -> tuple[int, ...]:
        """A header's rank: most names, if few repeat; then the right width, fewest units, nearness to the data."""
        names = set(cells := _texts(self._rows[i]))
        count = len(cells) if 3 * len(names) > 2 * len(cells) and not self._is_units(i) else len(names)
        merit = min(count, self.width) - self._tallies[i][0], len(self._rows[i]) == self.width
        if len(self._valued) <= 1:  # with one column of values, the later row may be a faulty one
            return *merit, -i
        return *merit, sum(not _UNITS.fullmatch(name[:60]) for name in names), i

    def _take_header(self, row: int) -> None:
        if row and all(self._rows[i][0].startswith("#") and self._could_name(i) for i in (row - 1, row)):
            row -= len(self._rows[row - 1]) == len(self._rows[row])  # "#YY MM WSPD" above "#yr mo m/s"
        self.names = names = list(self._rows[row])
        self._skipped[self._lines[row]] = ""
        if self._numbered and len(names) == self.width - 1 and self._filled == self.width:
            names.insert(0, "")
        names[0] = re.sub(r"^#(?=\w)", "", names[0])
        for i in range(row + 1, min(self._first_data, row + 3, len(self._rows) - 1)):
            values, words = self._tallies[i]
            if not self._is_units(i) and (values or words < 2):
                break
            self._skipped[self._lines[i]] = "Skipped as units"
        self._start, width = max(self._skipped) + 1, len(names)
        if width < self.width or not names[-1].strip():  # a separator at the end of each line adds no column
            data = (cells[: self.width] for cells in self._rows[row + len(self._skipped) :])
            width = max(_extent(names), min(max(map(_extent, data), default=0), width))
        self.width = width

    def _take_comment(self) -> None:
        """Names in the last comment above the data, as in NumPy's "# x y"."""
        for line, (_, text) in self._comments:
            for names in (text.lstrip("#%/ ").split(self._separator), text.split()[1:], text.split(self._separator)):
                if not self.names and len(_texts(names)) == len(names) == self.width and not self._tally(names)[0]:
                    self.names, self._skipped = names, {line: "Took the names from a comment"}

    def _refuse_numbers_as_names(self) -> None:
        first, *others = self._wide
        if others and _steps_evenly(self._rows[first]) and not any(_steps_evenly(self._rows[i]) for i in others):
            fault = f"{shown(', '.join(self._rows[first]))} could be names or data"
            raise TableError(f"{self._name}, line {self._lines[first]}: {fault}. Say which: --header or --no-header.")

    def data(self, rows: Iterable[Row], note: Callable[[str, int, list[str]], None]) -> Iterator[Row]:
        """The rows of data, all of one width. Any other row, and any change, goes to ``note``."""
        last, totals = deque[Row](), set[str]()
        for line, cells in rows:
            first = cells[0]
            if not first.strip() and not _texts(cells):
                note("Skipped as empty", line, [])
            elif line < self._start:
                if what := self._skipped.get(line, f"Skipped as a {'comment' if first[:1] == '#' else 'title'}"):
                    note(what, line, cells)
            elif first[:1] == "#" and self._is_comment(cells):
                note("Skipped as a comment", line, cells)
            elif cells == self.names and self._tally(cells)[1]:
                note("Skipped as a repeat of the header", line, cells)
            else:
                last.append((line, cells))
                if len(last) > _FOOTER:
                    line, cells = last.popleft()
                    totals.update(filter(_TOTAL.fullmatch, cells[:2]))
                    yield (line, cells) if len(cells) == self.width else self._evened(line, cells, note)
        footer = list[Row]()
        while len(last) > 1 and self._is_footer(last[-1][1], {*totals, *chain(*(r[1] for r in [*last][:-1]))}):
            footer.insert(0, last.pop())
        for row in footer:
            note("Skipped as a footer", *row)
        yield from (self._evened(*row, note) for row in last)

    def _is_comment(self, cells: list[str]) -> bool:
        """Or else it is a label, such as the color #f00."""
        alone = len(_texts(cells)) == 1 < self.width
        return cells[0] == COMMENT or (look(cells[0]) != "missing" and (0 in self._valued or alone))

    def _is_footer(self, cells: list[str], above: set[str]) -> bool:
        """If "Total" is among the cells ``above`` a last row, that is a category."""
        (first, *others), (values, words) = _texts(cells), self._tally(cells)
        if _TOTAL.fullmatch(first):
            return bool(words or values) and not any(cell in above for cell in cells if cell.strip() == first)
        if words and _SUMMARY.fullmatch(first):
            return True
        remark = not others and self.width > 1 and (words > 0 or first.count(" ") > 1)
        remark |= words > 1 and all(" " in cell for cell in (first, *others))  # one below each of several columns
        return values < max(words, 1) and (remark or len(cells) != self.width) and look(first) == "word"

    def _evened(self, line: int, cells: list[str], note: Callable[[str, int, list[str]], None]) -> Row:
        width, extra = self.width, _texts(cells[self.width :])
        # Words after a row whose values are all in place cannot have slid there from a cell that holds the separator.
        remark = extra and self._ends_in_values and look(cells[width - 1]) != "word" == look(extra[0])
        if remark and not self._tally(cells)[1]:
            note("Ignored a remark after the last cell", line, extra)
        elif extra or (self._separator == " " and len(cells) < width):  # spaces cannot say which cell is missing
            fault = f"{shown((self._separator or ', ').join(cells))} has {len(cells)} cells where the table has {width}"
            way = "Correct it, put quotes round a cell that holds the separator, or name the --separator"
            raise TableError(f"{self._name}, {self.unit} {line}: {fault}. {way}.")
        elif len(cells) < width:
            note("Filled up with missing cells", line, cells)
        return line, cells[:width] + [""] * (width - len(cells))


def is_count(cells: Iterable[str]) -> bool:
    """Whether these are row numbers, as pandas and R write them."""
    listed = [cell.strip() for cell in cells]
    return any(listed == [str(i) for i in range(start, start + len(listed))] for start in (0, 1))


def _texts(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _extent(cells: list[str]) -> int:
    """The position, from 1, of the last cell that holds anything."""
    return max((position for position, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _steps_evenly(cells: list[str]) -> bool:
    """Whether these could be the names 0, 1, 2 or 1990, 1995, 2000."""
    numbers = [int(cell) for cell in _texts(cells) if re.fullmatch(r"\d{1,4}", cell, re.A)]
    steps = {after - before for before, after in pairwise(numbers)}
    if len(numbers) < max(3, len(_texts(cells)) - 1) or len(steps) > 1:
        return False
    return (numbers[0], *steps) == (0, 1) or (numbers[0] >= 200 and min(steps) > 0)
