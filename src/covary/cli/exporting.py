"""`covary export`."""

from pathlib import Path

import covary
from covary.cli.outputs import check_export
from covary.cli.terminal import Terminal, messages


def export(model: Path, path: Path, dtype: str | None, variance: bool, rank: int | None) -> None:
    check_export(path, [model])
    with messages() as told:
        told.stage("Exporting", logged=False)
        import torch

        precision = getattr(torch, dtype) if dtype else None
        report = covary.export(covary.load(model), path, dtype=precision, variance=variance, rank=rank)
    for line in str(report).splitlines():
        Terminal().say(line)
