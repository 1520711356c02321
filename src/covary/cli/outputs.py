"""Refusing an output that cannot be written, or must not be, before any work is done."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from covary._runtime.c_names import function_name
from covary._runtime.extras import require
from covary._runtime.files import C_HEADER, EXPORTS, MODEL, FileKind, require_replaceable

# Each looks for Matplotlib's mark, since a photograph or a paper is not an earlier plot.
PLOTS = {
    ".png": FileKind.starting_with("an earlier plot", rb"\x89PNG.*Software\0Matplotlib"),
    ".pdf": FileKind.starting_with("an earlier plot", rb"%PDF-1\.\d\n%\xac\xdc \xab\xba\n"),
    ".svg": FileKind.starting_with("an earlier plot", rb"<\?xml.*<svg .*<dc:title>Matplotlib"),
}


class Outputs(NamedTuple):
    """The files of one fit."""

    model: Path
    plot: Path | None
    export: Path | None

    @classmethod
    def checked(cls, table: str, model: Path | None, plot: Path | None, export: Path | None) -> Self:
        stem = "model" if table == "-" else Path(Path(table).name.removesuffix(".gz")).stem
        model = model or Path(f"{stem or 'model'}.covary")
        check_output(model, [table], "the model", {".covary": MODEL})
        if plot:
            check_output(plot, [table], "the plot", PLOTS)
            require("matplotlib", "cli", "--plot")
        if export:
            check_export(export, [table])
        paths = [path for path in (model, plot, export) if path]
        if len(set(map(os.path.realpath, paths))) < len(paths):
            raise ValueError(f"Two of {', '.join(map(str, paths))} lead to the same file. Choose other names.")
        return cls(model, plot, export)


def check_export(path: Path, inputs: Sequence[str | Path]) -> None:
    check_output(path, inputs, "the export", EXPORTS)
    if path.suffix.lower() == ".onnx":
        for module in ("onnx", "onnxscript", "onnxruntime"):
            require(module, "onnx", "Exporting to ONNX")
    elif path.suffix.lower() == ".c":
        function_name(path)
        check_output(path.with_suffix(".h"), inputs, "the header", {".h": C_HEADER})
        for module in ("onnx", "onnxscript", "onnxruntime", "emx_onnx_cgen"):
            require(module, "c", "Exporting to C")


def check_output(path: Path, inputs: Sequence[str | Path], what: str, kinds: Mapping[str, FileKind]) -> None:
    """``kinds`` has the kind of file that is written for each allowed suffix."""
    refuse_input(path, inputs, what)
    if path.suffix.lower() not in kinds:
        raise ValueError(f"Cannot write {what} to {path}: the name must end in {' or '.join(kinds)}.")
    require_replaceable(path, kinds[path.suffix.lower()])


def refuse_input(path: Path, inputs: Sequence[str | Path], what: str) -> None:
    target = Path(os.path.realpath(path))
    if target.is_file() and any(os.path.exists(source) and target.samefile(source) for source in inputs):
        raise ValueError(f"Cannot write {what} to {path}: that would overwrite the input. Choose another name.")
