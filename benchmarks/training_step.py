"""One marginal likelihood and its gradient, beside GPyTorch's Cholesky path and its default."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import gpytorch
import torch
from common import FEATURES, Ratio, main, matern_model, problem, race

import covary

SIZES = {"cpu": [100, 500, 2000, 4000], "cuda": [1000, 4000, 10_000, 20_000, 40_000]}
TARGETS = {100: 3, 500: 4, 2000: 5.5, 4000: 6.5}


def sum_and_product(gp: ModuleType, x: torch.Tensor, y: torch.Tensor) -> Any:
    model, k, each = matern_model(gp, x, y), gp.kernels, {"ard_num_dims": FEATURES}
    model.covar_module = model.covar_module + k.ScaleKernel(k.RBFKernel(**each) * k.MaternKernel(1.5, **each))
    return model.to(x.device, x.dtype)


def deep(gp: ModuleType, x: torch.Tensor, y: torch.Tensor) -> Any:
    torch.manual_seed(0)
    model, nn = matern_model(gp, x, y), torch.nn
    model.network = nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, FEATURES))
    plain = model.forward
    model.forward = lambda x: plain(model.network(x))
    return model.to(x.device, x.dtype)


def stepper(
    gp: ModuleType, n: int, cholesky: bool = True, build: Any = matern_model, batch: int = 0, **place: Any
) -> Callable[[], list[torch.Tensor]]:
    x, y = (tensor.to(**place) for tensor in problem(n * max(batch, 1)))
    if batch:
        x, y = x.view(batch, n, -1), y.view(batch, n)
    model = build(gp, x, y)
    objective = gp.ExactMarginalLogLikelihood(model.likelihood, model)
    parameters = list(model.parameters())

    def step() -> list[torch.Tensor]:
        for parameter in parameters:
            parameter.grad = None
        with gp.settings.max_cholesky_size(10**6) if cholesky else nullcontext():
            loss = -objective(model(x), y).sum() if batch else -objective(model(x), y)
            loss.backward()
        return [loss, *(parameter.grad for parameter in parameters)]

    return step


def beside_cholesky(name: str, target: float, n: int, **options: Any) -> Iterator[Ratio]:
    steps = {"ours": stepper(covary, n, **options), "theirs": stepper(gpytorch, n, **options)}
    tolerance = 1e-4 if options.get("dtype") == torch.float32 else 1e-8
    try:
        torch.testing.assert_close(steps["ours"](), steps["theirs"](), atol=tolerance, rtol=0)
    except torch.OutOfMemoryError:
        print(f"GPyTorch's Cholesky path ran out of memory at {n:,} points.")
        return
    yield Ratio(name, "GPyTorch, Cholesky", *race(steps).values(), target)


def ratios(device: str) -> Iterator[Ratio]:
    kind = torch.device(device).type
    for n in SIZES[kind]:
        yield from beside_cholesky(f"Exact step, {n:,} points", TARGETS[n] if kind == "cpu" else 3, n, device=device)
    n = SIZES[kind][2]
    yield from beside_cholesky(f"Sum-and-product kernel, {n:,}", 3, n, build=sum_and_product, device=device)
    yield from beside_cholesky(f"Deep kernel, {n:,}", 3, n, build=deep, device=device)
    yield from beside_cholesky(f"Float32, {n:,}", 3, n, dtype=torch.float32, device=device)
    yield from beside_cholesky("16 models of 200 points", 5 if kind == "cpu" else 3, 200, batch=16, device=device)

    n = SIZES[kind][3]
    half, square = (torch.rand(rows, n, dtype=torch.float64, device=device) for rows in (n // 2, n))
    others = {
        "GPyTorch, approximate": stepper(gpytorch, n, False, device=device),
        "n³ operations": lambda: half @ square,
    }
    ours, approximate, floor = race({"ours": stepper(covary, n, device=device), **others}).values()
    yield Ratio(f"Exact step, {n:,} points", "GPyTorch's default, approximate", ours, approximate)
    yield Ratio(f"Exact step, {n:,} points", "n³ operations of a matrix product", ours, floor, 1 / 1.3)


if __name__ == "__main__":
    main(ratios)
