"""What the benchmarks share: one model for both libraries, and interleaved timing."""

import argparse
import itertools
import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

DATA = Path(os.environ.get("COVARY_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
FEATURES = 8


def problem(n: int, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(n, FEATURES, generator=generator, dtype=torch.float64)
    return x, torch.sin(3 * x).sum(-1) + 0.1 * torch.randn(n, generator=generator, dtype=torch.float64)


def matern_model(gp: ModuleType, x: torch.Tensor, y: torch.Tensor, nu: float = 2.5) -> Any:
    """A constant mean and a scaled Matérn with a lengthscale for each feature, in either library. RBF if nu is inf."""
    kernel = gp.kernels.RBFKernel if nu == math.inf else partial(gp.kernels.MaternKernel, nu)
    batch = {"batch_shape": x.shape[:-2]}

    class Model(gp.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(x, y, gp.likelihoods.GaussianLikelihood(**batch))
            self.mean_module = gp.means.ConstantMean(**batch)
            self.covar_module = gp.kernels.ScaleKernel(kernel(ard_num_dims=x.shape[-1], **batch), **batch)

        def forward(self, x: torch.Tensor) -> Any:
            return gp.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    return Model().to(x.device, x.dtype)


def race(contestants: dict[str, Callable[[], object]], seconds: float = 6.0) -> dict[str, float]:
    """The median time of each, in milliseconds. They take turns, so a slow spell of the machine hits them all."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for run in contestants.values():
        run()
    end = time.perf_counter() + seconds
    rounds = 0
    while rounds < 3 or time.perf_counter() < end:
        rounds += 1
        for name, run in contestants.items():
            turn = time.perf_counter() + 0.2
            while True:
                began = time.perf_counter()
                run()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                times[name].append(time.perf_counter() - began)
                if time.perf_counter() > turn:
                    break
    return {name: 1e3 * statistics.median(samples) for name, samples in times.items()}


def markdown(header: list[str], rows: Iterable[list[object]]) -> Iterable[str]:
    return ("| " + " | ".join(map(str, row)) + " |" for row in itertools.chain([header, ["---"] * len(header)], rows))


def table(title: str, header: list[str], rows: Iterable[list[object]]) -> None:
    print(f"\n{title}\n")
    for line in markdown(header, rows):
        print(line, flush=True)


class Ratio(NamedTuple):
    """One race. The times are in milliseconds, and the target is for the peer's over ours."""

    work: str
    peer: str
    ours: float
    theirs: float
    target: float | None = None

    def cells(self) -> list[object]:
        times = [f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}" for ms in (self.ours, self.theirs)]
        ratio = self.theirs / self.ours
        return [self.work, self.peer, *times, f"{ratio:.2g}" if ratio < 10 else f"{ratio:.0f}"]

    def verdict(self) -> str:
        missed = self.target is not None and self.theirs / self.ours < self.target
        return "" if self.target is None else f"{self.target:.3g}" + ", missed" * missed


HEADER = ["work", "beside", "covary, ms", "peer, ms", "times as fast"]


def chosen_device() -> str:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    device = parser.parse_args().device
    if torch.device(device).type != "cpu" and not torch.cuda.is_available():
        parser.error("there is no CUDA device here")
    return device


def main(ratios: Callable[[str], Iterable[Ratio]]) -> None:
    table(machine(), [*HEADER, "target"], ([*each.cells(), each.verdict()] for each in ratios(chosen_device())))


def machine() -> str:
    return f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def splits(name: str) -> list[tuple[np.ndarray, ...]]:
    """For each stored split of a UCI set: the training inputs and targets, and the test ones."""
    data = np.loadtxt(DATA / f"uci_{name}.csv", delimiter=",", skiprows=1)
    held = np.loadtxt(DATA / f"uci_{name}_test_indices.csv", delimiter=",", skiprows=1, dtype=int).T
    pairs = [(np.delete(data, rows, 0), data[rows]) for rows in held]
    return [(train[:, :-1], train[:, -1], test[:, :-1], test[:, -1]) for train, test in pairs]
