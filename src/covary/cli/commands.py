"""The commands and their flags. A docstring is a command's help."""

import gc
import json
import sys
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import covary
from covary._runtime.extras import require
from covary.inspection.files import read_file

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})


class Method(StrEnum):
    AUTO = "auto"
    DENSE = "dense"
    STATE_SPACE = "state-space"
    VECCHIA = "vecchia"
    VARIATIONAL = "variational"


class Precision(StrEnum):
    FLOAT64 = "float64"
    FLOAT32 = "float32"


_COLUMNS, _MODEL, _READING = "Columns", "Model", "Reading the table"


def _flag(names: str, metavar: str, text: str, panel: str | None = None, **more: Any) -> Any:
    return typer.Option(*names.split(), metavar=metavar, help=text, rich_help_panel=panel, show_default=False, **more)


_TABLE = "CSV, TSV, text, Excel or Parquet, plain or gzipped; - is standard input."
ModelName = Annotated[Path, typer.Argument(metavar="MODEL", help="A .covary file, from `covary fit` or covary.save.")]
Json = Annotated[bool, _flag("--json", " ", "Print the whole report as JSON.")]
Marks = Annotated[list[str] | None, _flag("--na", "MARK", "Another mark for a missing value. May repeat.", _READING)]
Separator = Annotated[str | None, _flag("--separator", "CHAR", "What stands between columns.", _READING)]
Decimal = Annotated[str | None, _flag("--decimal", "CHAR", "The decimal mark, a point or a comma.", _READING)]
Encoding = Annotated[str | None, _flag("--encoding", "NAME", "The text's encoding, such as cp1252.", _READING)]
Header = Annotated[bool | None, _flag("--header/--no-header", " ", "Whether a row names the columns.", _READING)]
Sheet = Annotated[str | None, _flag("--sheet", "NAME", "The sheet of a workbook.", _READING)]
DayFirst = Annotated[bool | None, _flag("--day-first/--month-first", " ", "How to read 01/02/2020.", _READING)]


def _version(asked: bool) -> None:
    if asked:
        print(f"covary {covary.__version__}")
        raise typer.Exit


def _share(value: float) -> float:
    if not 0 <= value < 1:
        raise typer.BadParameter(f"{value:g} is not a share of the rows between 0 and 1, such as 0.1")
    return value


def _level(value: float | None) -> float | None:
    if value is not None and not 0 < value < 1:
        raise typer.BadParameter(f"{value:g} is not a probability between 0 and 1, such as 0.9")
    return value


def _levels(text: str | None) -> list[float] | None:
    try:
        levels = None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        levels = [0]
    if levels and not all(0 < level < 1 for level in levels):
        raise typer.BadParameter(f"{text!r} is not a list such as 0.025,0.5,0.975", param_hint="'--quantiles'")
    return levels


def _seed(value: int) -> int:
    if not 0 <= value < 2**32:
        raise typer.BadParameter(f"{value} is not between 0 and {2**32 - 1}")
    return value


def _part(name: str) -> Any:
    """A sibling module, imported only now."""
    if (module := f"covary.cli.{name}") in sys.modules or not gc.isenabled():
        return require(module, "cli", "The command line")
    # Imports make a million lasting objects. Searching them for garbage, now and at exit, is slow.
    gc.disable()
    try:
        return require(module, "cli", "The command line")
    finally:
        gc.freeze()
        gc.enable()


@app.callback()
def root(
    version: Annotated[bool, _flag("--version", " ", "Show the version.", callback=_version, is_eager=True)] = False,
) -> None:
    """Gaussian processes that you can ship: from a table to predictions, plots and a deployable file."""


