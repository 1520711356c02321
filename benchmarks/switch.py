"""BoTorch's unchanged loop on Hartmann-6, under `covary.install` and on GPyTorch. Two processes take turns."""

import argparse
import multiprocessing
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from common import machine, table

import covary

ACQUISITIONS = "LogEI", "qLogNEI"
ROUNDS = {50: 3, 200: 3, 1000: 1}


class Iteration(NamedTuple):
    seconds: dict[str, float]
    """For the fit, and for the search of each acquisition function."""
    results: dict[str, float]
    """The objective that the fit reached, and the value that each search did."""


def iteration(points: int, seed: int, clock: str) -> Iteration:
    # Imported here, in a worker that has or has not installed the switch.
    from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf
    from botorch.test_functions import Hartmann
    from gpytorch.mlls import ExactMarginalLogLikelihood

    warnings.simplefilter("ignore")
    torch.manual_seed(seed)
    now, x = getattr(time, clock), torch.rand(points, 6, dtype=torch.float64)
    y = Hartmann(noise_std=0.05, negate=True)(x).unsqueeze(-1)
    bounds = torch.tensor([[0.0] * 6, [1.0] * 6], dtype=torch.float64)

    began = now()
    model = SingleTaskGP(x, y)
    objective = fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    seconds = {"fit": now() - began}
    with torch.no_grad():
        results = {"fit": objective(model.train()(x), model.train_targets).item()}
    for name in ACQUISITIONS:
        torch.manual_seed(seed)
        model.train()  # so that each search pays for its own conditioning
        began = now()
        score = LogExpectedImprovement(model, y.max()) if name == "LogEI" else qLogNoisyExpectedImprovement(model, x)
        results[name] = optimize_acqf(score, bounds, q=1, num_restarts=10, raw_samples=512)[1].item()
        seconds[name] = now() - began
    return Iteration(seconds, results)


def rows(sides: list[ProcessPoolExecutor], points: int, seeds: int, clock: str) -> list[list[object]]:
    milliseconds = [dict.fromkeys(("fit", *ACQUISITIONS), 0.0) for _ in sides]
    gaps = dict.fromkeys(("fit", *ACQUISITIONS), 0.0)
    for seed in range(seeds):
        rounds = [
            [side.submit(iteration, points, seed, clock).result() for side in sides] for _ in range(ROUNDS[points])
        ]
        for name in gaps:
            gaps[name] = max(gaps[name], abs(rounds[0][0].results[name] - rounds[0][1].results[name]))
            for total, runs in zip(milliseconds, zip(*rounds, strict=True), strict=True):
                total[name] += 1e3 * statistics.median(run.seconds[name] for run in runs) / seeds
    assert gaps["fit"] < 1e-4, f"The fitted objectives differ by {gaps['fit']}."
    assert max(gaps.values()) < 1e-2, f"The results differ: {gaps}."
    found: list[list[object]] = []
    for name in ACQUISITIONS:
        ours, theirs = (side["fit"] + side[name] for side in milliseconds)
        shown = [f"{side['fit']:.0f} + {side[name]:.0f}" for side in milliseconds]
        found.append([name, points, *shown, f"{theirs / ours:.1f}", f"{gaps[name]:.0e}"])
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, nargs="+", choices=ROUNDS, default=[*ROUNDS])
    parser.add_argument("--seeds", type=int, default=2, help="how many data sets to average over")
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    options, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, covary.install) as switched, ProcessPoolExecutor(1, spawn) as plain:
        for side in (switched, plain):
            side.submit(iteration, 20, 0, options.clock).result()  # imports and compilation
        table(
            f"Fit + search, ms, mean of {options.seeds} data sets ({machine()})",
            ["acquisition", "points", "covary", "GPyTorch", "ratio", "largest gap in its value"],
            (row for points in options.points for row in rows([switched, plain], points, options.seeds, options.clock)),
        )
