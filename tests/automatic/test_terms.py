"""The posterior of each named term of a fitted model."""

import numpy as np
import pytest
import torch
from support.mixtures import fitted_by

from covary import kernels
from covary.automatic.models import Method, TableGP
from covary.automatic.observations import Normal
from covary.automatic.recipes import Fit, Member

T = np.arange(30.0)
Y = 50 + T + 5 * np.sin(T) + np.random.default_rng(0).normal(size=30)


@pytest.mark.parametrize("method", [Method("dense", {}), Method("state-space", {"tolerance": 1e-10})])
def test_summands_of_one_name_are_one_term(method):
    lengths, query = (5.0, 0.2, 2.0), np.array([3.5, 33.0])

    def recipe(task):
        parts = [kernels.MaternKernel(0.5).double().initialize(lengthscale=length) for length in lengths]
        gp = TableGP.at(task.data, kernels.AdditiveKernel(*parts), method, 0.3, 0.1)
        return Fit([Member(gp, Normal(task.level, task.spread, 0.1), terms=("trend", "season", "trend"))], 0.0, 30)

    (found,) = fitted_by(recipe, T[:, None], Y)._covary_model.terms(torch.tensor(query[:, None]))
    times, level = np.r_[T, query] / T.std(), Y.mean() + 0.3 * Y.std()
    slow, quick, middle = (Y.var() * np.exp(-np.abs(times[:, None] - times) / length) for length in lengths)
    inverse = np.linalg.inv((slow + quick + middle)[:30, :30] + 0.1 * Y.var() * np.eye(30))
    assert list(found) == ["trend", "season"]
    for (mean, std), k, offset in zip(found.values(), (slow + middle, quick), (level, 0), strict=True):
        np.testing.assert_allclose(mean, offset + k[30:, :30] @ inverse @ (Y - level), rtol=1e-6)
        np.testing.assert_allclose(std**2, (k[30:, 30:] - k[30:, :30] @ inverse @ k[:30, 30:]).diagonal(), rtol=1e-6)
