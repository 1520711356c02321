"""`covary predict`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from covary.automatic import model_file
from covary.automatic.models import checked_device
from covary.cli.outputs import refuse_input
from covary.cli.points import decoded, grid_rows, horizon_rows, plausible_range
from covary.cli.series import as_numbers
from covary.cli.tables import Axis, Reading, Table, TableWriter, read_axis, stream_table
from covary.cli.terminal import Messages, messages
from covary.cli.wording import at_lines, counted
from covary.errors import TableError

_LINES_KEPT, _PIECE_ROWS, _LEVEL = 1000, 50_000, 0.95

Pieces = Iterator[tuple[pd.DataFrame, pd.DataFrame]]
"""Rows as text, and the same rows as the model's inputs."""


class Query(NamedTuple):
    """What to predict. One of the first three is given."""

    table: str | None
    horizon: int | None
    grid: int | None
    level: float | None
    latent: bool


def predict(path: Path, query: Query, reading: Reading, output: Path | None, device: str) -> None:
    """Write each row with its predictions, a piece at a time."""
    if output:
        refuse_input(output, [path, *filter(None, [query.table])], "the predictions")
    with messages() as console:
        rows = 0
        with TableWriter(output) as writer:
            model = model_file.read(path, checked_device(device))
            if model.classes is not None and (query.level or query.latent):
                raise ValueError(f"{path} is a classifier, which has no intervals. Leave out --level and --latent.")
            pieces = (
                _made(model, query, console) if query.table is None else _read(model, query.table, reading, console)
            )
            for text, x in pieces:
                writer.write(text, _predictions(model, x.dropna(how="all"), query).reindex(x.index))
                rows += len(x)
                if output:
                    console.stage(f"Predicted {counted(rows, 'row')}", logged=False)
        if output:
            console.terminal.say(f"Wrote {counted(rows, 'row')} to {output}.")


def _recorded(model: Any, key: str) -> Any:
    """What `covary fit` noted. Metadata is any JSON that the file's writer chose."""
    own = model.metadata.get("command_line")
    return own.get(key) if isinstance(own, dict) else None


def _axis(model: Any) -> Axis | None:
    match _recorded(model, "axis"):
        case {"name": str(name), "forms": dict(forms)} if forms and all(
            isinstance(form, str) for form in forms.values()
        ):
            return Axis(name, forms) if name in [column.name for column in model.columns] else None
    return None


def _made(model: Any, query: Query, console: Messages) -> Pieces:
    if query.horizon:
        x = horizon_rows(model, query.horizon, _recorded(model, "time"))
        if _recorded(model, "held_out"):
            console.warn(
                "The forecast starts where the fitted rows end. To go on from the table's end, fit without --holdout."
            )
    else:
        x = grid_rows(model, query.grid or 0)
    text = decoded(model, x)
    x = x.assign(**{column.name: text[column.name] for column in model.columns if column.kind == "category"})
    for start in range(0, len(x), _PIECE_ROWS):
        yield text.iloc[start : start + _PIECE_ROWS], x.iloc[start : start + _PIECE_ROWS]


def _read(model: Any, source: str, reading: Reading, console: Messages) -> Pieces:
    if isinstance(marks := _recorded(model, "na"), list):
        reading = replace(reading, na=(*map(str, marks), *reading.na))
    partial = "The intervals of {} with a missing input allow for that ({})."
    if model.classes is not None:
        partial = "The probabilities of {} with a missing input allow for that ({})."
    empty = "No prediction for {} where every input is missing ({})."
    far = "Suspect: {} with an input far outside the fitted range, where predictions mean little ({})."
    gaps = dict.fromkeys([partial, empty, far], (0, list[int]()))
    low, high = plausible_range(model)
    axis = _axis(model)
    parts = {axis.name: list(axis.forms)} if axis else {}
    expected = [part for column in model.columns if model.named for part in parts.get(column.name, [column.name])]
    for table in stream_table(source, reading, expected):
        x = _inputs(model, table, axis, console)
        yield table.text(), x
        some, every = x.isna().any(axis=1).to_numpy(), x.isna().all(axis=1).to_numpy()
        numbers = np.array([as_numbers(x[name]) for name in low.index]).reshape(len(low), len(x)).T
        outside = ((numbers < low.to_numpy()) | (numbers > high.to_numpy())).any(1)
        for (message, (count, lines)), rows in zip(list(gaps.items()), [some & ~every, every, outside], strict=True):
            gaps[message] = count + int(rows.sum()), (lines + table.lines[rows].tolist())[:_LINES_KEPT]
    for message, (count, lines) in gaps.items():
        if count:
            console.warn(message.format(counted(count, "row"), at_lines(lines, count)))


def _inputs(model: Any, table: Table, axis: Axis | None, console: Messages) -> pd.DataFrame:
    """The table's columns, typed and ordered as the model's were."""
    plain = [column for column in model.columns if axis is None or column.name != axis.name]
    inputs = [column.name for column in plain]
    try:
        names = _by_name(table, inputs)
    except TableError:
        if model.named:
            raise
        if len(table.names) < len(inputs):
            needed = counted(len(inputs), "column")
            raise TableError(f"The model takes {needed}, and the table has {len(table.names)}.") from None
        names = list(table.names[: len(inputs)])
        console.warn(f"The model's inputs have no names, so they are taken as {', '.join(names)}.")
    parsed = {column.name: table.column(name, column.kind) for name, column in zip(names, plain, strict=True)}
    if axis:
        parsed[axis.name] = read_axis(table, axis)
    for warning in chain(*(column.warnings for column in parsed.values())):
        console.warn(warning)
    for note in table.notes:
        console.terminal.say(note)
    return pd.DataFrame({column.name: parsed[column.name].values for column in model.columns})


def _by_name(table: Table, inputs: list[str]) -> list[str]:
    """The table's name for each of the model's inputs."""
    found: dict[str, str] = {}
    try:
        for name in inputs:
            match = table.find(name, by_position=False)
            if (other := found.setdefault(match, name)) != name:
                raise TableError(f"It has only {match!r} for both {other!r} and {name!r}.")
    except TableError as error:
        raise TableError(f"The model needs a column that the table lacks. {error}") from None
    return list(found)


def _predictions(model: Any, x: pd.DataFrame, query: Query) -> pd.DataFrame:
    if model.classes is not None:
        classes = model.classes.astype(str)
        probabilities = model.probabilities(model.encode(x)).cpu().numpy() if len(x) else np.empty((0, len(classes)))
        added = pd.DataFrame(probabilities, x.index, [f"probability_{name}" for name in classes])
        added.insert(0, "predicted", classes[probabilities.argmax(1)].astype(object))
        return added
    prefixes = [f"{name}_" for name in model.targets] if len(model.targets) > 1 else [""]
    names = [prefix + name for prefix in prefixes for name in ("mean", "std", "lower", "upper")]
    if not len(x):
        return pd.DataFrame(columns=names, dtype=float)
    tail = (1 - (query.level or _LEVEL)) / 2
    parts = [
        part.cpu().numpy()
        for each in model.predict(model.encode(x), query.latent)
        for part in (each.mean, each.variance.sqrt(), *each.quantiles([tail, 1 - tail]).T)
    ]
    return pd.DataFrame(np.column_stack(parts), x.index, names)
