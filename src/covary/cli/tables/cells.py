"""Patterns for the contents of one cell. They serve both Python's `re` and Arrow's RE2, and ignore letter case."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Nobody names a category like this, whereas "None", "Na" or "-" may well be one.
NO_CATEGORY = r"|nan|nat|n/a|null|<na>|\\n|\?+|\*{3,}|#(?:n/?a|div/0!|value!|ref!|num!|null!|name\?)"
MISSING = NO_CATEGORY + r"|n\.?a\.?|n\.d\.|-nan|none|nil|missing|##+|" + "[-.*\u2013\u2014\u2026]+"

UNIT = r"[%‰$€£¥₹]|usd|eur|gbp|chf|pp[mb]|°[cf]?|[kcmµμn]?[mgl][²³]?(?:/[a-z]{1,2}[23²³]?)?|[khm]?(?:pa|hz|wh)|kw|m?s"


def number(decimal: str) -> str:
    """The pattern of a number with this decimal mark, and perhaps marks between its thousands."""
    point, group = (r"\.", "[, ']") if decimal == "." else (",", "[. ']")
    grouped = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"  # the second is Indian
    return rf"[+-]?(?:(?:\d+|{grouped})(?:{point}\d*)?|{point}\d+)(?:e[+-]?\d+)?"


ANY_NUMBER = f"{number('.')}|{number(',')}"

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAME = rf"(?:{'|'.join(MONTHS)})(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)?\.?"
_DAY, _MONTH, _YEAR = r"(?:0?[1-9]|[12]\d|3[01])", r"(?:0?[1-9]|1[0-2])", r"[12]\d{3}"
_NTH, _GAP = rf"{_DAY}(?:st|nd|rd|th|\.)?", r"[-/, ]{0,2}"
_ORDERED = rf"(?:{_DAY}[-/.] ?{_MONTH}|{_MONTH}[-/.] ?{_DAY})[-/.] ?(?:\d{{4}}|\d\d)"
COMPACT = r"(?:1[89]|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_DAYS = (
    rf"\d{{4}}[-/.年]\d\d?[-/.月]\d\d?日?|{_ORDERED}|{COMPACT}|{_YEAR}[-/m年]{_MONTH}月?|{_MONTH}[-/]{_YEAR}"
    rf"|(?:{_NTH}{_GAP}{_NAME}{_GAP}|{_NAME}{_GAP}{_NTH}[-/, ]{{1,2}})(?:\d{{4}}|\d\d)|{_NAME}(?:{_GAP}\d{{4}}|-\d\d)"
    rf"|\d{{4}}{_GAP}{_NAME}(?:{_GAP}{_DAY})?|{_YEAR}[- ]?q[1-4]|q[1-4][- ]?{_YEAR}"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
CLOCK = r"(?P<hour>\d\d?)(?:[:.]?(?P<minute>[0-5]\d)(?:[:.]?(?P<second>[0-5]\d(?:[.,]\d+)?))?)? ?(?P<half>[ap]\.?m\.?)?"
_ZONE = r" ?(?P<zone>z|[a-z]{3,5})? ?(?P<offset>[+-]\d\d?(?::?[0-5]\d)?)?"
DATE = rf"{_WEEKDAY}(?P<day>{_DAYS})(?:(?:t|_|,? +| at ){CLOCK}{_ZONE})?"
TIME = r"(?:[01]?\d|2[0-4])(?::[0-5]\d(?::[0-5]\d(?:[.,]\d+)?)?|\.[0-5]\d\.[0-5]\d)(?: ?[ap]\.?m\.?)?|\d\d? ?[ap]m"

_MISSING = re.compile(MISSING, re.I)
_VALUE = re.compile(rf"[-(\N{{MINUS SIGN}}]?[$€£¥₹]? ?(?:{ANY_NUMBER})[-)]? ?(?:{UNIT})?|[+-]?inf|{DATE}|{TIME}", re.I)

Look = Literal["missing", "value", "word"]


@lru_cache(maxsize=4096)
def _look(cell: str) -> Look:
    return "missing" if _MISSING.fullmatch(cell) else "value" if _VALUE.fullmatch(cell) else "word"


def look(cell: str) -> Look:
    """A rough type for the cell, enough to tell a header from data."""
    cell = " ".join(cell.split())
    return "word" if len(cell) > 60 else _look(cell)


def usual_width(rows: list[list[Look]]) -> int:
    """The commonest length of the rows that hold values, or of all rows if none does. A tie goes to the longer."""
    widths = Counter(map(len, [row for row in rows if "value" in row] or rows))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def matching(cells: pa.Array, pattern: str) -> pa.Array:
    """Which cells match the pattern in full. A null cell gives null."""
    return pc.match_substring_regex(cells, f"(?i)^(?:{pattern})$")


def count(mask: pa.Array) -> int:
    return pc.sum(mask).as_py() or 0


def filled(cells: pa.Array) -> int:
    return len(cells) - cells.null_count


def all_match(cells: pa.Array, pattern: str) -> bool:
    """Whether there are cells that are not null, and all of them match the pattern."""
    return 0 < count(matching(cells, pattern)) == filled(cells)


def flags(mask: pa.Array) -> np.ndarray:
    return mask.fill_null(False).to_numpy(zero_copy_only=False)


def only(cells: pa.Array, mask: pa.Array) -> pa.Array:
    """The cells, with null wherever the mask is not true."""
    return pc.if_else(mask, cells, None)


def present(cells: pa.Array, missing: str, marks: Iterable[str]) -> pa.Array:
    """The cells without padding or the apostrophe that guards a formula, and with null for the missing ones."""
    cells = pc.utf8_trim(pc.utf8_trim_whitespace(cells), "\0\ufeff\u200b")
    if pc.any(pc.starts_with(cells, "'")).as_py():
        cells = pc.replace_substring_regex(cells, r"^'\s*([-=+@])", r"\1")
    marked = pc.is_in(cells, pa.array([mark.strip().encode(errors="replace") for mark in marks], cells.type))
    return only(cells, pc.invert(pc.or_(matching(cells, missing), marked)))


def normalized(cells: pa.Array, form: Literal["NFC", "NFKC"]) -> pa.Array:
    """The cells in a normal form of Unicode. Up to pyarrow 25, ``utf8_normalize`` leaves accents decomposed."""
    coded = cells.dictionary_encode()
    distinct = [unicodedata.normalize(form, cell) for cell in coded.dictionary.to_pylist()]
    return pa.array(distinct, cells.type).take(coded.indices)


def narrowed(cells: pa.Array) -> pa.Array:
    """The cells with ASCII in place of full-width digits, no-break spaces and typographic signs."""
    if count(pc.string_is_ascii(cells)) == filled(cells):
        return cells
    raised = pc.match_substring_regex(cells, r"\p{No}")  # normalizing would turn ten squared into 102
    cells = pc.if_else(raised, cells, normalized(cells, "NFKC"))
    return pc.replace_substring(pc.replace_substring_regex(cells, "[\u2010-\u2013\u2212]", "-"), "\u2019", "'")
