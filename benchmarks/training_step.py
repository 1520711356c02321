"""One marginal likelihood and its gradient, beside GPyTorch's Cholesky path and its default."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType

import gpytorch
import torch
from common import machine, matern_model, problem, race, table

import covary


def stepper(gp: ModuleType, n: int, cholesky: bool = True) -> Callable[[], list[torch.Tensor]]:
    x, y = problem(n)
    model = matern_model(gp, x, y)
    objective = gp.ExactMarginalLogLikelihood(model.likelihood, model)
    parameters = list(model.parameters())

    def step() -> list[torch.Tensor]:
        for parameter in parameters:
            parameter.grad = None
        with gp.settings.max_cholesky_size(10**6) if cholesky else nullcontext():
            loss = -objective(model(x), y)
            loss.backward()
        return [loss, *(parameter.grad for parameter in parameters)]

    return step


def main(sizes: list[int]) -> None:
    rows: list[list[object]] = []
    for n in sizes:
        steps = {"ours": stepper(covary, n), "exact": stepper(gpytorch, n), "default": stepper(gpytorch, n, False)}
        torch.testing.assert_close(steps["ours"](), steps["exact"](), atol=1e-8, rtol=0)
        ours, exact, default = race(steps).values()
        rows.append(
            [n, f"{ours:.1f}", f"{exact:.1f}", f"{exact / ours:.1f}", f"{default:.1f}", f"{default / ours:.1f}"]
        )
    header = ["points", "covary", "GPyTorch Cholesky", "ratio", "GPyTorch default", "ratio"]
    table(f"Training step in ms ({machine()})", header, rows)


if __name__ == "__main__":
    main([int(n) for n in sys.argv[1:]] or [100, 500, 2000, 4000])
