"""Reading exported files without torch, and without running anything that they hold."""

import json
import os
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from covary.inspection.files.archive import Archive, Unreadable
from covary.inspection.files.onnx_model import read_onnx
from covary.inspection.files.program import programs_in, read_program
from covary.inspection.files.torchscript import read_torchscript
from covary.inspection.records import Value, printable
from covary.inspection.report import Report

V = TypeVar("V", bound=Value)

_NO_GRAPH = "holds no graph. Write one with covary.export, torch.jit.save or torch.export.save"


def read_file(path: str | os.PathLike[str]) -> Report:
    """The report on a TorchScript, ``torch.export`` or ONNX file. Its content tells which, whatever its ending.

    Raises:
        OSError: If there is no such file, or it may not be read.
        ValueError: If it is damaged, or of another kind.
        ImportError: If it is ONNX, and the ``onnx`` package is missing.
    """
    path = Path(path)
    name = printable(str(path))
    if not path.exists():
        raise FileNotFoundError(f"{name} does not exist.")
    if path.is_dir():
        raise IsADirectoryError(f"{name} is a folder. Name a .pt, .pt2 or .onnx file.")
    try:
        report, metadata = _read(path)
        report.table(), json.dumps(report, default=vars)  # damage can leave bytes or numbers in place of names
    except Unreadable as error:
        raise ValueError(printable(f"{name} {error}.")) from None
    except (ImportError, PermissionError):
        raise
    except Exception as error:  # a parser may trip over damage in any way
        cause = printable(f"{type(error).__name__}: {error}"[:200])
        raise ValueError(f"{name} is damaged, or of a version that cannot be read ({cause}).") from error
    report = replace(report, size=path.stat().st_size + (report.size or 0))
    try:
        return _described(report, json.loads(metadata)) if metadata else report
    except (ValueError, TypeError, AttributeError, RecursionError):
        return replace(report, notes=[*report.notes, 'The metadata under "covary" is not as covary writes it.'])


def _read(path: Path) -> tuple[Report, str | bytes | None]:
    if not path.is_file():
        raise Unreadable("is not a regular file")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise Unreadable("is empty")
    if start.startswith(b"PK"):
        if not zipfile.is_zipfile(path):
            raise Unreadable("is truncated: it starts as a zip archive, but the end is missing")
        with zipfile.ZipFile(path) as zipped:
            return _read_archive(Archive(zipped))
    if start.startswith(b"\x80"):
        raise Unreadable(f"is a pickle or an old torch.save checkpoint, and {_NO_GRAPH}")
    if start.startswith(b"version https://git-lfs"):
        raise Unreadable("is only a Git LFS pointer. Fetch the file with `git lfs pull`")
    if start[0] in b"\x08\x12\x3a":  # ONNX has no signature, but starts with its version, producer or graph
        return read_onnx(path)
    raise Unreadable("is not a TorchScript, torch.export or ONNX file")


def _read_archive(archive: Archive) -> tuple[Report, bytes | None]:
    metadata = next((archive.read(name) for name in ("extra/covary", "extra_files/covary") if name in archive), None)
    if programs_in(archive):
        return read_program(archive), metadata
    if "data.pkl" in archive and "constants.pkl" in archive:
        return read_torchscript(archive), metadata
    if "data.pkl" in archive:
        raise Unreadable(f"is a torch.save checkpoint, and {_NO_GRAPH}")
    if any(name.startswith("data/aotinductor/") for name in archive):
        raise Unreadable("is an AOTInductor package, which holds compiled code and no graph")
    raise Unreadable("is a zip archive, but not of TorchScript or torch.export")


def _described(report: Report, metadata: dict[str, Any]) -> Report:
    """With the names and shapes that `covary.export` recorded, which TorchScript and ``torch.export`` forget."""
    shapes, titles, dtype = metadata.get("inputs", {}), metadata.get("outputs", []), metadata.get("dtype")
    if len(shapes) != len(report.inputs) or len(titles) != len(report.outputs):
        return replace(report, metadata=metadata)
    names = {value.name: str(name) for value, name in zip(report.inputs, shapes, strict=True)}
    names |= {value.name: str(name) for value, name in zip(report.outputs, titles, strict=True)}
    taken = {value.name for value in (*report.operations, *report.constants)} - set(names)
    names |= {name: f"%{name}" for name in names.values() if name in taken}
    sizes = {
        old: str(new)
        for value, shape in zip(report.inputs, shapes.values(), strict=True)
        for old, new in zip(value.shape or (), shape, strict=False)
        if isinstance(old, str)
    }

    kinds = metadata.get("input_dtypes", [None] * len(shapes))

    def named(value: V) -> V:
        shape = value.shape and tuple(
            re.sub(r"\w+", lambda word: sizes.get(word[0], word[0]), size) if isinstance(size, str) else size
            for size in value.shape
        )
        return replace(value, name=names.get(value.name, value.name), shape=shape)

    return replace(
        report,
        inputs=[
            replace(named(x), shape=tuple(shape), dtype=x.dtype or (kind and str(kind)))
            for x, shape, kind in zip(report.inputs, shapes.values(), kinds, strict=True)
        ],
        outputs=[replace(named(value), dtype=value.dtype or (dtype and str(dtype))) for value in report.outputs],
        operations=[
            replace(named(operation), arguments=tuple(names.get(name, name) for name in operation.arguments))
            for operation in report.operations
        ],
        constants=list(map(named, report.constants)),
        leaks=[replace(leak, value=names.get(leak.value, leak.value)) for leak in report.leaks],
        metadata=metadata,
    )
