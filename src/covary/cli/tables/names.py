"""The names of columns: one spelling for each, and no two alike."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable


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
        if seen[name] > 1:
            while f"{name}_{seen[name]}" in taken:
                seen[name] += 1
            names[position] = f"{name}_{seen[name]}"
            taken.add(names[position])
    return names
