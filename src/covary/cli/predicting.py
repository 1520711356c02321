"""`covary predict`."""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import covary
from covary.cli.outputs import refuse_input
from covary.cli.scoring import moments
from covary.cli.tables import Reading, Table, TableWriter, stream_table
from covary.cli.tables.writing import Z95
from covary.cli.terminal import Messages, messages
from covary.cli.wording import at_lines, counted
from covary.errors import TableError

_LINES_KEPT = 1000


def predict(model: Path, source: str, reading: Reading, output: Path | None, device: str) -> None:
    """Stream the table in pieces, and write each row with its predictions. A row that lacks an input gets none."""
    if output:
        refuse_input(output, [model, source], "the predictions")
    with messages() as console:
        rows, gaps, gap_lines = 0, 0, list[int]()
        with TableWriter(output) as writer:
            estimator = covary.load(model, device)
            reading = replace(reading, na=(*_missing_codes(estimator.metadata_), *reading.na))
            for table in stream_table(source, reading, list(getattr(estimator, "feature_names_in_", ()))):
                x = _inputs(estimator, table, console)
                complete = x.notna().all(axis=1).to_numpy()
                writer.write(table.text(), _predictions(estimator, x[complete]).reindex(x.index))
                rows, gaps = rows + len(x), gaps + int((~complete).sum())
                gap_lines = (gap_lines + table.lines[~complete].tolist())[:_LINES_KEPT]
                if output:
                    console.stage(f"Predicted {counted(rows, 'row')}", logged=False)
        if gaps:
            console.warn(
                f"No prediction for {counted(gaps, 'row')} with a missing input ({at_lines(gap_lines, gaps)})."
            )
        if output:
            console.terminal.say(f"Wrote {counted(rows, 'row')} to {output}.")


def _missing_codes(metadata: dict[str, Any]) -> list[str]:
    """The fit's ``--na``. Metadata is any JSON that the file's writer chose."""
    match metadata:
        case {"command_line": {"na": [*codes]}}:
            return [str(code) for code in codes]
    return []


def _inputs(estimator: Any, table: Table, console: Messages) -> pd.DataFrame:
    """The table's columns, typed and named as the estimator's were."""
    inputs, named = [column.name for column in estimator.columns_], hasattr(estimator, "feature_names_in_")
    try:
        names = _by_name(table, inputs)
    except TableError:
        if named:
            raise
        if len(table.names) < len(inputs):
            needed = counted(len(inputs), "column")
            raise TableError(f"The model takes {needed}, and the table has {len(table.names)}.") from None
        names = list(table.names[: len(inputs)])
        console.warn(f"The model's inputs have no names, so they are taken as {', '.join(names)}.")
    parsed = [table.column(name, column.kind) for name, column in zip(names, estimator.columns_, strict=True)]
    for warning in chain(*(column.warnings for column in parsed)):
        console.warn(warning)
    for note in table.notes:
        console.terminal.say(note)
    return pd.concat([column.values for column in parsed], axis=1, keys=inputs if named else range(len(inputs)))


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


def _predictions(estimator: Any, x: pd.DataFrame) -> pd.DataFrame:
    if hasattr(estimator, "classes_"):
        classes = estimator.classes_.astype(str)
        probabilities = estimator.predict_proba(x) if len(x) else np.empty((0, len(classes)))
        added = pd.DataFrame(probabilities, x.index, [f"probability_{name}" for name in classes])
        added.insert(0, "predicted", classes[probabilities.argmax(1)].astype(object))
        return added
    targets = estimator.target_names_
    mean, std = moments(estimator, x) if len(x) else np.empty((2, 0, len(targets)))
    parts = {"mean": mean, "std": std, "lower": mean - Z95 * std, "upper": mean + Z95 * std}
    prefixes = [f"{name}_" for name in targets] if len(targets) > 1 else [""]
    columns = {prefix + name: part[:, i] for i, prefix in enumerate(prefixes) for name, part in parts.items()}
    return pd.DataFrame(columns, x.index)
