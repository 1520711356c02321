"""Peak memory, each case in a process of its own. Linux only."""

import importlib
import multiprocessing
import re
from collections.abc import Callable
from pathlib import Path

import torch
from common import machine, matern_model, problem, table
from training_step import stepper


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _growth(run: Callable[[], object]) -> int:
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    run()
    return _status("VmHWM") - before


def training(library: str, n: int) -> int:
    gp = importlib.import_module(library)
    stepper(gp, 600)()  # loads the libraries' own code and buffers
    step = stepper(gp, n)
    return _growth(lambda: (step(), step()))


def prediction(with_grad: bool) -> int:
    model, (query, _) = matern_model(importlib.import_module("covary"), *problem(500)).eval(), problem(10**6, seed=1)
    model(query[:3000]).variance.sum()
    with torch.set_grad_enabled(with_grad):
        return _growth(lambda: model(query).variance)


def alone(function: Callable[..., int], *args: object) -> int:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


if __name__ == "__main__":
    rows = [
        [n, *(f"{alone(training, name, n) / (8 * n * n):.1f}" for name in ("covary", "gpytorch"))] for n in (2000, 4000)
    ]
    table(
        f"Peak memory of a training step, in n x n matrices ({machine()})",
        ["points", "covary", "GPyTorch Cholesky"],
        rows,
    )
    rows = [[f"{alone(prediction, with_grad) / 2**20:.0f}" for with_grad in (False, True)]]
    table("Peak memory of mean and variance at a million points from 500, in MiB", ["no_grad", "with gradients"], rows)
