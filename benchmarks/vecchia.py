"""Vecchia's approximation on real data, beside GPBoost, and how its cost grows. Linux only.

On the satellite data both sides fit the same model: a linear trend, an exponential kernel with one lengthscale or one
for each axis, and noise. Both condition on 20 neighbours and predict from 40, from their own default starts. Each side
orders the points in its own way, so the fits are also compared under one closer approximation of the evidence.
"""

import argparse
import resource
import time
from typing import Any, NamedTuple

import numpy as np
import torch
from common import DATA, machine, table
from memory import _growth, alone

import covary
from covary.kernels import MaternKernel, ScaleKernel
from covary.solvers import Vecchia

NEIGHBORS, PREDICTION_NEIGHBORS, CLOSER_NEIGHBORS = 20, 40, 100


class Model(covary.models.ExactGP):
    def __init__(self, x: torch.Tensor, y: torch.Tensor, mean: Any, kernel: Any, solver: Vecchia) -> None:
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood(), solver=solver)
        self.mean_module, self.covar_module = mean, kernel
        self.double()

    def forward(self, x: torch.Tensor) -> Any:
        return covary.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def read(name: str) -> torch.Tensor:
    return torch.from_numpy(np.loadtxt(DATA / name, delimiter=",", skiprows=1))


