"""Writing predictions beside the rows that they belong to."""

import csv
import gzip
import math
import re
import sys
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, Self

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from covary._runtime.files import FileKind, atomic_write
from covary.cli.tables.cells import ANY_NUMBER, matching
from covary.cli.tables.names import distinct, key
from covary.cli.tables.numbers import plain
from covary.errors import TableError

_TEXT = pa.large_string()
# Any other name, such as out.txt, gets CSV. These would promise what the file is not.
_OTHER_FORMATS = {".xlsx", ".xlsm", ".xls", ".ods", ".json", ".jsonl", ".feather", ".covary", ".zip", ".bz2", ".xz"}
_FORMULA = r"^(?:[\t\r]|\s*[-=+@])"
_NUMBER = rf" *(?:{ANY_NUMBER}|-[$€£][\d.,]+) ?[%€]? *"
# How a header of predictions ends, with a line for each name. `_header` may have numbered a name.
Z95 = 1.959963984540054
_SAMPLE = 20
_ADDED = r"\n((.*_)?mean#\n(.*_)?std#\n(.*_)?lower#\n(.*_)?upper#|predicted#(\nprobability_.*){2,})\Z"


def _joined(*parts: pa.Array | str, between: str = "") -> pa.Array:
    texts = [pa.scalar(part, _TEXT) if isinstance(part, str) else part for part in (*parts, between)]
    return pc.binary_join_element_wise(*texts)


def _cells(column: pa.Array) -> pa.Array:
    """CSV cells, in which nothing can be taken for a formula, a separator or a comment."""
    cells = pc.cast(column, _TEXT).fill_null("")
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return cells
    if (numbers := plain(cells)) is not None and pc.all(pc.is_finite(numbers)).as_py():
        return cells
    formula = pc.match_substring_regex(cells, _FORMULA)
    if pc.any(formula).as_py():
        formula = pc.and_not(formula, matching(cells, _NUMBER))
        cells = pc.if_else(formula, _joined("'", cells), cells)
    special = pc.match_substring_regex(cells, r'[",;\t\r\n]|^\s*(?:[#%`]|//|sep=)')
    if pc.any(special).as_py():
        cells = pc.if_else(special, _joined('"', pc.replace_substring(cells, '"', '""'), '"'), cells)
    return cells


def _array(column: pd.Series) -> pa.Array:
    """With a type that is the same in every piece, even in one that has only missing cells."""
    if column.dtype.kind not in "fiub":
        return pa.chunked_array([pa.array(column.astype("string"), _TEXT)]).combine_chunks()
    return pa.array(column.to_numpy(), from_pandas=True)


def _header(own: list[str], added: list[str]) -> list[str]:
    """An added name gets _2 if the user has it already, in any letter case."""
    keys = distinct(map(key, own + added))[len(own) :]
    return own + [name + new.removeprefix(key(name)) for name, new in zip(added, keys, strict=True)]


def _is_interval(*cells: Any) -> bool:
    """Whether a mean, a deviation and two bounds are a normal 95% interval to the last digits, or are missing."""
    mean, std, lower, upper = (math.nan if cell in ("", None) else float(cell) for cell in cells)
    return math.isnan(mean) or abs(upper - lower - 2 * Z95 * std) <= 1e-6 * std + 3e-7 * abs(mean)


class TableWriter:
    """CSV, or by the path's suffix TSV, gzip or Parquet. The file appears only if the whole block succeeds."""

    def __init__(self, path: Path | None) -> None:
        """None is standard output."""
        self._path, name = path, path.name.lower() if path else ""
        self._packed, suffix = name.endswith(".gz"), Path(name.removesuffix(".gz")).suffix
        if suffix in _OTHER_FORMATS:
            raise TableError(f"Cannot write {path}: the formats are .csv, .tsv, .csv.gz and .parquet.")
        self._separator = {".tsv": "\t", ".tab": "\t", ".parquet": None, ".pq": None}.get(suffix, ",")
        self._names: list[str] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._file: Any = None
            if self._path is not None:
                device = self._path.is_char_device() or self._path.is_fifo()  # /dev/null is not ours to replace
                kind = FileKind("an earlier table of predictions", self._holds_predictions)
                draft = self._path if device else stack.enter_context(atomic_write(self._path, kind))
                self._file = stack.enter_context(draft.open("wb"))
            if self._packed:
                self._file = stack.enter_context(gzip.GzipFile("", "wb", 6, self._file, mtime=0))
            self._stack = stack.pop_all()
        return self

    def _holds_predictions(self, path: Path) -> bool:
        """Whether a file is in this writer's format, and its last columns are those that `covary predict` adds."""
        with gzip.open(path) if self._packed else path.open("rb") as file:
            if self._separator is None:
                book = pq.ParquetFile(file)
                names = book.schema_arrow.names
                rows = [[*row.values()] for batch in islice(book.iter_batches(_SAMPLE), 1) for row in batch.to_pylist()]
            else:
                names, *rows = islice(csv.reader(map(bytes.decode, file), delimiter=self._separator), _SAMPLE)
        if re.search(_ADDED.replace("#", r"(_\d+)?"), "\n".join(map(key, names))) is None:
            return False
        # A summary table may have the same headings.
        return "probability_" in key(names[-1]) or all(_is_interval(*row[-4:]) for row in rows)

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    def write(self, text: pd.DataFrame, added: pd.DataFrame) -> None:
        """More rows: the user's cells, and then the added columns, renamed where the user's have their names."""
        columns = [_array(column) for frame in (text, added) for _, column in frame.items()]
        first = not self._names
        if first:
            self._names = _header(list(text.columns), list(added.columns))
        if self._separator is None:
            table = pa.table(columns, names=self._names)
            if first:
                self._parquet = self._stack.enter_context(pq.ParquetWriter(self._file, table.schema))
            self._parquet.write_table(table.cast(self._parquet.schema))
            return
        lines = [self._separator.join(_cells(pa.array(self._names, _TEXT)).to_pylist())] if first else []
        lines += _joined(*map(_cells, columns), between=self._separator).to_pylist()
        content = "\n".join([*lines, ""])
        if file := self._file or getattr(sys.stdout, "buffer", None):  # UTF-8, whatever the locale
            file.write(content.encode())
            file.flush()
        else:
            sys.stdout.write(content)
