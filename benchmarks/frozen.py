"""A frozen model's mean and variance, beside GPyTorch's exact and cached ones."""

from collections.abc import Iterator

import gpytorch
import torch
from common import Ratio, main, matern_model, problem, race

import covary


def ratio(n: int, m: int, target: float, device: str) -> Ratio:
    x, y, query = (tensor.to(device) for tensor in (*problem(n), problem(m, seed=1)[0]))
    ours, theirs = covary.freeze(matern_model(covary, x, y)), matern_model(gpytorch, x, y).eval()

    def cached() -> tuple[torch.Tensor, torch.Tensor]:
        prediction = theirs(query)
        return prediction.mean, prediction.variance

    with torch.no_grad(), gpytorch.settings.fast_pred_var(), gpytorch.settings.max_cholesky_size(10**6):
        torch.testing.assert_close(ours(query), cached(), atol=1e-8, rtol=0)
        times = race({"ours": lambda: ours(query), "theirs": cached})
    return Ratio(f"Frozen prediction, {m:,} from {n:,}", "GPyTorch, cached", *times.values(), target)


def ratios(device: str) -> Iterator[Ratio]:
    yield ratio(500, 1, 10, device)
    yield ratio(2000, 1000, 1.7, device)


if __name__ == "__main__":
    main(ratios)
