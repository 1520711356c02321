"""`covary fit`."""

from dataclasses import replace
from typing import Any

import covary
from covary._runtime.extras import require
from covary.cli import report
from covary.cli.facts import as_json, gather
from covary.cli.outputs import Outputs
from covary.cli.scoring import assess
from covary.cli.selection import Request, Selection, select
from covary.cli.tables import Reading, read_table
from covary.cli.terminal import messages
from covary.errors import TableError


def fit(source: str, reading: Reading, request: Request, outputs: Outputs, options: dict[str, Any], json: bool) -> None:
    """Read the table, fit, save, score and report, and then plot and export. ``options`` go to the estimator."""
    with messages() as console:
        console.output().quiet = json
        console.stage("Reading the table", logged=False)
        table = read_table(source, reading)
        data = select(table, request)
        console.stage("Loading PyTorch", logged=False)
        estimator = _estimator(data, options)
        for warning in data.warnings:
            console.warn(warning)
        _learn(estimator, data)
        covary.save(estimator, outputs.model, metadata={"command_line": {"na": list(reading.na)}})
        console.stage("Scoring")
        results = assess(estimator, data)
        facts = gather(source, table, data, estimator, results)
        facts |= {"warnings": console.warnings, "model": str(outputs.model), "plot": None, "export": None}
        report.show(facts, console.output())

        try:
            if outputs.plot:
                console.stage("Plotting")
                require("covary.cli.plots", "cli", "--plot").draw(outputs.plot, estimator, data, results)
                facts["plot"] = str(outputs.plot)
                console.output().say(f"Wrote {outputs.plot}.")
            if outputs.export:
                console.stage("Exporting")
                exported = covary.export(estimator, outputs.export)
                facts["export"] = {"path": str(outputs.export), "errors": exported.errors, "summary": str(exported)}
                console.output().say_lines(str(exported))
        finally:  # the model is saved, so a script learns of it even if these fail
            if json:
                console.pause()
                print(as_json(facts))


def _estimator(data: Selection, options: dict[str, Any]) -> Any:
    estimators = require("covary.sklearn.estimators", "cli", "covary fit")
    limit = require("covary.automatic.fitting", "cli", "covary fit").MAX_CLASSES
    if not data.classifies:
        return estimators.GPRegressor(**options)
    if (count := data.y.iloc[:, 0].nunique()) > limit:
        raise TableError(f"The target {data.y.columns[0]!r} has {count:,} classes, over the limit of {limit}.")
    return estimators.GPClassifier(**options)


def _learn(estimator: Any, data: Selection) -> None:
    x, y = data.x[~data.held_out], data.y[~data.held_out]
    estimator.fit(x.astype(dict.fromkeys(data.categorical, "category")), y.squeeze(axis="columns"))
    # Times of day went in as hours, and `predict` and exports must know that.
    estimator.columns_ = tuple(replace(column, kind=data.kinds[column.name]) for column in estimator.columns_)