@app.command()
def fit(
    table: Annotated[str, typer.Argument(metavar="TABLE", help=_TABLE)],
    target: Annotated[list[str], _flag("--target -t", "COL", "The column to predict. May repeat.")],
    output: Annotated[
        Path | None, _flag("--output -o", "MODEL.covary", "Where to save the model. By default here, named as TABLE.")
    ] = None,
    export: Annotated[
        Path | None, _flag("--export", "FILE", "Also write a verified .onnx, .pt, .pt2 or .c file.")
    ] = None,
    plot: Annotated[Path | None, _flag("--plot", "FILE", "Also draw the fit, as .png, .pdf or .svg.")] = None,
    holdout: Annotated[
        float, _flag("--holdout", "SHARE", "Score on this share of the rows, and fit on the rest.", callback=_share)
    ] = 0.0,
    as_json: Json = False,
    features: Annotated[list[str] | None, _flag("--features", "COLS", "Use only these inputs.", _COLUMNS)] = None,
    ignore: Annotated[list[str] | None, _flag("--ignore", "COLS", "Use all inputs but these.", _COLUMNS)] = None,
    category: Annotated[list[str] | None, _flag("--category", "COLS", "Read these as categories.", _COLUMNS)] = None,
    number: Annotated[
        list[str] | None, _flag("--number", "COLS", "Read these as numbers, not dates.", _COLUMNS)
    ] = None,
    classify: Annotated[bool, _flag("--classify", " ", "Read a numeric target as class labels.", _COLUMNS)] = False,
    time: Annotated[
        str | None, _flag("--time", "COL", "The time axis to score along, or none. By default it is found.", _COLUMNS)
    ] = None,
    kernel: Annotated[str | None, _flag("--kernel", "TEXT", "Such as 'matern52 + periodic * rbf'.", _MODEL)] = None,
    method: Annotated[Method, _flag("--method", "NAME", f"One of {', '.join(Method)}.", _MODEL)] = Method.AUTO,
    device: Annotated[str, _flag("--device", "NAME", "Where to fit: cpu (the default), cuda, ...", _MODEL)] = "cpu",
    seed: Annotated[int, _flag("--seed", "N", "Seeds the splits and the fit.", _MODEL, callback=_seed)] = 0,
    na: Marks = None,
    separator: Separator = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    header: Header = None,
    sheet: Sheet = None,
    dayfirst: DayFirst = None,
) -> None:
    """Fit a model to a table, say what it learned, and save it.

    Name a column as the header does, in any case, or by its position from 1. COLS is a comma list, and may repeat.
    """
    _part("fitting").fit(
        table,
        _part("tables").Reading(separator, decimal, encoding, header, sheet, dayfirst, tuple(na or ())),
        _part("selection").Request(
            target, features or [], ignore or [], category or [], number or [], classify, time, holdout, seed
        ),
        _part("outputs").Outputs.checked(table, output, plot, export),
        {"kernel": kernel, "method": method.value, "device": device, "random_state": seed},
        as_json,
    )


@app.command()
def predict(
    model: ModelName,
    table: Annotated[str | None, typer.Argument(metavar="[TABLE]", help=_TABLE, show_default=False)] = None,
    horizon: Annotated[int | None, _flag("--horizon", "N", "Forecast the next N times of each series.", min=1)] = None,
    grid: Annotated[int | None, _flag("--grid", "N", "Cover one or two inputs' range in N steps.", min=2)] = None,
    level: Annotated[
        float | None, _flag("--level", "P", "The interval's probability. By default 0.95.", callback=_level)
    ] = None,
    latent: Annotated[bool, _flag("--latent", " ", "Predict the function itself, without the noise.")] = False,
    output: Annotated[
        Path | None,
        _flag("--output -o", "OUT.csv", "A .csv, .tsv, .csv.gz, .xlsx or .parquet file, in place of standard output."),
    ] = None,
    device: Annotated[str, _flag("--device", "NAME", "Where to predict: cpu (the default), cuda, ...")] = "cpu",
    na: Marks = None,
    separator: Separator = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    header: Header = None,
    sheet: Sheet = None,
    dayfirst: DayFirst = None,
) -> None:
    """Predict a table's rows, the next times or a grid: mean, std and an interval, or class probabilities."""
    if [table, horizon, grid].count(None) != 2:
        raise typer.BadParameter("give one of TABLE, --horizon N and --grid N")
    reading = _part("tables").Reading(separator, decimal, encoding, header, sheet, dayfirst, tuple(na or ()))
    if table is None and reading != _part("tables").Reading():
        raise typer.BadParameter("the flags for reading a table need a TABLE")
    query = _part("predicting").Query(table, horizon, grid, level, latent)
    _part("predicting").predict(model, query, reading, None if str(output) == "-" else output, device)


@app.command()
def export(
    model: ModelName,
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A .onnx, .pt (TorchScript), .pt2 (torch.export) or .c file.")
    ],
    dtype: Annotated[Precision | None, _flag("--dtype", "NAME", "float64 (the default) or float32.")] = None,
    mean_only: Annotated[bool, _flag("--mean-only", " ", "Leave out the variance, for a far smaller file.")] = False,
    quantiles: Annotated[str | None, _flag("--quantiles", "P,P", "Add these quantiles, such as 0.025,0.975.")] = None,
    rank: Annotated[int | None, _flag("--rank", "N", "A smaller, cautious variance, for a dense model.", min=1)] = None,
    gradients: Annotated[bool, _flag("--gradients", " ", "Add the slopes of the mean and the variance.")] = False,
    rows: Annotated[int | None, _flag("--rows", "N", "Take exactly this many rows, as CasADi needs.", min=1)] = None,
) -> None:
    """Write a model as a file that runs without covary, and check that file in its runtime."""
    levels = _levels(quantiles)
    _part("exporting").export(model, file, dtype and dtype.value, not mean_only, levels, rank, gradients, rows)


@app.command()
def inspect(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A .pt, .pt2 or .onnx file, from covary or elsewhere.")],
    everything: Annotated[bool, _flag("--all", " ", "List every constant and operation of a long graph.")] = False,
    as_json: Json = False,
    draw: Annotated[str | None, _flag("--draw", "OUT.svg", "Also draw the graph, as .svg or Graphviz .dot.")] = None,
) -> None:
    """Show what a TorchScript, torch.export or ONNX file holds, without running it."""
    report = read_file(file)
    if draw is not None:
        report.draw(draw)
    print(json.dumps(asdict(report), indent=2) if as_json else report.table() if everything else report)
