"""One iteration of Bayesian optimisation on Hartmann-6, beside BoTorch's own model at its defaults."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from common import machine, race, table
from gpytorch.mlls import ExactMarginalLogLikelihood

from covary.botorch import StandardSurrogate

SIZES, SEEDS = (50, 200), 3
BOUNDS = torch.tensor([[0.0] * 6, [1.0] * 6], dtype=torch.float64)
ACQUISITIONS = {
    "LogEI": (1, lambda model, x, y: LogExpectedImprovement(model, y.max())),
    "qLogNEI": (1, lambda model, x, y: qLogNoisyExpectedImprovement(model, x)),
    "qLogNEI, q = 4": (4, lambda model, x, y: qLogNoisyExpectedImprovement(model, x)),
}


def with_covary(x: torch.Tensor, y: torch.Tensor) -> StandardSurrogate:
    model = StandardSurrogate(x, y)
    model.fit()
    return model


def with_botorch(x: torch.Tensor, y: torch.Tensor) -> SingleTaskGP:
    model = SingleTaskGP(x, y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def iteration(fitted: Callable, name: str, points: int, seed: int) -> tuple[torch.Tensor, float]:
    """The model's lengthscales, and the acquisition value of the candidates that it proposes."""
    torch.manual_seed(seed)
    x = torch.rand(points, 6, dtype=torch.float64)
    y = Hartmann(noise_std=0.05, negate=True)(x).unsqueeze(-1)
    model, (q, acquisition) = fitted(x, y), ACQUISITIONS[name]
    torch.manual_seed(seed)
    _, value = optimize_acqf(acquisition(model, x, y), BOUNDS, q=q, num_restarts=10, raw_samples=512)
    return model.covar_module.lengthscale.detach(), value.item()


def row(name: str, points: int) -> list[object]:
    ours = theirs = gap = 0.0
    for seed in range(SEEDS):
        sides = {
            fitted.__name__: partial(iteration, fitted, name, points, seed) for fitted in (with_covary, with_botorch)
        }
        (our_scales, our_value), (their_scales, their_value) = (run() for run in sides.values())
        torch.testing.assert_close(our_scales, their_scales, rtol=1e-2, atol=0)
        gap = max(gap, abs(our_value - their_value))
        times = race(sides, seconds=2)
        ours, theirs = ours + times["with_covary"] / SEEDS, theirs + times["with_botorch"] / SEEDS
    assert gap < 1e-2, f"The acquisition values differ by {gap}."
    return [name, points, f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.1f}", f"{gap:.0e}"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    title = f"Fit and optimise, ms, mean of {SEEDS} data sets ({machine()})"
    header = ["acquisition", "points", "covary", "BoTorch", "ratio", "largest gap in its value"]
    table(title, header, [row(name, points) for name in ACQUISITIONS for points in SIZES])
