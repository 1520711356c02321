"""The mean and variance of a model and of its frozen copy, beside GPyTorch's exact and cached ones."""

from collections.abc import Iterator
from functools import partial

import gpytorch
import torch
from common import Ratio, main, matern_model, problem, race

import covary


def moments(model: torch.nn.Module, query: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    prediction = model(query)
    return prediction.mean, prediction.variance


def ratio(n: int, m: int, target: float, device: str, frozen: bool = True) -> Ratio:
    x, y, query = (tensor.to(device) for tensor in (*problem(n), problem(m, seed=1)[0]))
    model, cached = matern_model(covary, x, y).eval(), partial(moments, matern_model(gpytorch, x, y).eval(), query)
    ours = partial(covary.freeze(model), query) if frozen else partial(moments, model, query)
    with torch.no_grad(), gpytorch.settings.fast_pred_var(), gpytorch.settings.max_cholesky_size(10**6):
        torch.testing.assert_close(ours(), cached(), atol=1e-8, rtol=0)
        times = race({"ours": ours, "theirs": cached})
    work = f"{'Frozen prediction' if frozen else 'Prediction by the model itself'}, {m:,} from {n:,}"
    return Ratio(work, "GPyTorch, cached", *times.values(), target)


def ratios(device: str) -> Iterator[Ratio]:
    yield ratio(500, 1, 10, device)
    yield ratio(500, 1, 2, device, frozen=False)
    yield ratio(2000, 1000, 1.7, device)


if __name__ == "__main__":
    main(ratios)
