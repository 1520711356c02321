"""Vecchia's approximation on real data, beside GPBoost, and how its cost grows. Linux only.

Name parts to run only those: heaton, gpboost, best, kin40k, protein, growth.
"""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from common import DATA, machine, table
from memory import _growth, alone

import covary
from covary.kernels import MaternKernel, ScaleKernel
from covary.solvers import Vecchia


class Model(covary.models.ExactGP):
    def __init__(self, x: torch.Tensor, y: torch.Tensor, mean: Any, kernel: Any, solver: Vecchia) -> None:
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood(), solver=solver)
        self.mean_module, self.covar_module = mean, kernel
        self.double()

    def forward(self, x: torch.Tensor) -> Any:
        return covary.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def read(name: str) -> torch.Tensor:
    return torch.from_numpy(np.loadtxt(DATA / name, delimiter=",", skiprows=1))


def satellite() -> tuple[torch.Tensor, ...]:
    """Contiguous, since GPBoost ignores strides."""
    train, test = read("heaton_satellite_train.csv.gz"), read("heaton_satellite_test.csv")
    centre = train[:, :2].mean(0)
    return train[:, :2] - centre, train[:, 2].contiguous(), test[:, :2] - centre, test[:, 2]


def scored(name: str, predict: Callable[[], tuple[Any, Any]], truth: torch.Tensor) -> list[object]:
    began = time.perf_counter()
    mean, variance = map(torch.as_tensor, predict())
    seconds, error = time.perf_counter() - began, mean - truth
    covered = (error.abs() < 1.96 * variance.sqrt()).double().mean()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return [name, f"{seconds:.0f}", f"{error.square().mean().sqrt():.3f}", f"{covered:.3f}", f"{peak:.2f}"]


def best_of(models: dict[str, Model], test: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The prediction of whichever has the most evidence on the training data."""
    reports = {name: covary.fit(model, progress=False) for name, model in models.items()}
    for name, report in reports.items():
        print(f"{name}: {report}", flush=True)
    model = models[max(reports, key=lambda name: reports[name].objective)]
    with torch.no_grad():
        prediction = model.likelihood(model(test))
        return prediction.mean, prediction.variance


def heaton() -> list[object]:
    x, y, test, truth = satellite()
    model = Model(x, y, covary.means.LinearMean(2), ScaleKernel(MaternKernel(0.5, ard_num_dims=2)), Vecchia(20))
    return scored("Heaton, covary", lambda: best_of({"exponential": model}, test), truth)


def gpboost() -> list[object]:
    from gpboost import GPModel

    x, y, test, truth = satellite()

    def trend(points: torch.Tensor) -> np.ndarray:
        return np.column_stack([np.ones(len(points)), points.numpy()])

    def predict() -> tuple[Any, Any]:
        model = GPModel(gp_coords=x.numpy(), cov_function="exponential", gp_approx="vecchia", num_neighbors=20)
        model.fit(y=y.numpy(), X=trend(x))
        found = model.predict(gp_coords_pred=test.numpy(), X_pred=trend(test), predict_var=True, predict_response=True)
        return found["mu"], found["var"]

    return scored("Heaton, GPBoost", predict, truth)


def best() -> list[object]:
    x, y, test, truth = satellite()
    kernels = {
        "exponential": ScaleKernel(MaternKernel(0.5, ard_num_dims=2)),
        "two scales": ScaleKernel(MaternKernel(0.5, ard_num_dims=2)) + ScaleKernel(MaternKernel(1.5, ard_num_dims=2)),
    }
    models = {name: Model(x, y, covary.means.LinearMean(2), kernel, Vecchia(20)) for name, kernel in kernels.items()}
    return scored("Heaton, chosen by evidence", lambda: best_of(models, test), truth)


def tabular(name: str, data: torch.Tensor, held_out: torch.Tensor, solver: Vecchia) -> list[object]:
    x, y = data[:, :-1], data[:, -1]
    kernels = {f"nu = {nu}": ScaleKernel(MaternKernel(nu, ard_num_dims=x.shape[-1])) for nu in (0.5, 2.5)}
    models = {
        key: Model(x[~held_out], y[~held_out], covary.means.ConstantMean(), k, solver) for key, k in kernels.items()
    }
    return scored(name, lambda: best_of(models, x[held_out]), y[held_out])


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
    fits = {part.__name__: part for part in (heaton, gpboost, best, kin40k, protein)}
    parts = sys.argv[1:] or [*fits, "growth"]
    if rows := [alone(fits[part]) for part in parts if part != "growth"]:
        table(f"Fit and prediction ({machine()})", ["", "seconds", "RMSE", "95% coverage", "peak GB"], rows)
    if "growth" in parts:
        growth()
