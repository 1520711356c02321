"""Which columns and rows of a table a fit uses, and why not the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from covary.automatic.columns import Column
from covary.automatic.fitting import MAX_CLASSES
from covary.automatic.inputs import wild_cells
from covary.cli.series import FEWEST_TIMES, as_numbers, series_keys, time_axis
from covary.cli.tables import Axis, Kind, Table, find_axis, read_axis
from covary.cli.wording import counted
from covary.errors import TableError

FEWEST_ROWS = 3
_FEWEST_ORIGINALS = 20
_FEWEST_STEPS = 10  # over fewer, a real input may well rise evenly


class Request(NamedTuple):
    """The flags, with columns as the user spelled them."""

    targets: Sequence[str]
    features: Sequence[str] = ()
    ignore: Sequence[str] = ()
    categories: Sequence[str] = ()
    numbers: Sequence[str] = ()
    classify: bool = False
    time: str | None = None
    holdout: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class Selection:
    """The inputs ``x`` and targets ``y`` of the kept rows, and the reasons for all that was left out."""

    x: pd.DataFrame
    y: pd.DataFrame
    plausible: pd.DataFrame
    """``x`` without the cells that a fit takes for errors, such as a date in the wrong century."""
    lines: np.ndarray
    """Each kept row's line in the source."""
    originals: np.ndarray
    """Each row's own position, or that of the row that it is a copy of."""
    time: str | None
    """The input that is the time axis."""
    axis: Axis | None
    """The columns that were read as one column of dates."""
    held_out: np.ndarray
    """Whether each kept row is held out."""
    kinds: dict[str, Kind]
    """Of every column that was read."""
    left_out: dict[str, str]
    """The reason for each column that is neither an input nor a target."""
    dropped: list[dict[str, Any]]
    warnings: list[str]

    @property
    def classifies(self) -> bool:
        return self.kinds[self.y.columns[0]] == "category"

    @property
    def categorical(self) -> list[str]:
        return [name for name in self.x if self.kinds[name] == "category"]

    @property
    def continuous(self) -> list[str]:
        return [name for name in self.x if self.kinds[name] != "category"]

    @cached_property
    def times(self) -> np.ndarray:
        """The time axis as numbers. It is NaN where a time is missing or not plausible."""
        return as_numbers(self.plausible[self.time])

    @cached_property
    def keys(self) -> list[str]:
        """The inputs that name the series of a panel."""
        return series_keys(self.plausible, self.time, self.categorical) if self.time else []


def select(table: Table, request: Request) -> Selection:
    """Apply the flags, drop unusable rows and columns, and choose the held-out rows."""
    targets, features = _names(table, request.targets), _names(table, request.features)
    labeled = _names(table, request.categories) + (targets if request.classify else [])
    left_out = _unwanted(table, targets, features, _names(table, request.ignore))
    inputs = [name for name in table.names if name not in targets and name not in left_out]
    numeric = _names(table, request.numbers)
    if clash := [name for name in numeric if name in labeled]:
        raise TableError(f"The column {clash[0]!r} cannot be read both as numbers and as categories.")
    given: dict[str, Any] = dict.fromkeys(numeric, "number") | dict.fromkeys(labeled, "category")
    axis = find_axis(table, [name for name in inputs if name not in given])
    joined = dict.fromkeys(axis.forms, axis.name) if axis else {}
    left_out |= {part: f"joined into {name}" for part, name in joined.items() if part != name}
    inputs = list(dict.fromkeys(joined.get(name, name) for name in inputs))
    features = [joined.get(name, name) for name in features]
    parsed = {
        name: read_axis(table, axis) if axis and name == axis.name else table.column(name, given.get(name))
        for name in targets + inputs
    }
    kinds = {name: column.kind for name, column in parsed.items()}
    _check_targets(targets, kinds)

    dropped: list[dict[str, Any]] = []
    frame = pd.DataFrame({name: column.values for name, column in parsed.items()})
    for name in targets:
        frame = _without(frame, frame[name].isna(), name, table.lines, dropped)
    _check_enough(frame, dropped)
    date = next((frame[name] for name in inputs if kinds[name] == "date" and frame[name].notna().all()), None)
    for name in inputs:
        if reason := _unusable(frame[name], kinds[name], name in features, name in labeled, date):
            left_out[name] = reason
    used = [name for name in inputs if name not in left_out]
    if not used:
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in list(left_out.items())[:10])
        raise TableError(f"No column is left to predict from ({reasons or 'the table has only the target'}).")
    frame = _without(frame, frame[used].isna().all(axis=1), used[0] if len(used) == 1 else None, table.lines, dropped)
    _check_enough(frame, dropped)

    x, y = frame[used].reset_index(drop=True), frame[targets].reset_index(drop=True)
    labels = y[targets[0]] if kinds[targets[0]] == "category" else None
    if labels is not None:
        _check_classes(labels)
    plausible = _plausible(x, y if labels is None else pd.get_dummies(labels), kinds)
    time, originals = _time(table, plausible, kinds, request.time), _originals(x, y)
    held_out = _choose_held_out(plausible, labels, time, originals, request)
    warnings = [warning for name in targets + used for warning in parsed[name].warnings]
    warnings += _data_warnings(y, labels, originals, held_out)
    return Selection(
        x, y, plausible, table.lines[frame.index], originals, time, axis, held_out, kinds, left_out, dropped, warnings
    )


