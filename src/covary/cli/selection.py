"""Which columns and rows of a table a fit uses, and why not the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from covary.cli.tables import Parsed, Table
from covary.cli.terminal import counted
from covary.errors import TableError

_FEWEST_ROWS = 3


class Request(NamedTuple):
    """The flags, with columns as the user spelled them."""

    targets: Sequence[str]
    features: Sequence[str]
    ignore: Sequence[str]
    categories: Sequence[str]
    classify: bool
    holdout: float
    seed: int


@dataclass(frozen=True)
class Selection:
    x: pd.DataFrame
    y: pd.DataFrame
    held: np.ndarray
    """Whether each kept row is held out."""
    kinds: dict[str, str]
    """Of every column that was read."""
    left_out: dict[str, str]
    """The reason for each column that is neither an input nor a target."""
    dropped: list[dict[str, Any]]
    warnings: list[str]

    @property
    def classifies(self) -> bool:
        return self.kinds[self.y.columns[0]] == "category"

    @property
    def is_series(self) -> bool:
        return _is_series(self.x)


def select(table: Table, request: Request) -> Selection:
    targets, features, ignored, categories = (_names(table, wanted) for wanted in request[:4])
    for flags, both in [("--target and --features", targets), ("--ignore and --features", ignored)]:
        if clash := [name for name in both if name in features]:
            raise TableError(f"The column {clash[0]!r} is named in both {flags}. Keep one of them.")
    labelled = categories + targets * request.classify
    left_out = {name: "not in --features" for name in table.names if features and name not in features + targets}
    left_out |= {name: "in --ignore" for name in ignored if name not in targets}
    inputs = [name for name in table.names if name not in targets and name not in left_out]
    parsed = {name: table.column(name, "category" if name in labelled else None) for name in targets + inputs}
    _check_targets({name: parsed[name] for name in targets})
    frame = pd.DataFrame({name: column.values.reset_index(drop=True) for name, column in parsed.items()})

    dropped: list[dict[str, Any]] = []
    frame = _complete(frame, targets, table.lines, dropped)
    for name in inputs:
        if reason := _unusable(frame[name], parsed[name].kind, name in features, name in categories):
            left_out[name] = reason
    frame = _complete(frame, [name for name in inputs if name not in left_out], table.lines, dropped)
    left_out |= {name: "constant" for name in inputs if name not in left_out and frame[name].nunique() == 1}
    used = [name for name in inputs if name not in left_out]
    if not used:
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in list(left_out.items())[:10])
        raise TableError(f"No column is left to predict from ({reasons or 'the table has only the target'}).")

    x, y = frame[used].reset_index(drop=True), frame[targets].reset_index(drop=True)
    kinds: dict[str, str] = {name: column.kind for name, column in parsed.items()}
    labels = y[targets[0]] if kinds[targets[0]] == "category" else None
    if labels is not None and labels.nunique() < 2:
        raise TableError(f"The target {targets[0]!r} is {labels[0]!r} in every usable row: there is nothing to learn.")
    warnings = [warning for name in targets + used for warning in parsed[name].warnings]
    warnings += [f"The target {name!r} is {y[name][0]:g} in every row." for name in y if y[name].nunique() == 1]
    held = _held_out(x, labels, request)
    # Few distinct inputs with few distinct targets repeat by chance, and their scores are honest.
    if len(x) / 20 < (copies := int(frame.duplicated(used + targets).sum())) and copies >= 0.9 * x.duplicated().sum():
        warnings.append(
            f"{copies:,} of {len(x):,} rows repeat another exactly. Each helps to predict its copy, so the scores may "
            "be better than on new data."
        )
    if labels is not None and (unseen := sorted(set(labels[held]) - set(labels[~held]))):
        warnings.append(f"Only held-out rows have the class {unseen[0]!r}, so the model cannot predict it.")
    return Selection(x, y, held, kinds, left_out, dropped, warnings)


def _names(table: Table, wanted: Sequence[str]) -> list[str]:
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


def _check_targets(targets: dict[str, Parsed]) -> None:
    for name, column in targets.items():
        if column.kind == "date":
            raise TableError(f"The target {name!r} holds dates. A target must hold numbers or class labels.")
        if column.kind == "category" and len(targets) > 1:
            raise TableError(f"The target {name!r} holds class labels, so it must be the only --target.")


def _complete(frame: pd.DataFrame, names: list[str], lines: np.ndarray, dropped: list[dict[str, Any]]) -> pd.DataFrame:
    """The rows with a value in all these columns. Each other row joins ``dropped`` under the first that it lacks."""
    missing, keep = frame[names].isna(), np.ones(len(frame), bool)
    for name in names:
        if (lost := keep & missing[name].to_numpy()).any():
            at = lines[frame.index[lost]].tolist()
            dropped.append({"reason": f"{name} is missing", "column": name, "count": len(at), "lines": at})
            keep &= ~lost
    if keep.sum() < _FEWEST_ROWS:
        worst = sorted(dropped, key=lambda group: -group["count"])[:3]
        causes = "".join(f" {group['column']!r} is missing in {counted(group['count'], 'row')}." for group in worst)
        raise TableError(f"A fit needs {_FEWEST_ROWS} complete rows, and the table has {keep.sum()}.{causes}")
    return frame[keep]


def _unusable(values: pd.Series, kind: str, named: bool, labelled: bool) -> str | None:
    counts = values.value_counts()
    if counts.empty or (counts.sum() < len(values) / 2 and not named):
        return f"missing in {len(values) - counts.sum():,} of {counted(len(values), 'row')}"
    if len(counts) == 1:
        return "constant"
    if kind == "category" and (counts == 1).sum() > counts.sum() / 2 and not (named or labelled):
        return "identifiers: most values occur once"
    return None


def _is_series(x: pd.DataFrame) -> bool:
    return [dtype.kind for dtype in x.dtypes] == ["M"]


def _held_out(x: pd.DataFrame, labels: pd.Series | None, request: Request) -> np.ndarray:
    held = np.zeros(len(x), bool)
    if not request.holdout:
        return held
    count = max(1, round(request.holdout * len(x)))
    if _is_series(x):
        dates = x.iloc[:, 0].to_numpy()
        held = dates >= np.sort(dates)[-count]  # a date is never on both sides
    else:
        order = np.random.default_rng(request.seed).permutation(len(x))
        if labels is not None:  # every class keeps a row to learn from
            order = order[labels.iloc[order].duplicated().to_numpy()]
        held[order[-count:]] = True
    if (left := (~held).sum()) < _FEWEST_ROWS:
        raise TableError(f"--holdout {request.holdout:g} leaves {left} of {len(x):,} rows to fit. Hold out fewer.")
    return held
