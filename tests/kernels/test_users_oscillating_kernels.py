"""A user's own periodic kernel is as accurate in float32, after thousands of periods, as the built-in ones are."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import covary

MIXING = torch.ones(1, 1, dtype=torch.float32)
NOISE, RAW = 2.0**-7, 0.25


def squared_sine(turns):
    return torch.sin(math.pi * turns) ** 2


class Periodic(covary.kernels.Kernel):
    def __init__(self):
        super().__init__()
        self.raw_period = torch.nn.Parameter(torch.tensor(RAW, dtype=torch.float32))

    def forward(self, a, b, **options):
        gaps = a.float() @ MIXING - (b.float() @ MIXING).mT
        return torch.exp(-2 * squared_sine(gaps / torch.nn.functional.softplus(self.raw_period)))


class Model(covary.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood())
        self.kernel = Periodic()
        self.float().initialize(**{"likelihood.noise": NOISE})

    def forward(self, x):
        return covary.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))


@pytest.mark.parametrize("periods", [20, 20_000])
def test_the_objective_and_the_predictions_match_a_dense_gp(periods):
    period, random = math.log1p(math.exp(RAW)), np.random.default_rng(0)
    x = random.uniform(0, periods * period, 130).astype(np.float32).astype(float)
    y = (np.sin(2 * np.pi * x / period) + NOISE**0.5 * random.normal(size=130)).astype(np.float32)[:100]
    K = np.exp(-2 * np.sin(np.pi * (x[:, None] - x) / period) ** 2)
    noisy = K[:100, :100] + NOISE * np.eye(100)
    weights = np.linalg.solve(noisy, K[:100, 100:]).T
    std = np.sqrt(1 - (weights * K[100:, :100]).sum(-1))

    points, targets = torch.tensor(x, dtype=torch.float32).unsqueeze(-1), torch.from_numpy(y)
    model = Model(points[:100], targets)
    evidence = model.likelihood(model(points[:100])).log_prob(targets)
    assert evidence.item() == pytest.approx(stats.multivariate_normal(cov=noisy).logpdf(y), abs=0.02)
    with torch.no_grad():
        found = model.eval()(points[100:])
    assert found.mean.dtype == torch.float32
    assert np.abs((found.mean.numpy() - weights @ y) / std).max() < 0.02
    np.testing.assert_allclose(found.stddev.detach(), std, rtol=0.01)
