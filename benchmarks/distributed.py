"""`covary.fit` in one single-threaded process, beside the same fit shared among several.

The time runs from the call of `fit` to its return: the checks, the start, every step and every exchange. Starting
Python, making the data and compiling are left out on both sides. The sides take turns, and the median counts.

    python benchmarks/distributed.py [vecchia] [sgpr] [svgp]   two processes, over loopback
    python benchmarks/distributed.py --namespaces              each in a network namespace of its own (Linux, as root)
    torchrun ... benchmarks/distributed.py                     on your own machines
"""

import argparse
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from common import matern_model, problem, table
from torch import distributed
from two_processes import launch
from variational import svgp

import covary

INDUCING, BATCH = 128, 100_000


class Fit(NamedTuple):
    seconds: float
    evaluations: int
    error: float
    """The RMSE at new points."""
    objective: float


def timed(model: Any, *data: torch.Tensor, test: tuple[torch.Tensor, torch.Tensor], **options: Any) -> Fit:
    if options["distributed"]:
        distributed.barrier()
    began = time.perf_counter()
    report = covary.fit(model, *data, progress=False, **options)
    seconds = time.perf_counter() - began
    with torch.no_grad():
        error = (model(test[0]).mean - test[1]).square().mean().sqrt().item()
    return Fit(seconds, report.evaluations, error, report.objective)


def shard(count: int, shared: bool) -> tuple[torch.Tensor, ...]:
    """This process's rows."""
    rank, size = (distributed.get_rank(), distributed.get_world_size()) if shared else (0, 1)
    return tuple(tensor.tensor_split(size)[rank].clone() for tensor in problem(count))


def vecchia(count: int, shared: bool) -> Fit:
    generator = torch.Generator().manual_seed(0)
    x, noise = (draw(count + 200, 2, generator=generator, dtype=torch.float64) for draw in (torch.rand, torch.randn))
    y = (40 * x).sin().prod(-1) + (7 * x).cos().sum(-1) + 0.1 * noise[:, 0]
    model = matern_model(covary, x[:count], y[:count], nu=1.5)
    model.solver = covary.solvers.Vecchia(60)
    return timed(model, test=(x[count:], y[count:]), distributed=shared)


def sgpr(count: int, shared: bool) -> Fit:
    model, points = matern_model(covary, *shard(count, shared)), problem(INDUCING, seed=2)[0]
    model.covar_module = covary.kernels.InducingPointKernel(model.covar_module, points, model.likelihood)
    return timed(model, test=problem(1000, seed=1), max_iterations=30, distributed=shared)


def variational(count: int, shared: bool) -> Fit:
    model = svgp(covary, problem(INDUCING, seed=2)[0]).double()
    options = {"batch_size": BATCH, "max_iterations": 15 * math.ceil(count / BATCH), "distributed": shared}
    return timed(model, *shard(count, shared), test=problem(1000, seed=1), **options)


CASES = {
    "vecchia": (vecchia, 50_000, "Vecchia, {:,} points, 60 neighbors, to convergence"),
    "sgpr": (sgpr, 60_000, f"SGPR, {{:,}} points, {INDUCING} inducing, 30 iterations"),
    "svgp": (variational, 400_000, f"SVGP, {{:,}} points, {INDUCING} inducing, 15 epochs in batches of {BATCH:,}"),
}


def rows(names: list[str], repeats: int, scale: float) -> Iterator[list[object]]:
    for name in names:
        fit, count, title = CASES[name]
        count, alone, together = int(scale * count), [], []
        fit(3000, True)  # loads and compiles
        for _ in range(repeats):
            if not distributed.get_rank():
                alone.append(fit(count, False))
            together.append(fit(count, True))
        if alone:
            one, many = (statistics.median_low(fits) for fits in (alone, together))
            assert abs(many.error - one.error) < 0.02 * one.error, f"The results differ: {one} and {many}."
            yield [
                title.format(count),
                *(f"{each.seconds:.2f}" for each in (one, many)),
                f"{one.seconds / many.seconds:.2f}",
                f"{one.evaluations} / {many.evaluations}",
                f"{one.objective:.6f} / {many.objective:.6f}",
                f"{one.error:.4f} / {many.error:.4f}",
            ]


def work(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    found, size = rows(options.names or [*CASES], options.repeats, options.scale), distributed.get_world_size()
    header = ["fit", "1 process, s", f"{size} processes, s", "times as fast", "evaluations", "objective", "test RMSE"]
    list(found) if distributed.get_rank() else table("One thread in each process", header, found)
    distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(CASES))
    parser.add_argument("--namespaces", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="a factor on the numbers of points")
    given = parser.parse_args()
    if unknown := set(given.names) - set(CASES):
        parser.error(f"choose from {', '.join(CASES)}, not {', '.join(unknown)}")
    sys.exit(work(given) if "RANK" in os.environ else launch(sys.argv, given.namespaces))
