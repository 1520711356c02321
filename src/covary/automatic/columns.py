"""From a table's columns to raw numbers: dates become Unix seconds, times hours, and categories their codes."""

import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
from pandas.api import types

from covary.errors import GPInputWarning, NanError, TableError

MAX_COLUMNS, MAX_CATEGORIES = 2000, 1000
ENCODINGS = {
    "number": "as it is",
    "date": "float64 Unix seconds (UTC)",
    "time": "hours since midnight",
    "category": "code: index in categories",
}
_DURATIONS = {"timedelta", "timedelta64"}
_DATES = {"date", "datetime", "datetime64", "period"}
_NUMBERS = {"boolean", "complex", "decimal", "empty", "floating", "integer", "mixed-integer-float", *_DURATIONS}


@dataclass(frozen=True)
class Column:
    """One input of an estimator, as listed in its ``columns_``.

    Attributes:
        name: The table's name for it, or else ``x0``, ``x1`` and so on.
        kind: What it holds. Dates are encoded as Unix seconds, and times as hours since midnight.
    """

    name: str
    kind: Literal["number", "date", "time", "category"]
    categories: tuple[str, ...] = ()
    """A category's code is its position here. Any other whole number is a category that was never seen."""


def columns_of(table: Any) -> tuple[Column, ...]:
    """The name and kind of each column of a pandas frame. All the columns of a matrix are numbers."""
    if not 1 <= table.shape[1] <= MAX_COLUMNS:
        raise TableError(f"X has {table.shape[1]:,} columns, and must have from 1 to {MAX_COLUMNS:,}.")
    if not isinstance(table, pd.DataFrame):
        return tuple(Column(f"x{i}", "number") for i in range(table.shape[1]))
    named = all(isinstance(name, str) for name in table.columns)
    return tuple(_column(name if named else f"x{i}", cells) for i, (name, cells) in enumerate(table.items()))


def _column(name: str, cells: pd.Series) -> Column:
    inferred_type = types.infer_dtype(cells)
    if inferred_type in _DATES or inferred_type in _NUMBERS:
        return Column(name, "date" if inferred_type in _DATES else "number")
    if inferred_type == "time":
        return Column(name, "time")
    present = cells.dropna()
    if inferred_type != "categorical" and any(isinstance(cell, Real) for cell in present):
        word = next(cell for cell in present if not isinstance(cell, Real))
        raise TableError(f"Column {name!r} mixes numbers with {word!r}. Correct that, or give it the dtype 'category'.")
    if any(isinstance(cell, list | dict | np.ndarray) for cell in present):
        raise TableError(f"Column {name!r} holds several values in a cell. Give each a column of its own.")
    categories = tuple(sorted(set(map(_composed, _labels(present)))))
    if len(categories) > MAX_CATEGORIES:
        raise TableError(f"Column {name!r} has {len(categories):,} categories, over the limit of {MAX_CATEGORIES:,}.")
    spelled = pd.Series(categories, dtype=object).str.fullmatch(r"[-+]?\.?\d[-+.:\deETZ /]*")
    if inferred_type != "categorical" and 2 * spelled.sum() > len(categories):
        message = f"Column {name!r} holds numbers or dates as text, so each value counts as a category."
        warnings.warn(f"{message} Convert it, or give it the dtype 'category'.", GPInputWarning, stacklevel=2)
    return Column(name, "category", categories)


def _labels(cells: pd.Series) -> pd.Series:
    # One missing cell makes pandas hold whole numbers as floats, and 3.0 is still the category 3.
    return cells.astype(object).map(lambda c: str(int(c) if isinstance(c, float) and c.is_integer() else c))


def _composed(label: str) -> str:
    """The label in Unicode's composed form, since an accented letter may be stored as one character or as two."""
    return unicodedata.normalize("NFC", label)


