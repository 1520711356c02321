"""A whole fit and prediction on UCI regression sets, beside scikit-learn. Give names to run others than concrete."""

import sys
import time
import warnings

import numpy as np
import torch
from common import DATA, machine, matern_model, table
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

import covary


def with_covary(x: np.ndarray, y: np.ndarray, query: np.ndarray) -> np.ndarray:
    model = matern_model(covary, torch.from_numpy(x), torch.from_numpy(y))  # raw units: fit takes care of scales
    print(covary.fit(model, progress=False), file=sys.stderr)
    with torch.no_grad():
        return model(torch.from_numpy(query)).mean.numpy()


def with_sklearn(x: np.ndarray, y: np.ndarray, query: np.ndarray) -> np.ndarray:
    centre, scale = x.mean(0), x.std(0)
    kernel = ConstantKernel() * Matern(np.ones(x.shape[1]), nu=2.5) + WhiteKernel(0.1)
    with warnings.catch_warnings(action="ignore"):
        regressor = GaussianProcessRegressor(kernel, normalize_y=True).fit((x - centre) / scale, y)
    return regressor.predict((query - centre) / scale)


def row(name: str) -> list[object]:
    data = np.loadtxt(DATA / f"uci_{name}.csv", delimiter=",", skiprows=1)
    splits = np.loadtxt(DATA / f"uci_{name}_test_indices.csv", delimiter=",", skiprows=1, dtype=int).T
    results = np.zeros((len(splits), 2, 2))
    for split, rows in enumerate(splits):
        train, test = np.delete(data, rows, 0), data[rows]
        for side, fit in enumerate((with_covary, with_sklearn)):
            began = time.perf_counter()
            mean = fit(train[:, :-1], train[:, -1], test[:, :-1])
            results[split, side] = np.sqrt(np.mean((mean - test[:, -1]) ** 2)), time.perf_counter() - began
    (our_error, our_time), (their_error, their_time) = results.mean(0)
    return [
        name,
        f"{our_error:.3f}",
        f"{our_time:.1f}",
        f"{their_error:.3f}",
        f"{their_time:.1f}",
        f"{their_time / our_time:.1f}",
    ]


if __name__ == "__main__":
    if not DATA.is_dir():
        print(f"Skipped the whole fits: there is no {DATA}. Set COVARY_DATA to the folder of UCI tables.")
        sys.exit()
    header = ["set", "covary RMSE", "seconds", "scikit-learn RMSE", "seconds", "ratio"]
    table(
        f"Whole fits, mean over five splits ({machine()})", header, [row(name) for name in sys.argv[1:] or ["concrete"]]
    )
