"""Refusing an output that cannot be written, or must not be, before any work is done."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from covary._extras import require


class Outputs(NamedTuple):
    """The files of one fit."""

    model: Path
    plot: Path | None
    export: Path | None

    @classmethod
    def checked(cls, table: str, model: Path | None, plot: Path | None, export: Path | None) -> Self:
        stem = "model" if table == "-" else Path(Path(table).name.removesuffix(".gz")).stem
        model = model or Path(f"{stem or 'model'}.covary")
        check_output(model, [table], "the model", [".covary"])
        if plot:
            check_output(plot, [table], "the plot", [".png", ".pdf", ".svg"])
            require("matplotlib", "cli", "--plot")
        if export:
            check_export(export, [table])
        return cls(model, plot, export)


def check_export(path: Path, inputs: Sequence[str | Path]) -> None:
    check_output(path, inputs, "the export", [".onnx", ".pt", ".pt2"])
    if path.suffix.lower() == ".onnx":
        for module in ("onnx", "onnxscript", "onnxruntime"):
            require(module, "onnx", "Exporting to ONNX")


def check_output(path: Path, inputs: Sequence[str | Path], what: str, suffixes: Sequence[str] = ()) -> None:
    folder = Path(os.path.realpath(path)).parent
    if path.exists() and not path.is_file():
        cause = "it is a folder" if path.is_dir() else "it is not a regular file"
    elif path.exists() and any(os.path.exists(source) and path.samefile(source) for source in inputs):
        cause = "that would overwrite the input. Choose another name"
    elif suffixes and path.suffix.lower() not in suffixes:
        cause = f"the name must end in {' or '.join(suffixes)}"
    elif not folder.is_dir():
        cause = f"the folder {path.parent} does not exist"
    elif not os.access(folder, os.W_OK | os.X_OK):
        cause = f"the folder {folder} is read-only"
    else:
        return
    raise ValueError(f"Cannot write {what} to {path}: {cause}.")
