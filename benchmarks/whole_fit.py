"""A whole fit and prediction on the UCI concrete data, beside scikit-learn, BoTorch and libKriging.

Each fits a Matérn-5/2 with a lengthscale for each feature, plus noise, by maximum likelihood. libKriging's is a product
over the features, and BoTorch's has its priors. None may reach a higher evidence than covary.
"""

import math
import time
import warnings
from collections.abc import Iterator

import numpy as np
import pylibkriging
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from common import DATA, Ratio, main, matern_model, splits
from gpytorch.mlls import ExactMarginalLogLikelihood
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

import covary

Fit = tuple[np.ndarray, float]
"""The predicted mean, and the log evidence for each point in the target's own units."""


def with_covary(x: np.ndarray, y: np.ndarray, query: np.ndarray) -> Fit:
    model = matern_model(covary, torch.from_numpy(x), torch.from_numpy(y))  # raw units: fit takes care of scales
    report = covary.fit(model, progress=False)
    with torch.no_grad():
        return model(torch.from_numpy(query)).mean.numpy(), report.objective


def with_sklearn(x: np.ndarray, y: np.ndarray, query: np.ndarray) -> Fit:
    centre, scale = x.mean(0), x.std(0)
    kernel = ConstantKernel() * Matern(np.ones(x.shape[1]), nu=2.5) + WhiteKernel(0.1)
    fitted = GaussianProcessRegressor(kernel, normalize_y=True).fit((x - centre) / scale, y)
    return fitted.predict((query - centre) / scale), fitted.log_marginal_likelihood_value_ / len(y) - math.log(y.std())


def with_botorch(x: np.ndarray, y: np.ndarray, query: np.ndarray) -> Fit:
    kernel = get_covar_module_with_dim_scaled_prior(x.shape[1], use_rbf_kernel=False)
    inputs, targets = torch.tensor(x), torch.tensor(y)[:, None]
    model = SingleTaskGP(inputs, targets, covar_module=kernel, input_transform=Normalize(x.shape[1]))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        mean = model.posterior(torch.tensor(query)).mean.numpy()[:, 0]
        evidence = model.likelihood(model.train()(*model.train_inputs)).log_prob(model.train_targets).item()
    return mean, evidence / len(y) - math.log(y.std(ddof=1))


def with_libkriging(x: np.ndarray, y: np.ndarray, query: np.ndarray) -> Fit:
    model = pylibkriging.Kriging("matern5_2", "nugget")
    model.fit(y, np.asfortranarray(x), "constant", True, "BFGS", "LL", {})
    mean = model.predict(np.asfortranarray(query), False, False, False)[0].ravel()
    return mean, model.logLikelihood() / len(y) - math.log(np.ptp(y))


FITS = {"covary": with_covary, "scikit-learn": with_sklearn, "BoTorch": with_botorch, "libKriging": with_libkriging}


def scores(fit, x, y, query, truth) -> tuple[float, float, float]:
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        mean, evidence = fit(x, np.ascontiguousarray(y), query)
    return 1e3 * (time.perf_counter() - began), evidence, np.sqrt(np.mean((mean - truth) ** 2))


def ratios(device: str) -> Iterator[Ratio]:
    if device != "cpu" or not DATA.is_dir():
        print(f"Skipped the whole fits, which need the CPU and {DATA}. COVARY_DATA names another folder.")
        return
    for fit in FITS.values():  # a first call loads code
        scores(fit, *(part[::10] for part in splits("concrete")[0]))
    found = np.array([[scores(fit, *split) for fit in FITS.values()] for split in splits("concrete")])
    assert (found[:, :1, 1] >= found[:, 1:, 1] - 1e-6).all(), f"A peer found a better optimum: {found[..., 1]}"
    (ours, _, our_error), *others = found.mean(0)
    for name, (theirs, _, error) in zip([*FITS][1:], others, strict=True):
        yield Ratio(f"Whole fit on concrete, RMSE {our_error:.2f}", f"{name}, RMSE {error:.2f}", ours, theirs, 5)


if __name__ == "__main__":
    main(ratios)
