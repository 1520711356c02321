"""The objective and gradient of an SVGP and of an SGPR model, beside GPyTorch with its default settings."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import gpytorch
import torch
from common import Ratio, main, matern_model, problem, race
from variational import BATCH, INDUCING, svgp

import covary

POINTS = 40_000
Setup = tuple[Any, Any, torch.Tensor, torch.Tensor]


def variational(gp: ModuleType, x: torch.Tensor, y: torch.Tensor) -> Setup:
    torch.manual_seed(0)
    model = svgp(gp, x[-INDUCING:].clone()).to(x.device, x.dtype)
    model(x[:BATCH])  # starts q(u) at the prior, where most gradients vanish
    for parameter in model.variational_strategy._variational_distribution.parameters():
        noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(1))
        parameter.data.mul_(0.5).add_(noise.to(parameter), alpha=0.01)
    return model, gp.mlls.VariationalELBO(model.likelihood, model, num_data=len(y)), x[:BATCH], y[:BATCH]


def collapsed(gp: ModuleType, x: torch.Tensor, y: torch.Tensor) -> Setup:
    model = matern_model(gp, x, y)
    model.covar_module = gp.kernels.InducingPointKernel(model.covar_module, x[:INDUCING].clone(), model.likelihood)
    return model, gp.ExactMarginalLogLikelihood(model.likelihood, model), x, y


def stepper(model: Any, objective: Any, x: torch.Tensor, y: torch.Tensor) -> Callable[[], dict[str, torch.Tensor]]:
    parameters = dict(model.named_parameters())

    def step() -> dict[str, torch.Tensor]:
        for parameter in parameters.values():
            parameter.grad = None
        loss = -objective(model(x), y)
        loss.backward()
        return {"loss": loss, **{name: parameter.grad for name, parameter in parameters.items()}}

    return step


CASES = [
    (f"SVGP step, {INDUCING} inducing points, batch of {BATCH:,}", variational, 2.5),
    (f"SGPR step, {POINTS:,} points, {INDUCING} inducing", collapsed, 3),
]


def ratios(device: str) -> Iterator[Ratio]:
    for name, build, target in CASES:
        # In float32, GPyTorch's SGPR gradient in the inducing points is 5% from its own in float64.
        for dtype, tolerance in (torch.float32, 0.1), (torch.float64, 1e-7):
            x, y = (tensor.to(device, dtype) for tensor in problem(POINTS))
            steps = {gp.__name__: stepper(*build(gp, x, y)) for gp in (covary, gpytorch)}
            ours, theirs = (step() for step in steps.values())
            for key, expected in theirs.items():
                torch.testing.assert_close(ours[key], expected, atol=tolerance * expected.abs().max().item(), rtol=0)
            yield Ratio(f"{name}, {str(dtype).removeprefix('torch.')}", "GPyTorch", *race(steps).values(), target)


if __name__ == "__main__":
    main(ratios)
