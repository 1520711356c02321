"""`GPRegressor` at its defaults on UCI regression sets, and scikit-learn's time. Give names to run fewer."""

import sys
import time
import warnings

import numpy as np
from common import DATA, machine, splits, table
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from covary.sklearn import GPRegressor

# How many splits covary runs, and on how many of those scikit-learn takes turns with it.
SPLITS = {"yacht": (5, 5), "energy": (5, 2), "concrete": (5, 2), "wine_red": (2, 1), "power": (1, 0), "kin8nm": (1, 0)}


def with_covary(x, y, query):
    return GPRegressor().fit(x, y).predict(query, return_std=True)


def with_sklearn(x, y, query):
    centre, scale = x.mean(0), x.std(0)
    kernel = ConstantKernel() * Matern(np.ones(x.shape[1]), nu=2.5) + WhiteKernel(0.1)
    regressor = GaussianProcessRegressor(kernel, normalize_y=True).fit((x - centre) / scale, y)
    return regressor.predict((query - centre) / scale, return_std=True)


def scores(fit, x, y, query, truth) -> list[float]:
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        mean, std = fit(x, y, query)
    seconds, miss = time.perf_counter() - began, np.abs(mean - truth)
    return [np.sqrt(np.mean(miss**2)), np.mean(miss < 1.96 * std), seconds]


def row(name: str) -> list[object]:
    (count, raced), ours, ratios = SPLITS[name], [], []
    for position, problem in enumerate(splits(name)[:count]):
        ours.append(scores(with_covary, *problem))
        if position < raced:
            ratios.append(scores(with_sklearn, *problem)[-1] / ours[-1][-1])
    error, coverage, seconds = np.mean(ours, 0)
    return [name, f"{error:.4g}", f"{coverage:.3f}", f"{seconds:.1f}", f"{np.mean(ratios):.1f}" if ratios else ""]


if __name__ == "__main__":
    if not DATA.is_dir():
        print(f"Skipped the estimators: there is no {DATA}. Set COVARY_DATA to the folder of UCI tables.")
        sys.exit()
    header = ["set", "RMSE", "95% coverage", "seconds", "times as fast as scikit-learn"]
    table(f"Estimators at their defaults ({machine()})", header, map(row, sys.argv[1:] or SPLITS))
