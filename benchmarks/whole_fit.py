"""Whole default fits on the first rows of shuffled UCI concrete, beside scikit-learn, libKriging and egobox.

Each fits a Matérn-5/2 with a lengthscale for each feature, by maximum likelihood. scikit-learn's is of the distance, as
covary's is. libKriging's and egobox's are products over the features, so covary fits that model too. egobox has no
noise. Every evidence shown comes from one NumPy formula, at the hyperparameters that the library reached.

A search may stop early on one sample and wander on the next. So each size is fitted on several shuffles, and the result
is the one with the median ratio. A shuffle on which the peer reaches a higher evidence for the same model counts as
lost.
"""

import math
import operator
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import NamedTuple

import egobox
import numpy as np
import pylibkriging
import torch
from common import DATA, Ratio, main, matern_model
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

import covary

TARGETS = {
    (30, "scikit-learn"): 2,
    (100, "libKriging"): 1.25,
    (300, "libKriging"): 10,
    (900, "libKriging"): 12,
}
SIZES, EGOBOX_MAX_ROWS = (30, 100, 300, 900), 300  # beyond that, egobox takes minutes
SAME_MODELS = ("covary", "scikit-learn"), ("product", "libKriging")
SHUFFLES = {30: 5, 100: 5, 300: 5, 900: 3}


class Found(NamedTuple):
    """Hyperparameters in the data's units. Without a ``mean``, it is the best constant for the others."""

    lengthscales: np.ndarray
    outputscale: float
    noise: float
    mean: float | None
    is_product: bool


def evidence(x: np.ndarray, y: np.ndarray, found: Found) -> float:
    """The log marginal likelihood, in nats."""
    squares = 5 * ((x[:, None] - x) / found.lengthscales) ** 2
    s = np.sqrt(squares if found.is_product else squares.sum(-1, keepdims=True))
    matrix = found.outputscale * ((1 + s + s * s / 3) * np.exp(-s)).prod(-1) + found.noise * np.eye(len(y))
    weights = np.linalg.solve(matrix, np.ones(len(y)))
    residual = y - (weights @ y / weights.sum() if found.mean is None else found.mean)
    return -(residual @ np.linalg.solve(matrix, residual) + np.linalg.slogdet(2 * math.pi * matrix)[1]) / 2


def with_covary(x: np.ndarray, y: np.ndarray, is_product: bool = False) -> Found:
    model = matern_model(covary, torch.from_numpy(x), torch.from_numpy(y))
    parts = [model.covar_module.base_kernel]
    if is_product:
        parts = [covary.kernels.MaternKernel(active_dims=[i]).double() for i in range(x.shape[1])]
        model.covar_module.base_kernel = reduce(operator.mul, parts)
    covary.fit(model)
    lengthscales = np.concatenate([part.lengthscale.detach().numpy().ravel() for part in parts])
    scalars = model.covar_module.outputscale, model.likelihood.noise, model.mean_module.constant
    return Found(lengthscales, *(scalar.item() for scalar in scalars), is_product)


def with_sklearn(x: np.ndarray, y: np.ndarray) -> Found:
    kernel = ConstantKernel() * Matern(np.ones(x.shape[1]), nu=2.5) + WhiteKernel(0.1)
    fitted = GaussianProcessRegressor(kernel, normalize_y=True).fit(x, y).kernel_
    scale, noise = fitted.k1.k1.constant_value * y.var(), fitted.k2.noise_level * y.var()
    return Found(fitted.k1.k2.length_scale, scale, noise, y.mean(), False)


def with_libkriging(x: np.ndarray, y: np.ndarray) -> Found:
    model = pylibkriging.Kriging("matern5_2", "nugget")
    model.fit(y, np.asfortranarray(x), "constant", True, "BFGS", "LL", {})
    unit = model.scaleY() ** 2
    return Found(
        model.theta().ravel() * model.scaleX().ravel(), model.sigma2() * unit, model.nugget() * unit, None, True
    )


def with_egobox(x: np.ndarray, y: np.ndarray) -> Found:
    model = egobox.Gpx.builder(corr_spec=egobox.CorrelationSpec.MATERN52, seed=0).fit(x, y)
    variance = model.variances.item()
    return Found(x.std(0, ddof=1) / model.thetas.ravel(), variance, 100 * np.finfo(float).eps * variance, None, True)


FITS: dict[str, Callable[[np.ndarray, np.ndarray], Found]] = {
    "covary": with_covary,
    "scikit-learn": with_sklearn,
    "product": partial(with_covary, is_product=True),
    "libKriging": with_libkriging,
    "egobox": with_egobox,
}


def concrete(rows: int, shuffle: int) -> tuple[np.ndarray, np.ndarray]:
    """The first of the distinct rows, shuffled and standardized."""
    table = np.loadtxt(DATA / "uci_concrete.csv", delimiter=",", skiprows=1)
    table = table[np.sort(np.unique(table, axis=0, return_index=True)[1])]
    table = ((table - table.mean(0)) / table.std(0))[np.random.default_rng(shuffle).permutation(len(table))[:rows]]
    return table[:, :-1].copy(), table[:, -1].copy()


def raced(rows: int, shuffle: int, names: list[str]) -> dict[str, tuple[float, float]]:
    """Each one's median milliseconds and its evidence. They take turns, and the quick ones run more often."""
    x, y = concrete(rows, shuffle)
    times: dict[str, list[float]] = {name: [] for name in names}
    found = {}
    for _ in range(3):
        for name in names:
            if sum(times[name]) > 0.5:
                continue
            time.sleep(0.15)  # for the last library's threads to stop spinning
            end = time.perf_counter() + 0.2
            while (began := time.perf_counter()) < end:
                with warnings.catch_warnings(action="ignore"):
                    found[name] = FITS[name](x, y)
                times[name].append(time.perf_counter() - began)
    return {name: (1e3 * statistics.median(times[name]), evidence(x, y, found[name])) for name in names}


def ratios(device: str) -> Iterator[Ratio]:
    if device != "cpu" or not DATA.is_dir():
        print(f"Skipped the whole fits, which need the CPU and {DATA}. COVARY_DATA names another folder.")
        return
    for rows in SIZES:
        names = [name for name in FITS if name != "egobox" or rows <= EGOBOX_MAX_ROWS]
        runs = [raced(rows, shuffle, names) for shuffle in range(SHUFFLES[rows])]
        pairs = [("covary", peer) for peer in names if peer not in ("covary", "product")]
        for ours, peer in *pairs, ("product", "libKriging"):
            is_same_model = (ours, peer) in SAME_MODELS
            lost = [run for run in runs if is_same_model and run[ours][1] < run[peer][1] - 1e-3]
            run = sorted(runs, key=lambda each: each[peer][0] / each[ours][0] * (each not in lost))[len(runs) // 2]
            work = f"Whole fit, {rows} rows{', product kernel' * (ours == 'product')}, evidence {run[ours][1]:.2f}"
            target = TARGETS.get((rows, peer)) if ours == "covary" else None
            ahead = f" (higher on {len(lost)} of {len(runs)} shuffles)" * bool(lost)
            yield Ratio(work, f"{peer}, evidence {run[peer][1]:.2f}{ahead}", run[ours][0], run[peer][0], target)


if __name__ == "__main__":
    main(ratios)
