"""SAAS in 100 dimensions: `sampling` beside BoTorch, and `optimisation` of Branin. Name one to run it alone."""

import statistics
import sys
import time
import warnings

import arviz
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_fully_bayesian_model_nuts
from botorch.models.fully_bayesian import SaasFullyBayesianSingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin
from common import machine, table

import covary

DIMENSIONS, ACTIVE = 100, [17, 63]


def branin(x: torch.Tensor) -> torch.Tensor:
    low, high = Branin().bounds.double()
    return Branin()(low + (high - low) * x[..., ACTIVE])


def design(n: int, seed: int) -> torch.Tensor:
    return torch.quasirandom.SobolEngine(DIMENSIONS, scramble=True, seed=seed).draw(n, dtype=torch.float64)


def standardised(y: torch.Tensor) -> torch.Tensor:
    return (y - y.mean()) / y.std()


def effective_samples(model: torch.nn.Module) -> list[float]:
    """One figure for each hyperparameter that predictions depend on, by the same estimator for both libraries."""
    kernel = model.covar_module
    draws = kernel.base_kernel.lengthscale, kernel.outputscale, model.likelihood.noise, model.mean_module.constant
    columns = torch.cat([each.detach().reshape(len(each), -1) for each in draws], -1).T
    return [float(arviz.ess(column.numpy())) for column in columns]


def sampling() -> None:
    """Both at their defaults, without thinning, which costs nothing."""
    rows = []
    for n in (50, 100):
        x, figures = design(n, seed=0), []
        y = standardised(branin(x))
        ours, theirs = covary.models.SaasGP(x, y), SaasFullyBayesianSingleTaskGP(x, y.unsqueeze(-1))
        for name, model in (("covary", ours), ("BoTorch", theirs)):
            began = time.perf_counter()
            if model is ours:
                covary.sample_hyperparameters(model, thinning=1, progress=False)
            else:
                fit_fully_bayesian_model_nuts(model, thinning=1, disable_progbar=True)
            seconds, sizes = time.perf_counter() - began, effective_samples(model)
            figures.append((seconds, min(sizes) / seconds, statistics.median(sizes) / seconds))
            found = sorted(model.median_lengthscale.argsort()[:2].tolist())
            rows.append([n, name, *(f"{value:.3g}" for value in figures[-1]), found])
        rows.append([n, "ratio", "", *(f"{figures[0][i] / figures[1][i]:.1f}" for i in (1, 2)), ""])
    header = ["points", "", "seconds", "least ESS a second", "median ESS a second", "most relevant"]
    table(f"SAAS by NUTS ({machine()})", header, rows)


def saasbo(seed: int, first: int = 10, budget: int = 50) -> list[object]:
    torch.manual_seed(seed)
    x, began = design(first, seed), time.perf_counter()
    bounds = torch.stack([x.new_zeros(DIMENSIONS), x.new_ones(DIMENSIONS)])
    while len(x) < budget:
        y = standardised(-branin(x))
        model = covary.models.SaasGP(x, y)
        covary.sample_hyperparameters(model, warmup=128, samples=128, thinning=8, seed=seed, progress=False)
        acquisition = LogExpectedImprovement(covary.botorch.as_model(model), best_f=y.max())
        options = {"sample_around_best": True, "maxiter": 100}
        x = torch.cat([x, optimize_acqf(acquisition, bounds, q=1, num_restarts=4, raw_samples=512, options=options)[0]])
    found = sorted(model.median_lengthscale.argsort()[:2].tolist())
    return [seed, round(branin(x).min().item(), 4), found, round(time.perf_counter() - began)]


def optimisation() -> None:
    rows = [saasbo(seed) for seed in range(5)]
    title = f"SAASBO: Branin, least 0.398, in inputs {ACTIVE}; median best {statistics.median(row[1] for row in rows)}"
    table(title, ["seed", "best of 50", "most relevant", "seconds"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in sys.argv[1:] or ("sampling", "optimisation"):
        {"sampling": sampling, "optimisation": optimisation}[part]()
