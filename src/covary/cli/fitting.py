"""`covary fit`."""

import json
from dataclasses import replace
from typing import Any

import covary
from covary._extras import require
from covary.cli import report
from covary.cli.outputs import Outputs
from covary.cli.scoring import assess
from covary.cli.selection import Request, select
from covary.cli.tables import Reading, read_table
from covary.cli.terminal import Terminal, messages
from covary.errors import TableError


def fit(
    source: str, reading: Reading, request: Request, outputs: Outputs, options: dict[str, Any], as_json: bool
) -> None:
    """``options`` are the estimator's."""
    terminal = Terminal()
    terminal.quiet = as_json
    with messages() as told:
        told.stage("Reading the table", logged=False)
        table = read_table(source, reading)
        data = select(table, request)
        told.stage("Loading PyTorch", logged=False)
        estimators = require("covary.sklearn.estimators", "cli", "covary fit")
        if data.classifies and (count := data.y.iloc[:, 0].nunique()) > estimators.MAX_CLASSES:
            raise TableError(
                f"The target {data.y.columns[0]!r} has {count:,} classes, over the limit of {estimators.MAX_CLASSES}."
            )
        estimator = (estimators.GPClassifier if data.classifies else estimators.GPRegressor)(**options)
        for warning in data.warnings:
            told.warn(warning)

        y = data.y if data.y.shape[1] > 1 else data.y.iloc[:, 0]
        coded = {name: "category" for name in data.x if data.kinds[name] == "category"}
        estimator.fit(data.x[~data.held].astype(coded), y[~data.held])
        # Times of day went in as hours, and `predict` and exports must know that.
        estimator.columns_ = tuple(replace(column, kind=data.kinds[column.name]) for column in estimator.columns_)
        covary.save(estimator, outputs.model, metadata={"command_line": {"na": list(reading.na)}})
        told.stage("Scoring")
        results = assess(estimator, data)
        facts = report.gather(source, table, data, estimator, results)
        facts |= {"warnings": told.warnings, "model": str(outputs.model), "plot": None, "export": None}
        told.pause()
        report.show(facts, terminal)

        try:
            if outputs.plot:
                told.stage("Plotting")
                require("covary.cli.plots", "cli", "--plot").draw(outputs.plot, estimator, data, results)
                facts["plot"] = str(outputs.plot)
                told.pause()
                terminal.say(f"Wrote {outputs.plot}.")
            if outputs.export:
                told.stage("Exporting")
                exported = covary.export(estimator, outputs.export)
                facts["export"] = {"path": str(outputs.export), "errors": exported.errors, "summary": str(exported)}
                told.pause()
                for line in str(exported).splitlines():
                    terminal.say(line)
        finally:  # the model is saved, so a script learns of it even if these fail
            told.pause()
            if as_json:
                print(json.dumps(report.plain(facts), indent=2))
