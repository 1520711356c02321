"""Estimators to save, and ways to compare and to damage their files."""

import json

import numpy as np
import safetensors.numpy

from covary import kernels
from covary.automatic.model_file import _digest
from covary.sklearn import GPClassifier, GPRegressor
from support.tables import mixed, smooth


def every_kernel():
    first = {"active_dims": [0]}
    rare = kernels.SpectralMixtureKernel(2, **first) + kernels.CosineKernel(**first) + kernels.PolynomialKernel(2)
    return rare + kernels.ScaleKernel(kernels.PiecewisePolynomialKernel(1, active_dims=[1]))


def labels(y, count):
    return np.array(["low", "mid", "high"])[y.argsort().argsort() * count // len(y)]


TABLE, Y = mixed(30)
X = smooth(30)[0]
CASES = {
    "table": lambda: (GPRegressor("matern32 + linear * constant").fit(TABLE, Y), TABLE),
    "targets": lambda: (GPRegressor("rq").fit(X, np.c_[Y, 1e-8 * X[:, 1]], noise=np.full((30, 2), [1, 1e-19])), X),
    "object": lambda: (GPRegressor(every_kernel()).fit(X, Y), X),
    "state-space": lambda: (GPRegressor("periodic + matern12", method="state-space").fit(X[:, :1], Y), X[:, :1]),
    "vecchia": lambda: (GPRegressor("rbf", method="vecchia").fit(TABLE[:12], Y[:12]), TABLE),
    "variational": lambda: (GPRegressor("matern32", method="variational").fit(TABLE, Y), TABLE),
    "two classes": lambda: (GPClassifier("rbf").fit(X, Y > 55), X),
    "three classes": lambda: (GPClassifier("rbf").fit(TABLE, labels(Y, 3)), TABLE),
}


def gp_of(estimator):
    """The GP of the first target's heaviest member."""
    return estimator._covary_model.mixtures[0].fit.members[0].gp


def outputs(estimator, x):
    if isinstance(estimator, GPClassifier):
        return [estimator.predict_proba(x)]
    mean, std = estimator.predict(x, return_std=True)
    return [mean, std**2]


def rewritten(source, target, change):
    with safetensors.safe_open(source, "np") as file:
        description = json.loads(file.metadata()["covary"])
    arrays = safetensors.numpy.load_file(source)
    change(description, arrays)
    text = json.dumps(description)
    safetensors.numpy.save_file(arrays, target, {"covary": text, "sha256": _digest(text, arrays)})


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])
