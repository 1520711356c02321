"""`covary export`."""

from pathlib import Path

import torch

import covary
from covary.automatic import model_file
from covary.cli.outputs import check_export
from covary.cli.terminal import messages


def export(
    model: Path,
    path: Path,
    dtype: str | None,
    variance: bool,
    quantiles: list[float] | None,
    rank: int | None,
    gradients: bool,
    rows: int | None,
) -> None:
    """Load a model file, export it to ``path``, and print the report."""
    check_export(path, [model])
    if rank and not variance:
        raise ValueError("--rank shapes the variance, which --mean-only leaves out. Keep one of them.")
    with messages() as console:
        console.stage("Exporting", logged=False)
        fitted = model_file.read(model, torch.device("cpu"))
        if fitted.classes is not None and (quantiles or rank or gradients or not variance):
            raise ValueError(
                f"{model} is a classifier, and gives only probabilities. "
                "Leave out --mean-only, --rank, --gradients and --quantiles."
            )
        if rank and (method := fitted.summaries[0].method) != "dense":
            raise ValueError(
                f"--rank shrinks the dense method's n x n matrix, and {model} has none: its method is {method}. "
                "Leave out --rank."
            )
        precision = getattr(torch, dtype) if dtype else None
        report = covary.export(
            fitted,
            path,
            dtype=precision,
            variance=variance,
            quantiles=quantiles,
            rank=rank,
            gradients=gradients,
            rows=rows,
        )
        console.output().say_lines(str(report))