def _names(table: Table, wanted: Sequence[str]) -> list[str]:
    """Each text is one name if it can be, and otherwise a comma list."""
    found = []
    for text in wanted:
        try:
            found.append(table.find(text))
        except TableError:
            parts = [part for part in text.split(",") if part.strip()]
            if not parts:
                raise
            found += map(table.find, parts)
    return list(dict.fromkeys(found))


def _unwanted(table: Table, targets: list[str], features: list[str], ignored: list[str]) -> dict[str, str]:
    """The columns that the flags leave out, each with its reason."""
    for flag, names in {"--target": targets, "--ignore": ignored}.items():
        if clash := [name for name in names if name in features]:
            raise TableError(f"The column {clash[0]!r} is named in both {flag} and --features. Keep one of them.")
    others = [name for name in table.names if name not in features + targets] if features else []
    return dict.fromkeys(others, "not in --features") | {name: "in --ignore" for name in ignored if name not in targets}


def _check_targets(targets: list[str], kinds: dict[str, Kind]) -> None:
    for name in targets:
        if kinds[name] == "date":
            raise TableError(f"The target {name!r} holds dates. A target must hold numbers or class labels.")
        if kinds[name] == "category" and len(targets) > 1:
            raise TableError(f"The target {name!r} holds class labels, so it must be the only --target.")


def _check_classes(labels: pd.Series) -> None:
    if (count := labels.nunique()) < 2:
        raise TableError(f"The target {labels.name!r} is {labels[0]!r} in every usable row: there is nothing to learn.")
    if count > MAX_CLASSES:
        raise TableError(f"The target {labels.name!r} has {count:,} classes, over the limit of {MAX_CLASSES}.")


def _plausible(x: pd.DataFrame, targets: pd.DataFrame, kinds: dict[str, Kind]) -> pd.DataFrame:
    def masked(name: str) -> pd.Series:
        cells = torch.tensor(as_numbers(x[name])[:, None], device="cpu")
        return x[name].mask(wild_cells(cells, [Column(name, kinds[name])], targets.to_numpy()).numpy()[:, 0])

    return pd.DataFrame({name: x[name] if kinds[name] == "category" else masked(name) for name in x})


def _without(
    frame: pd.DataFrame, lost: pd.Series, column: str | None, lines: np.ndarray, dropped: list[dict[str, Any]]
) -> pd.DataFrame:
    """The other rows. The lost ones join ``dropped``, as lacking that column or else every input."""
    if at := lines[frame.index[lost]].tolist():
        dropped.append(
            {"reason": f"{column or 'every input'} is missing", "column": column, "count": len(at), "lines": at}
        )
    return frame[~lost]


def _check_enough(frame: pd.DataFrame, dropped: list[dict[str, Any]]) -> None:
    if len(frame) < FEWEST_ROWS:
        causes = "".join(f" In {counted(group['count'], 'row')}, {group['reason']}." for group in dropped[:3])
        raise TableError(f"A fit needs {FEWEST_ROWS} usable rows, and the table has {len(frame)}.{causes}")


