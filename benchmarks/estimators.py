"""`GPRegressor` at its defaults on UCI regression sets, beside scikit-learn and BoTorch. Give names to run fewer."""

import sys
import time
import warnings

import numpy as np
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from common import DATA, machine, splits, table
from gpytorch.mlls import ExactMarginalLogLikelihood
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from covary.sklearn import GPRegressor

SPLITS = {"yacht": 5, "energy": 5, "concrete": 5, "wine_red": 2, "power": 1, "kin8nm": 1}
MOST_ROWS_FOR_PEERS = 2000


def with_covary(x, y, query):
    return GPRegressor().fit(x, y).predict(query, return_std=True)


def with_sklearn(x, y, query):
    centre, scale = x.mean(0), x.std(0)
    kernel = ConstantKernel() * Matern(np.ones(x.shape[1]), nu=2.5) + WhiteKernel(0.1)
    regressor = GaussianProcessRegressor(kernel, normalize_y=True).fit((x - centre) / scale, y)
    return regressor.predict((query - centre) / scale, return_std=True)


def with_botorch(x, y, query):
    model = SingleTaskGP(torch.tensor(x), torch.tensor(y)[:, None], input_transform=Normalize(x.shape[1]))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        posterior = model.posterior(torch.tensor(query), observation_noise=True)
        return posterior.mean.numpy()[:, 0], posterior.variance.sqrt().numpy()[:, 0]


def scores(fit, x, y, query, truth) -> list[float]:
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        mean, std = fit(x, y, query)
    seconds, miss = time.perf_counter() - began, np.abs(mean - truth)
    return [np.sqrt(np.mean(miss**2)), np.mean(miss < 1.96 * std), seconds]


def rows(name: str):
    problems = splits(name)[: SPLITS[name]]
    peers = {"scikit-learn": with_sklearn, "BoTorch": with_botorch} if len(problems[0][0]) < MOST_ROWS_FOR_PEERS else {}
    sides = {"covary": with_covary, **peers}
    found = np.mean([[scores(fit, *problem) for fit in sides.values()] for problem in problems], 0)
    for side, (error, coverage, seconds) in zip(sides, found, strict=True):
        yield [name, side, f"{error:.4g}", f"{coverage:.3f}", f"{seconds:.1f}", f"{seconds / found[0, 2]:.1f}"]


if __name__ == "__main__":
    if not DATA.is_dir():
        print(f"Skipped the estimators: there is no {DATA}. Set COVARY_DATA to the folder of UCI tables.")
        sys.exit()
    header = ["set", "library", "RMSE", "95% coverage", "seconds", "times covary's"]
    table(f"Estimators at their defaults ({machine()})", header, (r for n in sys.argv[1:] or SPLITS for r in rows(n)))
