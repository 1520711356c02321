"""The trust-region search finds bounded maxima, and backs off from where a function is undefined."""

import math

import numpy as np
import pytest
import scipy.optimize

from covary.training.objectives.flat import Evaluation, undefined
from covary.training.optimizers import newton


def least_squares(seed):
    """A nonlinear fit with residuals left over, so that its Gauss-Newton matrix is not its Hessian."""
    random = np.random.default_rng(seed)
    design, targets = random.normal(size=(12, 4)) / 2, random.uniform(0.2, 3, 12)

    def objective(vector, order=2):
        fitted = np.exp(design @ vector)
        jacobian, misses = fitted[:, None] * design, targets - fitted
        return Evaluation(-misses @ misses / 2, misses @ jacobian, jacobian.T @ jacobian)

    return objective


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("limit", [math.inf, 0.2])
def test_it_agrees_with_scipy_within_bounds(seed, limit):
    objective, start, ceiling = least_squares(seed), np.zeros(4), np.full(4, limit)
    outcome, end = newton.maximize(objective, newton.begin(start, objective(start)), (-ceiling, ceiling), 100, 1e-12)
    expected = scipy.optimize.minimize(
        lambda vector: -objective(vector).value, end.at + 0.01, bounds=[(-limit, limit)] * 4, tol=1e-14
    )
    assert outcome.converged and np.abs(end.at).max() <= limit
    assert outcome.loss == pytest.approx(expected.fun, abs=1e-8)


def test_a_wall_before_the_maximum_is_not_called_convergence():
    def objective(vector, order=2):
        return Evaluation(-((vector[0] - 5) ** 2) / 2, 5 - vector, np.eye(1)) if vector[0] < 1 else undefined(vector)

    start, bounds = np.zeros(1), (np.full(1, -math.inf), np.full(1, math.inf))
    outcome, end = newton.maximize(objective, newton.begin(start, objective(start)), bounds, 1000, 1e-3)
    assert not outcome.converged and 0.999 < end.at[0] < 1
