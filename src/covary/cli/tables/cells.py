"""What a cell or a column's name holds, whatever its spelling. Patterns serve both `re` and Arrow, in any case."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covary.cli.tables.dates import DATE, TIME
from covary.cli.tables.numbers import match_number

# Nobody names a category like this, whereas "None", "Na" or "-" may well be one.
NO_CATEGORY = r"|nan|nat|n/a|null|<na>|\\n|\?+|\*{3,}|#(?:n/?a|div/0!|value!|ref!|num!|null!|name\?)"
MISSING = NO_CATEGORY + r"|n\.?a\.?|n\.d\.|-nan|none|nil|missing|##+|:(?: [a-z]+)?|(?-i:MM|\[[cuxz]\]|\((?:NA|[DSX])\))"
MISSING += "|[-.*\u2013\u2014\u2026\u2212\uff0d]+"
_SIGNS = str.maketrans("\u2010\u2011\u2012\u2013\u2212\u2019", "-----'")

Look = Literal["missing", "value", "word"]


def narrowed(cell: str) -> str:
    """With ASCII in place of full-width digits, no-break spaces and typographic signs. No value is very long."""
    if cell.isascii():
        return cell[:100] + "…" * (len(cell) > 100)
    # Normalizing everything would turn ten squared into 102.
    plain = (c if unicodedata.category(c) in ("No", "Lm") else unicodedata.normalize("NFKC", c) for c in cell[:100])
    return "".join(plain).translate(_SIGNS) + "…" * (len(cell) > 100)


@lru_cache(maxsize=4096)
def look(cell: str) -> Look:
    """A rough type for the cell, enough to tell a header from data."""
    cell = narrowed(" ".join(cell.split()))
    if re.fullmatch(MISSING, cell, re.I):
        return "missing"
    return "value" if match_number(cell) or DATE.fullmatch(cell) or TIME.fullmatch(cell) else "word"


def matching(cells: pa.Array, pattern: str) -> np.ndarray:
    """Which cells match the pattern in full."""
    return pc.match_substring_regex(cells, f"(?i)^(?:{pattern})$").fill_null(False).to_numpy(zero_copy_only=False)


def as_text(column: pa.Array) -> pa.Array:
    try:
        return pc.cast(column, pa.large_string()).fill_null("")
    except pa.ArrowException:  # Parquet's lists and raw bytes, which can still be passed through or ignored
        return pa.array(["" if cell is None else str(cell) for cell in column.to_pylist()], pa.large_string())


def tidy(name: str) -> str:
    name = re.sub(r"^'(?=\s*[-=+@])|[\0\ufeff\u200b]", "", name)
    return " ".join(unicodedata.normalize("NFC", name).split())


def key(name: str) -> str:
    """A normal form of the name, which its different spellings share."""
    return unicodedata.normalize("NFKC", tidy(name)).casefold()


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with _2, _3, ... after each repeat."""
    names = list(names)
    taken, seen = set(names), Counter[str]()
    for position, name in enumerate(names):
        seen[name] += 1
        while seen[name] > 1 and f"{name}_{seen[name]}" in taken:
            seen[name] += 1
        if seen[name] > 1:
            names[position] = f"{name}_{seen[name]}"
            taken.add(names[position])
    return names
