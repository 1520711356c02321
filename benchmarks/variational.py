"""An SVGP's training step beside GPyTorch's, and each library's time to a test RMSE of 4.31 on protein.

Name parts to run only those: steps, covary, gpytorch.
"""

import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

import gpytorch
import numpy as np
import torch
from common import DATA, machine, race, table

import covary

TARGET, INDUCING, BATCH, EPOCHS = 4.31, 500, 1024, 40


def svgp(gp: ModuleType, points: torch.Tensor) -> Any:
    """A constant mean and a scaled Matérn-5/2 with a lengthscale for each feature, in either library."""
    batch = {"batch_shape": points.shape[:-2]}

    class Model(gp.models.ApproximateGP):
        def __init__(self) -> None:
            q = gp.variational.CholeskyVariationalDistribution(points.shape[-2], **batch)
            super().__init__(gp.variational.VariationalStrategy(self, points, q))
            self.mean_module = gp.means.ConstantMean(**batch)
            matern = gp.kernels.MaternKernel(2.5, ard_num_dims=points.shape[-1], **batch)
            self.covar_module = gp.kernels.ScaleKernel(matern, **batch)
            self.likelihood = gp.likelihoods.GaussianLikelihood()

        def forward(self, x: torch.Tensor) -> Any:
            return gp.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    return Model()


def adam_step(gp: ModuleType, model: Any, count: int) -> Callable[[torch.Tensor, torch.Tensor], None]:
    objective = gp.mlls.VariationalELBO(model.likelihood, model, num_data=count)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        optimiser.zero_grad()
        (-objective(model(x), y).sum()).backward()
        optimiser.step()

    return step


def stepper(gp: ModuleType, inducing: int, rows: int, latents: tuple[int, ...]) -> Callable[[], None]:
    torch.manual_seed(0)
    x, step = torch.randn(rows, 9), adam_step(gp, svgp(gp, torch.randn(*latents, inducing, 9)), 40_000)
    y = torch.sin(x).sum(-1)
    return lambda: step(x, y)


def steps() -> None:
    rows: list[list[object]] = []
    for case in [(50, 256, ()), (500, 1024, ()), (50, 256, (4,)), (500, 1024, (4,))]:
        ours, theirs = race({gp.__name__: stepper(gp, *case) for gp in (covary, gpytorch)}).values()
        rows.append([*case[:2], math.prod(case[2]), f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}"])
    header = ["inducing points", "batch", "latents", "covary", "GPyTorch", "ratio"]
    table(f"SVGP step with Adam in ms, float32 ({machine()})", header, rows)


class Finished(Exception):
    pass


class Protein:
    """Split 0, standardised, with a clock that stops while the test error is measured after each epoch."""

    def __init__(self, gp: ModuleType) -> None:
        data = torch.from_numpy(np.loadtxt(DATA / "uci_protein.csv.gz", delimiter=",", skiprows=1))
        held_out = torch.zeros(len(data), dtype=torch.bool)
        held_out[np.loadtxt(DATA / "uci_protein_test_indices.csv", int, delimiter=",", skiprows=1)[:, 0]] = True
        self.scale = data[~held_out, -1].std().item()
        data = ((data - data[~held_out].mean(0)) / data[~held_out].std(0)).float()
        self.x, self.y, self.test = data[~held_out, :-1], data[~held_out, -1], data[held_out]
        torch.manual_seed(0)
        self.model = svgp(gp, self.x[torch.randperm(len(self.x))[:INDUCING]])
        self.history: list[tuple[float, float]] = []
        self.began = time.perf_counter()

    def end_epoch(self) -> None:
        paused = time.perf_counter()
        with torch.no_grad():
            error = self.model.eval()(self.test[:, :-1]).mean - self.test[:, -1]
        self.model.train()
        self.history.append((paused - self.began, self.scale * error.square().mean().sqrt().item()))
        self.began += time.perf_counter() - paused
        if self.history[-1][1] <= TARGET or len(self.history) == EPOCHS:
            raise Finished


def by_fit(run: Protein) -> None:
    class Watched(covary.mlls.VariationalELBO):
        seen = 0

        def forward(self, output: Any, y: torch.Tensor) -> Any:
            self.seen += len(y)
            if self.seen >= len(run.y) * (len(run.history) + 1):
                run.end_epoch()
            return super().forward(output, y)

    covary.fit(run.model, run.x, run.y, objective=Watched(run.model.likelihood, run.model, len(run.y)), progress=False)


def by_adam(run: Protein) -> None:
    step = adam_step(gpytorch, run.model, len(run.y))
    while True:
        for rows in torch.randperm(len(run.y)).split(BATCH):
            step(run.x[rows], run.y[rows])
        run.end_epoch()


def main(parts: list[str]) -> None:
    torch.optim.Adam([torch.zeros(1)]).zero_grad()  # torch imports a good deal on first use
    if "steps" in parts:
        steps()
    rows: list[list[object]] = []
    for gp, train in ((covary, by_fit), (gpytorch, by_adam)):
        if gp.__name__ in parts:
            run = Protein(gp)
            with suppress(Finished):
                train(run)
            seconds, error = run.history[-1]
            rows.append([gp.__name__, len(run.history), f"{seconds:.1f}", f"{error:.3f}", error <= TARGET])
    if rows:
        header = ["library", "epochs", "seconds", "RMSE", "reached"]
        table(f"Protein, {INDUCING} inducing points, to RMSE {TARGET} ({machine()})", header, rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["steps", "covary", "gpytorch"])