def satellite(rows: int | None) -> tuple[torch.Tensor, ...]:
    """All rows, or so many at random and the same share of the test rows. Contiguous, since GPBoost ignores strides."""
    train, test = read("heaton_satellite_train.csv.gz"), read("heaton_satellite_test.csv")
    if rows is not None:
        generator, count = torch.Generator().manual_seed(0), len(train)
        train, test = (t[torch.randperm(len(t), generator=generator)[: rows * len(t) // count]] for t in (train, test))
    centre = train[:, :2].mean(0)
    return train[:, :2] - centre, train[:, 2].contiguous(), test[:, :2] - centre, test[:, 2]


def scores(mean: Any, variance: Any, truth: torch.Tensor) -> list[str]:
    """The RMSE, the coverage of 95% intervals, and the process's peak GB."""
    error, variance = torch.as_tensor(mean) - truth, torch.as_tensor(variance)
    covered = (error.abs() < 1.96 * variance.sqrt()).double().mean()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return [f"{error.square().mean().sqrt():.3f}", f"{covered:.3f}", f"{peak:.2f}"]


@torch.no_grad()
def predicted(model: Model, test: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    prediction = model.likelihood(model(test))
    return prediction.mean, prediction.variance


def exponential(x: torch.Tensor, y: torch.Tensor, lengthscales: int, solver: Vecchia) -> Model:
    kernel = ScaleKernel(MaternKernel(0.5, ard_num_dims=2 if lengthscales == 2 else None))
    return Model(x, y, covary.means.LinearMean(2), kernel, solver)


class Run(NamedTuple):
    fit_seconds: float
    predict_seconds: float
    evidence: float
    """In nats, by the library's own approximation."""
    scores: list[str]
    parameters: list[float]
    """The intercept, two slopes, the noise, the variance and the lengthscales."""


def with_covary(lengthscales: int, rows: int | None) -> Run:
    x, y, test, truth = satellite(rows)
    began = time.perf_counter()
    model = exponential(x, y, lengthscales, Vecchia(NEIGHBORS, PREDICTION_NEIGHBORS))
    report, fitted = covary.fit(model, progress=False), time.perf_counter()
    moments, ended = predicted(model, test), time.perf_counter()
    mean, kernel = model.mean_module, model.covar_module
    found = mean.bias, mean.weights, model.likelihood.noise, kernel.outputscale, kernel.base_kernel.lengthscale
    parameters = torch.cat([tensor.flatten() for tensor in found]).tolist()
    return Run(fitted - began, ended - fitted, report.objective * len(y), scores(*moments, truth), parameters)


def with_gpboost(lengthscales: int, rows: int | None) -> Run:
    from gpboost import GPModel

    x, y, test, truth = satellite(rows)

    def trend(points: torch.Tensor) -> np.ndarray:
        return np.column_stack([np.ones(len(points)), points.numpy()])

    began = time.perf_counter()
    model = GPModel(
        gp_coords=x.numpy(),
        cov_function="matern_ard" if lengthscales == 2 else "matern",
        cov_fct_shape=0.5,
        gp_approx="vecchia",
        num_neighbors=NEIGHBORS,
        num_parallel_threads=torch.get_num_threads(),
    )
    model.fit(y=y.numpy(), X=trend(x))
    fitted = time.perf_counter()
    model.set_prediction_data(num_neighbors_pred=PREDICTION_NEIGHBORS)
    found = model.predict(gp_coords_pred=test.numpy(), X_pred=trend(test), predict_var=True, predict_response=True)
    ended, evidence = time.perf_counter(), -model.get_current_neg_log_likelihood()
    parameters = [float(value) for part in (model.get_coef(), model.get_cov_pars()) for value in np.ravel(part)]
    return Run(fitted - began, ended - fitted, evidence, scores(found["mu"], found["var"], truth), parameters)


@torch.no_grad()
def closer_evidence(parameters: list[float], rows: int | None) -> float:
    (x, y, *_), values = satellite(rows), torch.tensor(parameters, dtype=torch.float64)
    kernel = MaternKernel(0.5, ard_num_dims=2).double().initialize(lengthscale=values[5:].expand(2))
    covariance = (kernel(x) * values[4]).add_jitter(parameters[3])
    return Vecchia(CLOSER_NEIGHBORS).log_density(covariance, y - values[0] - x @ values[1:3]).item()


def heaton(rows: int | None, kernels: list[int]) -> None:
    alone(with_covary, 1, 2000)  # a first use compiles, and later processes load the result from disk
    lines: list[list[object]] = []
    for lengthscales in kernels:
        runs = {"GPBoost": alone(with_gpboost, lengthscales, rows), "covary": alone(with_covary, lengthscales, rows)}
        for name, run in runs.items():
            evidences = f"{run.evidence:.1f}", f"{alone(closer_evidence, run.parameters, rows):.1f}"
            seconds, speed = (f"{s:.2f}" for s in run[:2]), sum(runs["GPBoost"][:2]) / sum(run[:2])
            lines.append([lengthscales, name, *seconds, f"{speed:.1f}", *evidences, *run.scores])
    head = ["lengthscales", "", "fit, s", "predict, s", "speed", "own evidence", f"by {CLOSER_NEIGHBORS} neighbours"]
    title = f"Satellite data, {'all' if rows is None else f'{rows:,}'} rows, each from a fresh process ({machine()})"
    table(title, [*head, "RMSE", "95% coverage", "peak GB"], lines)


def best_of(name: str, models: dict[str, Model], test: torch.Tensor, truth: torch.Tensor) -> list[object]:
    """How whichever model has the most evidence on the training data predicts."""
    began = time.perf_counter()
    reports = {key: covary.fit(model, progress=False) for key, model in models.items()}
    for key, report in reports.items():
        print(f"{key}: {report}", flush=True)
    moments = predicted(models[max(reports, key=lambda key: reports[key].objective)], test)
    return [name, f"{time.perf_counter() - began:.0f}", *scores(*moments, truth)]


def best() -> list[object]:
    x, y, test, truth = satellite(None)
    kernels = {
        "exponential": ScaleKernel(MaternKernel(0.5, ard_num_dims=2)),
        "two scales": ScaleKernel(MaternKernel(0.5, ard_num_dims=2)) + ScaleKernel(MaternKernel(1.5, ard_num_dims=2)),
    }
    models = {name: Model(x, y, covary.means.LinearMean(2), kernel, Vecchia(20)) for name, kernel in kernels.items()}
    return best_of("Heaton, chosen by evidence", models, test, truth)


def tabular(name: str, data: torch.Tensor, held_out: torch.Tensor, solver: Vecchia) -> list[object]:
    x, y = data[:, :-1], data[:, -1]
    kernels = {f"nu = {nu}": ScaleKernel(MaternKernel(nu, ard_num_dims=x.shape[-1])) for nu in (0.5, 2.5)}
    models = {
        key: Model(x[~held_out], y[~held_out], covary.means.ConstantMean(), k, solver) for key, k in kernels.items()
    }
    return best_of(name, models, x[held_out], y[held_out])


def kin40k() -> list[object]:
    return tabular("kin40k, fold 0", read("uci_kin40k.csv.gz"), read("uci_kin40k_folds.csv") == 0, Vecchia(30, 400))


def protein() -> list[object]:
    data = read("uci_protein.csv.gz")
    held_out = torch.zeros(len(data), dtype=torch.bool).index_fill(
        0, read("uci_protein_test_indices.csv")[:, 0].long(), True
    )
    return tabular("protein, split 0", data, held_out, Vecchia(30))


def cost(n: int) -> tuple[float, float, int]:
    """Seconds for a first step, which finds the neighbours, and for a second; and the growth of memory."""
    times = []

    def steps(count: int) -> None:
        x = torch.rand(count, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        model = Model(x, x.sum(-1).sin(), covary.means.ConstantMean(), ScaleKernel(MaternKernel(1.5)), Vecchia(20))
        for _ in range(2):
            began = time.perf_counter()
            covary.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), model.train_targets).backward()
            times.append(time.perf_counter() - began)

    steps(2000)  # loads the libraries' own code and buffers
    memory = _growth(lambda: steps(n))
    return times[-2], times[-1], memory


def growth() -> None:
    costs = {n: alone(cost, n) for n in (10**5, 10**6)}
    rows = [
        [f"{n:,}", f"{first:.1f}", f"{step:.1f}", f"{memory / 2**20:.0f}"] for n, (first, step, memory) in costs.items()
    ]
    rows.append(["ratio", *(f"{large / small:.1f}" for small, large in zip(*costs.values(), strict=True))])
    table(f"Vecchia(20) in two dimensions ({machine()})", ["points", "first step, s", "later steps, s", "MiB"], rows)


if __name__ == "__main__":
    fits = {part.__name__: part for part in (best, kin40k, protein)}
    names = ["heaton", *fits, "growth"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=names, help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--rows", type=int, help="for heaton, the number of training rows; by default all")
    parser.add_argument("--lengthscales", type=int, choices=(1, 2), help="for heaton, only this kernel")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"no part is named {', '.join(sorted(unknown))}")
    if "heaton" in options.parts:
        heaton(options.rows, [options.lengthscales] if options.lengthscales else [1, 2])
    if rows := [alone(fits[part]) for part in options.parts if part in fits]:
        table(f"Fit and prediction ({machine()})", ["", "seconds", "RMSE", "95% coverage", "peak GB"], rows)
    if "growth" in options.parts:
        growth()
