"""The source code in a TorchScript archive, and the lines of Python that it came from."""

import ast
import keyword
import re
import warnings
from bisect import bisect_right
from itertools import accumulate
from typing import Any

from covary.inspection.files.archive import Archive
from covary.inspection.records import Source
from covary.inspection.sources import recorded, user_source

# TorchScript lets an attribute be called "in". It becomes "IN", of the same length, since source lines go by offsets.
_KEYWORDS = "|".join(keyword.kwlist)
_DECLARED = re.compile(rf"^  (?:{_KEYWORDS}) : ".encode(), re.MULTILINE)
_READ = re.compile(rf"(?<=[\w)]\.)(?:{_KEYWORDS})$".encode(), re.MULTILINE)


class Code:
    """One file of classes and functions."""

    def __init__(self, archive: Archive, name: str) -> None:
        text = _DECLARED.sub(lambda found: found[0].swapcase(), archive.read(name))
        text = _READ.sub(lambda found: found[0].swapcase(), text)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about escapes in strings
            body = ast.parse(text, name).body
        self.definitions = {node.name: node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
        self._starts = [0, *accumulate(map(len, text.splitlines(keepends=True)))]
        self._strings: Any
        debug: Any = archive.unpickled(f"{name}.debug_pkl") if f"{name}.debug_pkl" in archive else []
        self._strings, self._ranges = debug[1:] if debug and debug[0] == "FORMAT_WITH_STRING_TABLE" else (None, debug)
        self._found: dict[int, Source | None] = {}

    def source(self, call: ast.Call) -> Source | None:
        """The line that a call was traced or scripted from."""
        offset = self._starts[(call.end_lineno or 1) - 1] + (call.end_col_offset or 1) - 1
        place = bisect_right(self._ranges, offset, key=lambda entry: entry[0]) - 1
        if place >= 0 and place not in self._found:
            (text, file, line), start, _ = self._ranges[place][1]
            if self._strings is not None:
                pieces = text.arguments[0] if hasattr(text, "arguments") else text
                text, file = "".join(self._strings[i] for i in pieces), self._strings[file]
            self._found[place] = recorded(text, read=False) or _scripted(text, file, line, start)
        return self._found.get(place)


def _scripted(text: str, file: str | None, first_line: int, start: int) -> Source | None:
    if not (text and file):
        return None
    row = text.encode()[:start].count(b"\n")
    return user_source([(file, first_line + row)], {(file, first_line + row): text.split("\n")[row].strip()})
