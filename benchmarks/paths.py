"""Ten joint draws at 5,000 points: sample paths, beside GPyTorch's ``fast_pred_samples``."""

from collections.abc import Iterator
from functools import partial

import gpytorch
import torch
from common import Ratio, main, matern_model, problem, race

import covary

COUNT, POINTS = 10, 5000


def ratios(device: str, n: int = 1000) -> Iterator[Ratio]:
    x, y, query = (tensor.to(device) for tensor in (*problem(n), problem(POINTS, seed=1)[0]))
    model, peer = matern_model(covary, x, y), matern_model(gpytorch, x, y).eval()
    contestants = {
        "drawn and evaluated": lambda: covary.sample_paths(model, COUNT)(query),
        "evaluated again": partial(covary.sample_paths(model, COUNT), query),
        "peer": lambda: peer(query).sample(torch.Size([COUNT])),  # which keeps its caches from call to call
    }
    with torch.no_grad(), gpytorch.settings.fast_pred_var(), gpytorch.settings.fast_pred_samples():
        times = race(contestants)
    theirs = times.pop("peer")
    for name, ours in times.items():
        yield Ratio(f"{COUNT} paths at {POINTS:,} points from {n:,}, {name}", "GPyTorch, cached", ours, theirs, 5)


if __name__ == "__main__":
    main(ratios)
