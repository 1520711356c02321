"""Where GPyTorch's approximate defaults can be quicker than exact algebra, and how far off they are.

Both libraries get the same float32 model, at hyperparameters that fit the data. Errors are against float64 Cholesky.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import gpytorch
import torch
from common import machine, matern_model, problem, race, table

import covary

STEP_POINTS, TRAINING_POINTS, TEST_POINTS = 6000, 4000, 1000


def fitted(gp: ModuleType, n: int, dtype: torch.dtype) -> Any:
    model = matern_model(gp, *(tensor.to(dtype) for tensor in problem(n)))
    model.covar_module.base_kernel.lengthscale, model.likelihood.noise, model.mean_module.constant = 2.0, 0.01, 5.0
    return model


def step(gp: ModuleType, model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    value = gp.ExactMarginalLogLikelihood(model.likelihood, model)(model(*model.train_inputs), model.train_targets)
    gradients = torch.autograd.grad(value, [p for _, p in sorted(model.named_parameters())])
    return value.detach() * len(model.train_targets), torch.cat([gradient.flatten() for gradient in gradients])


def steps() -> Iterator[list[object]]:
    value, gradient = step(covary, fitted(covary, STEP_POINTS, torch.float64))
    models = {gp: fitted(gp, STEP_POINTS, torch.float32) for gp in (covary, gpytorch)}
    times = race({gp.__name__: lambda gp=gp: step(gp, models[gp]) for gp in models})
    for gp, model in models.items():
        found, slopes = step(gp, model)
        error = f"log evidence {abs(found - value):.2g}, gradient {(slopes - gradient).norm() / gradient.norm():.2%}"
        yield [f"Step, {STEP_POINTS:,} points", gp.__name__, f"{times[gp.__name__]:,.0f}", error]


@torch.no_grad()
def variances() -> Iterator[list[object]]:
    query = problem(TEST_POINTS, seed=1)[0]
    exact, query = fitted(covary, TRAINING_POINTS, torch.float64).eval()(query).variance, query.float()
    models = {gp.__name__: fitted(gp, TRAINING_POINTS, torch.float32).eval() for gp in (covary, gpytorch)}
    with gpytorch.settings.fast_pred_var():
        times = race({name: lambda model=model: model(query).variance for name, model in models.items()})
        for name, model in models.items():
            errors = (model(query).variance / exact - 1).abs()
            work = f"Cached variances, {TEST_POINTS:,} from {TRAINING_POINTS:,}"
            error = f"median {errors.median():.2%}, worst {errors.max():.2%}"
            yield [work, name + ", fast_pred_var" * (name == "gpytorch"), f"{times[name]:,.0f}", error]


if __name__ == "__main__":
    torch.manual_seed(0)
    table(machine(), ["work", "library", "ms", "error"], [*steps(), *variances()])
