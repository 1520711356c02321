"""One training step of sparse and multitask exact GPs, beside GPyTorch with its default settings."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import gpytorch
import torch
from common import FEATURES, machine, problem, race, table

import covary


def step(gp: ModuleType, n: int, dtype: torch.dtype, kernel: Callable[..., Any], tasks: int) -> Callable[[], None]:
    x, y = (tensor.to(dtype) for tensor in problem(n))
    likelihood, mean, normal = (
        gp.likelihoods.GaussianLikelihood(),
        gp.means.ConstantMean(),
        gp.distributions.MultivariateNormal,
    )
    if tasks:
        y = torch.stack([y.roll(task) for task in range(tasks)], -1)
        likelihood, mean = gp.likelihoods.MultitaskGaussianLikelihood(tasks), gp.means.MultitaskMean(mean, tasks)
        normal = gp.distributions.MultitaskMultivariateNormal

    class Model(gp.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(x, y, likelihood)
            self.mean_module, self.covar_module = mean, kernel(gp.kernels, x, likelihood)
            if tasks:
                self.covar_module = gp.kernels.MultitaskKernel(self.covar_module, tasks)

        def forward(self, x: torch.Tensor) -> Any:
            return normal(self.mean_module(x), self.covar_module(x))

    model = Model().to(dtype)
    objective = gp.ExactMarginalLogLikelihood(likelihood, model)
    return lambda: (-objective(model(x), y)).backward()


def sgpr(count: int) -> Callable[..., Any]:
    return lambda k, x, likelihood: k.InducingPointKernel(k.ScaleKernel(k.RBFKernel()), x[:count].clone(), likelihood)


CASES = [
    ("SGPR, 50 inducing points", 1000, sgpr(50), 0),
    ("SGPR, 500 inducing points", 10_000, sgpr(500), 0),
    ("Random features, 256", 10_000, lambda k, *_: k.ScaleKernel(k.RFFKernel(128, FEATURES)), 0),
    ("Kronecker, 2 tasks", 100, lambda k, *_: k.RBFKernel(), 2),
    ("Kronecker, 4 tasks", 1000, lambda k, *_: k.RBFKernel(), 4),
    ("Kronecker SGPR, 3 tasks", 2000, sgpr(100), 3),
]

if __name__ == "__main__":
    rows = []
    for name, n, kernel, tasks in CASES:
        row: list[object] = [name, n]
        for dtype in (torch.float32, torch.float64):
            ms = race({gp.__name__: step(gp, n, dtype, kernel, tasks) for gp in (gpytorch, covary)}, seconds=3)
            row.append(f"{ms['covary']:.1f} ms, {ms['gpytorch'] / ms['covary']:.1f}")
        rows.append(row)
    header = ["model", "points", "float32: time, speed-up", "float64: time, speed-up"]
    table(f"Objective and gradient ({machine()})", header, rows)
