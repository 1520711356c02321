"""Exported files: one point in C beside GPyTorch's cached prediction, and the memory of many rows. Linux only."""

import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gpytorch
import torch
from common import Ratio, machine, main, matern_model, problem, race, table
from frozen import moments

import covary

FLAGS = "-O3 -march=native -ffast-math"

# In a process of its own, which imports torch only if the file needs it.
MEASURE = """
import re, sys, time, numpy
path, x = sys.argv[1], numpy.random.default_rng(0).random((int(sys.argv[2]), int(sys.argv[3])))
if path.endswith(".onnx"):
    import onnxruntime
    session = onnxruntime.InferenceSession(path)
    run = lambda: session.run(None, {"x": x})
else:
    import torch
    module = torch.jit.load(path) if path.endswith(".pt") else torch.export.load(path).module()
    run = lambda: module(torch.from_numpy(x))
mebibytes = lambda field: int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024
open("/proc/self/clear_refs", "w").write("5")
before, began = mebibytes("VmRSS"), time.perf_counter()
run()
print(mebibytes("VmHWM") - before, mebibytes("VmHWM"), f"{time.perf_counter() - began:.1f}")
"""


def ratios(device: str) -> Iterator[Ratio]:
    (x, y), (query, _) = problem(500), problem(1, seed=1)
    cached, outputs = partial(moments, matern_model(gpytorch, x, y).eval(), query), (x.new_empty(1), x.new_empty(1))
    with tempfile.TemporaryDirectory() as folder:
        source = covary.export(matern_model(covary, x, y), Path(folder, "drag.c")).path
        for flags, target in ((FLAGS, 25), ("-O2", None)):
            library = Path(folder, f"drag{len(flags)}.so")
            subprocess.run(["cc", *flags.split(), "-fPIC", "-c", source, "-o", f"{library}.o"], check=True)
            subprocess.run(["cc", "-shared", f"{library}.o", "-o", library, "-lm"], check=True)
            ours = partial(ctypes.CDLL(str(library)).drag, *(ctypes.c_void_p(t.data_ptr()) for t in (query, *outputs)))
            with torch.no_grad(), gpytorch.settings.fast_pred_var(), gpytorch.settings.max_cholesky_size(10**6):
                ours()
                torch.testing.assert_close(outputs, cached(), atol=1e-8, rtol=0)
                times = race({"ours": ours, "theirs": cached}, seconds=3)
            yield Ratio(f"C with {flags}, 1 from 500", "GPyTorch, cached", *times.values(), target)


def memory(work: str, model: torch.nn.Module, rows: int, suffix: str, **options: bool) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        path = covary.export(model, Path(folder, f"gp{suffix}"), **options).path
        command = [sys.executable, "-W", "ignore", "-c", MEASURE, path, str(rows), str(model.train_inputs[0].shape[-1])]
        return [work, suffix, f"{rows:,}", *subprocess.check_output(command, text=True).split()]


def memories() -> Iterator[list[object]]:
    dense, (x, y) = matern_model(covary, *problem(600)), problem(100_000)
    vecchia = matern_model(covary, x[:, :2].clone(), y)
    vecchia.solver = covary.solvers.Vecchia()
    for suffix in (".onnx", ".pt", ".pt2"):
        yield memory("Exact, 600 points", dense, 150_000, suffix)
        yield memory("The same with gradients", dense, 150_000, suffix, gradients=True)
        yield memory("Vecchia, 100,000 points", vecchia, 5_000, suffix)


if __name__ == "__main__":
    main(ratios)
    header = ["model", "format", "rows", "growth, MiB", "whole process, MiB", "seconds"]
    table(f"Peak memory of one call to a file ({machine()})", header, memories())
