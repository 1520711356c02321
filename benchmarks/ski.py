"""A training step and a prediction of structured kernel interpolation, beside GPyTorch's default, in float32.

Name cases to run those. The last four run only if named, because GPyTorch takes many minutes over them.
"""

import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import gpytorch
import torch
from common import machine, race, table

import covary

# Points, features, nodes on each axis, and the form of the kernel.
CASES = {
    "line": (1000, 1, 1000, "plain"),
    "rough line": (1000, 1, 1000, "matern"),
    "plane": (1600, 2, 40, "plain"),
    "rough plane": (1600, 2, 40, "matern"),
    "additive": (5000, 8, 100, "additive"),
    "deep kernel": (13_000, 18, 100, "deep"),
    "many points": (100_000, 2, 30, "plain"),
    "many points, rough": (100_000, 2, 30, "matern"),
}


def ski_model(gp: ModuleType, n: int, features: int, size: int, form: str) -> Any:
    torch.manual_seed(0)
    x, K = torch.rand(n, features), gp.kernels
    y = torch.sin(6 * x).sum(-1) + 0.1 * torch.randn(n)

    class Model(gp.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(x, y, gp.likelihoods.GaussianLikelihood())
            # About where training ends: at the start, conjugate gradients have little to do and the rank is lowest.
            self.likelihood.noise = 0.02
            base = (K.MaternKernel(1.5) if form == "matern" else K.RBFKernel()).initialize(lengthscale=0.25)
            kernel = K.GridInterpolationKernel(base, size, {"additive": 1, "deep": 2}.get(form, features))
            self.mean_module = gp.means.ConstantMean()
            self.covar_module = K.ScaleKernel(
                K.AdditiveStructureKernel(kernel, features) if form == "additive" else kernel
            )
            layers = []
            if form == "deep":
                layers = [torch.nn.Linear(features, 50), torch.nn.ReLU(), torch.nn.Linear(50, 2)]
                layers.append(gp.utils.grid.ScaleToBounds(-1, 1))
            self.net = torch.nn.Sequential(*layers)

        def forward(self, x: torch.Tensor) -> Any:
            x = self.net(x)
            return gp.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    return Model()


def stepper(gp: ModuleType, model: Any) -> Callable[[], None]:
    objective = gp.ExactMarginalLogLikelihood(model.likelihood, model)

    def step() -> None:
        model.zero_grad()
        objective(model.train()(*model.train_inputs), model.train_targets).backward()

    return step


def predictor(gp: ModuleType, model: Any) -> Callable[[], object]:
    """Conditioning included."""
    test = 0.05 + 0.9 * model.train_inputs[0][:1000]

    def predict() -> object:
        with torch.no_grad(), gp.settings.fast_pred_var():
            posterior = model.train().eval()(test)
            return posterior.mean, posterior.variance

    return predict


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore")
    models = {name: {gp: ski_model(gp, *CASES[name]) for gp in (covary, gpytorch)} for name in names}
    for title, task in (("Training step", stepper), ("First 1,000 predictions", predictor)):
        rows: list[list[object]] = []
        for name in names:
            ours, theirs = race({gp.__name__: task(gp, model) for gp, model in models[name].items()}, 3).values()
            rows.append([name, *CASES[name][:3], f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.1f}"])
        header = ["case", "points", "features", "grid size", "covary", "GPyTorch default", "ratio"]
        table(f"{title} in ms ({machine()})", header, rows)


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES)[:4])
