"""`covary fit`."""

from dataclasses import replace
from typing import Any

import numpy as np

import covary
from covary._runtime.extras import require
from covary.automatic import model_file
from covary.cli import report
from covary.cli.facts import as_json, gather
from covary.cli.outputs import Outputs
from covary.cli.scoring import evaluate, learn
from covary.cli.selection import Request, select
from covary.cli.tables import Reading, read_table
from covary.cli.terminal import messages


def fit(source: str, reading: Reading, request: Request, outputs: Outputs, options: dict[str, Any], json: bool) -> None:
    """Read the table, fit, save, score and report, and then plot and export. ``options`` are those of the fit."""
    with messages() as console:
        console.output().quiet = json
        console.stage("Reading the table", logged=False)
        table = read_table(source, reading)
        data = select(table, request)
        for warning in data.warnings:
            console.warn(warning)
        with console.relaying():
            model = learn(data, np.flatnonzero(~data.held_out), options)
        recorded = {"na": list(reading.na), "time": data.time, "axis": data.axis and data.axis._asdict()}
        model = replace(model, metadata={"command_line": recorded | {"held_out": int(data.held_out.sum())}})
        model_file.write(model, outputs.model)
        evaluation = evaluate(model, data, options, console.stage)
        facts = gather(source, table, data, model, evaluation)
        facts |= {"warnings": console.warnings, "model": str(outputs.model), "plot": None, "export": None}
        report.show(facts, console.output())

        try:
            if outputs.plot:
                console.stage("Plotting")
                require("covary.cli.plots", "cli", "--plot").draw(outputs.plot, model, data, evaluation, facts)
                facts["plot"] = str(outputs.plot)
                console.output().say(f"Wrote {outputs.plot}.")
            if outputs.export:
                console.stage("Exporting")
                exported = covary.export(model, outputs.export)
                facts["export"] = {"path": str(outputs.export), "errors": exported.errors, "summary": str(exported)}
                console.output().say_lines(str(exported))
        finally:  # the model is saved, so a script learns of it even if these fail
            if json:
                console.pause()
                print(as_json(facts))
