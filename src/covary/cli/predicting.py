"""`covary predict`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import covary
from covary.cli.outputs import check_output
from covary.cli.scoring import Z95, moments
from covary.cli.tables import Reading, Table, TableWriter, stream_table
from covary.cli.terminal import at_lines, counted, messages
from covary.errors import TableError

_LINES_KEPT = 1000


def predict(model: Path, source: str, reading: Reading, output: Path | None) -> None:
    if output and not (output.is_char_device() or output.is_fifo()):
        check_output(output, [model, source], "the predictions")
    with messages() as told:
        estimator = covary.load(model)
        kinds = {column.name: column.kind for column in estimator.columns_}
        reading = replace(reading, na=(*_missing_codes(estimator.metadata_), *reading.na))
        named = hasattr(estimator, "feature_names_in_")
        rows, gaps, gap_lines = 0, 0, list[int]()
        with TableWriter(output) as writer:
            for table in stream_table(source, reading, kinds if named else {}):
                names = _matched(table, list(kinds), named)
                parsed = {own: table.column(name, kinds[own]) for own, name in zip(kinds, names, strict=True)}
                x = pd.DataFrame({own: column.values.reset_index(drop=True) for own, column in parsed.items()})
                for warning in (warning for column in parsed.values() for warning in column.warnings):
                    told.warn(warning)
                for note in table.notes:
                    told.terminal.say(note)
                if not rows and not named and names != list(kinds):
                    told.terminal.say(f"The model's inputs have no names, so they are taken as {', '.join(names)}.")
                complete = x.notna().all(axis=1).to_numpy()
                added = _predictions(estimator, x[complete], named).reindex(x.index)
                writer.write(table.text().reset_index(drop=True), added)
                rows, gaps = rows + len(x), gaps + int((~complete).sum())
                gap_lines = (gap_lines + table.lines[~complete].tolist())[:_LINES_KEPT]
                if output:
                    told.stage(f"Predicted {counted(rows, 'row')}", logged=False)
        if gaps:
            told.warn(f"No prediction for {counted(gaps, 'row')} with a missing input ({at_lines(gap_lines, gaps)}).")
        if output:
            told.terminal.say(f"Wrote {counted(rows, 'row')} to {output}.")


def _missing_codes(metadata: dict[str, Any]) -> list[str]:
    """The fit's ``--na``. Metadata is any JSON that the file's writer chose."""
    match metadata:
        case {"command_line": {"na": [*codes]}}:
            return [str(code) for code in codes]
    return []


def _matched(table: Table, inputs: list[str], named: bool) -> list[str]:
    """The table's name for each of the model's inputs."""
    try:
        found = [table.find(name) for name in inputs]
        for name, match in zip(inputs, found, strict=True):
            if name.isdigit() and match != name:  # `find` took it for a position
                raise TableError(f"It is named {name!r}.")
        return found
    except TableError as error:
        if named:
            raise TableError(f"The model needs a column that the table lacks. {error}") from None
    if len(table.names) < len(inputs):
        raise TableError(f"The model takes {counted(len(inputs), 'column')}, and the table has {len(table.names)}.")
    return list(table.names[: len(inputs)])


def _predictions(estimator: Any, x: pd.DataFrame, named: bool) -> pd.DataFrame:
    inputs = x if named else x.set_axis(range(x.shape[1]), axis=1)
    if hasattr(estimator, "classes_"):
        classes = estimator.classes_.astype(str)
        probabilities = estimator.predict_proba(inputs) if len(x) else np.empty((0, len(classes)))
        added = pd.DataFrame(probabilities, x.index, [f"probability_{name}" for name in classes])
        added.insert(0, "predicted", classes[probabilities.argmax(1)].astype(object))
        return added
    targets = estimator.target_names_
    mean, std = moments(estimator, inputs) if len(x) else np.empty((2, 0, len(targets)))
    parts = {"mean": mean, "std": std, "lower": mean - Z95 * std, "upper": mean + Z95 * std}
    prefixes = [f"{name}_" for name in targets] if len(targets) > 1 else [""]
    columns = {prefix + name: part[:, i] for i, prefix in enumerate(prefixes) for name, part in parts.items()}
    return pd.DataFrame(columns, x.index)
