"""The output ``quantiles`` of ordinary models."""

import numpy as np
import pytest
import torch
from scipy import stats
from support import deep_models

import covary
from covary import kernels, likelihoods, warps
from covary.distributions import MultivariateNormal
from covary.models import ExactGP, IndependentModelList

LEVELS = [0.05, 0.5, 0.9]
X = torch.linspace(0, 1, 12, dtype=torch.float64)[:, None]
QUERY = X[:5] + 0.03


class Model(ExactGP):
    def __init__(self, warp=None):
        super().__init__(X, (4 * X[:, 0]).sin().exp(), likelihoods.GaussianLikelihood(warp=warp))
        self.kernel = kernels.RBFKernel()

    def forward(self, x):
        return MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))


def normal_quantiles(normal):
    return stats.norm.ppf(LEVELS, normal.mean.detach()[:, None], normal.stddev.detach()[:, None])


@pytest.mark.parametrize("variance", [True, False])
def test_they_are_the_latent_normals_or_the_observations(variance):
    model = Model().eval()
    for likelihood, normal in ((None, model(QUERY)), (model.likelihood, model.likelihood(model(QUERY)))):
        predictor = covary.freeze(model, likelihood=likelihood, variance=variance, quantiles=LEVELS)
        assert predictor.output_names == ["mean", *["variance"] * variance, "quantiles"]
        np.testing.assert_allclose(predictor(QUERY)[-1], normal_quantiles(normal))


def test_a_file_has_them_for_each_member_of_a_list_and_under_a_warp(tmp_path):
    plain, warped = Model().eval(), Model(warps.Log()).eval()
    both = IndependentModelList(plain, warped)
    covary.export(both, tmp_path / "m.pt", likelihood=both.likelihood, quantiles=LEVELS)
    found = torch.jit.load(tmp_path / "m.pt")(QUERY)[2]
    np.testing.assert_allclose(found[:, 0], normal_quantiles(plain.likelihood(plain(QUERY))))
    np.testing.assert_allclose(found[:, 1].log(), normal_quantiles(warped.likelihood(warped(QUERY)).base))


def test_a_deep_gps_are_those_of_its_mixture():
    model, x = deep_models.deep(dspp=True, width=1, hidden=(1,), inducing=6).eval(), QUERY
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.5 * torch.randn_like(parameter)
        each, weights = model.likelihood(model(x)), model.quad_weights.exp().numpy()
    found = covary.freeze(model, likelihood=model.likelihood, quantiles=LEVELS)(x)[2]
    below = stats.norm.cdf(found, each.mean.detach()[..., None], each.stddev.detach()[..., None])
    np.testing.assert_allclose(np.tensordot(weights, below, 1), np.tile(LEVELS, (5, 1)), atol=1e-7)


def test_other_likelihoods_and_other_levels_are_refused():
    with pytest.raises(ValueError, match="Gaussian likelihood"):
        covary.freeze(Model(), likelihood=likelihoods.BernoulliLikelihood(), quantiles=LEVELS)
    with pytest.raises(ValueError, match="between 0 and 1"):
        covary.freeze(Model(), quantiles=[5, 95])
