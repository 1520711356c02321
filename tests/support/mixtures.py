"""A recipe with a member of every kind and nothing learned, and the same model written in NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from covary import kernels, warps
from covary.automatic import fitting
from covary.automatic.models import Method, TableGP
from covary.automatic.observations import Normal, Support
from covary.automatic.recipes import Fit, Member
from covary.sklearn import GPRegressor

X = np.random.default_rng(0).uniform(0, 3, (25, 2))
Y = np.exp(np.sin(2 * X[:, 0]) + 0.3 * X[:, 1] + 0.3 * np.random.default_rng(1).normal(size=25))
QUERY = np.array([[0.5, 1.0], [0.7, 1.2], [2.4, 0.1], [3.6, 3.3]])
WEIGHTS, LENGTHS, NOISE = np.array([0.5, 0.3, 0.2]), (1.0, 0.6, 2.0), 0.1
SCALES, SHARES = np.array([0.5, 2.0, 12.0]), np.array([0.6, 0.3, 0.1])
FORWARD = (np.log, lambda y: np.arcsinh(y / 2), lambda y: y)
INVERSE = (np.exp, lambda z: 2 * np.sinh(z), lambda z: z)
SLOPES = np.array([0.5, -0.3])


def fitted(x=X, y=Y, whole=False):
    """A logarithm, an arcsinh with input-dependent noise, and no warp with heavy tails on all rows but two."""

    def recipe(task):
        members = []
        for i, warp in enumerate([warps.Log(), warps.Arcsinh(2.0), None]):
            z = task.y if warp is None else warp(task.y)
            level, spread, rows = z.mean(), z.std(), torch.arange(2, len(z)) if i == 2 else None
            data = replace(task.data, y=(z - level) / spread)
            kernel = kernels.RBFKernel().double().initialize(lengthscale=LENGTHS[i])
            gp = TableGP.at(data if rows is None else data.rows(rows), kernel, Method("dense", {}), 0.0, NOISE)
            observation = Normal(level, spread, NOISE, warp, slopes=SLOPES if i == 1 else None)
            observation = Normal(level, spread, NOISE, scales=SCALES, shares=SHARES) if i == 2 else observation
            members.append(Member(gp, observation, 10 * WEIGHTS[i], rows=rows))
        return Fit(members[::-1], -1.0, len(task.y), support=Support(lower=0, whole=whole))

    return fitted_by(recipe, x, y)


def fitted_by(recipe, x, y):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "recipe_for", lambda task: recipe)
        return GPRegressor().fit(x, y)


def draws(query, count, without=None):
    """Joint draws ``[count, m]`` from that model, conditioned on all rows but ``without``."""
    random, found = np.random.default_rng(2), []
    x, query = ((each - X.mean(0)) / X.std(0) for each in (X, query))
    for i, weight in enumerate(WEIGHTS):
        z, rows = FORWARD[i](Y), [row for row in range(2 * (i == 2), len(X)) if row != without]
        points, n = np.r_[x[rows], query] / LENGTHS[i], len(rows)
        k = np.exp(-((points[:, None] - points) ** 2).sum(-1) / 2)
        gain = np.linalg.solve(k[:n, :n] + NOISE * np.eye(n), k[:n, n:]).T
        mean, covariance = gain @ (z[rows] - z.mean()) / z.std(ddof=1), k[n:, n:] - gain @ k[:n, n:]
        f = random.multivariate_normal(mean, covariance, round(weight * count))
        e = random.normal(size=f.shape) * (random.choice(SCALES, f.shape, p=SHARES) ** 0.5 if i == 2 else 1)
        f += e * np.sqrt(NOISE * np.exp(query @ SLOPES * (i == 1)))
        found.append(INVERSE[i](z.mean() + z.std(ddof=1) * f))
    return np.concatenate(found).clip(0)