def encoded(table: Any, columns: Sequence[Column]) -> np.ndarray:
    """The table as a float64 matrix ``[n, d]``, with NaN for missing cells. A matrix is taken to be encoded already."""
    if not isinstance(table, pd.DataFrame):
        return np.ascontiguousarray(table)
    if not len(table):
        raise TableError("X has no rows.")
    return np.column_stack([_numbers(table.iloc[:, i], column) for i, column in enumerate(columns)])


def instructions(columns: Sequence[Column]) -> list[str]:
    """How to do what `encoded` does, for whoever calls an exported file."""
    notes = [f"The columns of x are {', '.join(repr(column.name) for column in columns)}, in their own units."]
    notes.append("Pass NaN for a missing value.")
    for column in columns:
        if column.kind in ("date", "time"):
            notes.append(f"{column.name!r} is a {column.kind}: pass {ENCODINGS[column.kind]}.")
        elif column.kind == "category":
            codes = ", ".join(f"{code} for {name!r}" for code, name in enumerate(column.categories[:10]))
            more = ", and so on as the metadata lists" if len(column.categories) > 10 else ""
            notes.append(f"{column.name!r} is a category: pass its code, {codes}{more}, or -1 for a new one.")
    return notes


def _numbers(cells: pd.Series, column: Column) -> np.ndarray:
    """One column of `encoded`."""
    numbers, present = np.full(len(cells), np.nan), cells.notna().to_numpy()
    if present.any():
        numbers[present] = _present_numbers(cells if present.all() else cells[present], column)
    if (bad := np.isinf(numbers)).any():
        raise NanError(
            f"Column {column.name!r} holds {bad.sum()} infinite values of {len(bad)}, the first at index "
            f"{cells.index[bad.argmax()]}.\nCorrect them, or mark them as missing with NaN."
        )
    return numbers


def _present_numbers(cells: pd.Series, column: Column) -> np.ndarray:
    if column.kind == "category":
        labels = _labels(cells)
        # An older model file may have its categories decomposed, or in both spellings.
        exact = {name: code for code, name in enumerate(column.categories)}
        composed = {_composed(name): code for name, code in exact.items()}
        positions, distinct = pd.factorize(labels)
        codes = np.array([exact.get(label, composed.get(_composed(label), -1)) for label in distinct])[positions]
        if (codes < 0).any():
            unseen = ", ".join(map(repr, labels[codes < 0].unique()[:3]))
            message = f"Column {column.name!r} has categories that the fit never saw, such as {unseen}."
            warnings.warn(f"{message} They are predicted as new ones.", GPInputWarning, stacklevel=2)
        return codes.astype(np.float64)
    try:
        return _converted(cells, column.kind)
    except (TypeError, ValueError) as error:
        raise TableError(f"Column {column.name!r} must hold {column.kind}s: {str(error).splitlines()[0]}") from None


def _converted(cells: pd.Series, kind: str) -> np.ndarray:
    """Cells in the encoding of their ``kind``. Plain numbers are taken to be in it already."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(cells.cat.categories.dtype)
    inferred = types.infer_dtype(cells)
    if inferred in _DURATIONS and kind != "date":
        seconds = pd.to_timedelta(cells).dt.total_seconds().to_numpy(np.float64)
        return seconds / 3600 if kind == "time" else seconds
    if inferred == kind == "time":
        return np.array([t.hour + t.minute / 60 + (t.second + t.microsecond / 1e6) / 3600 for t in cells])
    if kind == "date" and inferred not in {*_NUMBERS, "time"}:
        cells = cells.dt.to_timestamp() if isinstance(cells.dtype, pd.PeriodDtype) else cells
        moments = pd.to_datetime(cells, utc=True, format="ISO8601").dt.tz_localize(None).dt.as_unit("us")
        return np.where(moments.isna(), np.nan, moments.to_numpy().astype(np.int64) / 1e6)
    if inferred in {*_DATES, *_DURATIONS, "time", "complex"}:
        raise TypeError(f"its values are of the type {inferred}.")
    return cells.to_numpy(np.float64)