def _unusable(values: pd.Series, kind: str, named: bool, labeled: bool, date: pd.Series | None) -> str | None:
    """Why an input is left out. ``named`` is whether it is in --features, and ``labeled`` in --category."""
    counts = values.value_counts()
    if counts.empty or (counts.sum() < len(values) / 2 and not named):
        return f"missing in {len(values) - counts.sum():,} of {counted(len(values), 'row')}"
    if len(counts) == 1:
        return "constant"
    if kind == "category" and (counts == 1).sum() > counts.sum() / 2 and not (named or labeled):
        return "identifiers: most values occur once"
    if kind == "number" and not named and date is not None and _restates(values, date):
        return f"the same as {date.name}, in other units"
    return None


def _restates(values: pd.Series, date: pd.Series) -> bool:
    """Whether the column is linear in the date, like a decimal year. It would hide that the table is a series."""
    known = values.notna()
    numbers, seconds = values[known].to_numpy(), (date - date.min()).dt.total_seconds()[known].to_numpy()
    steps = np.diff(np.unique(seconds))
    if len(steps) < _FEWEST_STEPS:
        return False
    numbers = numbers / np.abs(numbers).max()  # or their range could overflow
    misses = seconds - np.polynomial.Polynomial.fit(numbers, seconds, deg=1)(numbers)
    return np.abs(misses).max() < min(np.median(steps) / 2, steps.sum() / 500)


def _time(table: Table, x: pd.DataFrame, kinds: dict[str, Kind], wanted: str | None) -> str | None:
    if wanted is None:
        return time_axis(x, kinds)
    if wanted.lower() == "none" and wanted not in table.names:
        return None
    name = wanted if wanted in x else table.find(wanted)
    if name not in x or kinds[name] == "category" or x[name].nunique() < FEWEST_TIMES:
        raise TableError(
            f"--time takes an input with at least {FEWEST_TIMES} numbers or dates, and {name!r} is not one."
        )
    return name


def _originals(x: pd.DataFrame, y: pd.DataFrame) -> np.ndarray:
    """Each row's position, or that of the first row that it repeats if the table holds copies."""
    codes = pd.util.hash_pandas_object(x.join(y), index=False).to_numpy()
    _, first, own = np.unique(codes, return_index=True, return_inverse=True)
    copies = len(x) - len(first)
    # Few distinct inputs with few distinct targets repeat by chance, as they will in new data.
    is_copied = copies > len(x) / 20 and copies >= 0.9 * x.duplicated().sum() and len(first) >= _FEWEST_ORIGINALS
    return first[own] if is_copied else np.arange(len(x))


def _choose_held_out(
    x: pd.DataFrame, labels: pd.Series | None, time: str | None, originals: np.ndarray, request: Request
) -> np.ndarray:
    if not request.holdout:
        return np.zeros(len(x), bool)
    if time:
        times = as_numbers(x[time])
        known = np.sort(times[~np.isnan(times)])
        held_out = times >= known[-max(1, round(request.holdout * len(known)))]  # a time is never on both sides
    else:
        order = np.random.default_rng(request.seed).permutation(np.unique(originals))
        count = max(1, round(request.holdout * len(order)))
        if labels is not None:  # every class keeps a row to learn from
            order = order[labels.iloc[order].duplicated().to_numpy()]
        held_out = np.isin(originals, order[-count:])
    if (left := (~held_out).sum()) < FEWEST_ROWS:
        raise TableError(f"--holdout {request.holdout:g} leaves {left} of {len(x):,} rows to fit. Hold out fewer.")
    return held_out


def _data_warnings(
    y: pd.DataFrame, labels: pd.Series | None, originals: np.ndarray, held_out: np.ndarray
) -> Iterator[str]:
    yield from (f"The target {name!r} is {y[name][0]:g} in every row." for name in y if y[name].nunique() == 1)
    if copies := len(y) - len(np.unique(originals)):
        yield f"{copies:,} of {len(y):,} rows repeat another exactly. No row is scored by a fit that holds its copy."
    if labels is not None and (unseen := sorted(set(labels[held_out]) - set(labels[~held_out]))):
        yield f"Only held-out rows have the class {unseen[0]!r}, so the model cannot predict it."
