"""A BoTorch model that does not fold into a GP's constants is served by its own posterior."""

import pytest
import torch
from botorch import models
from botorch.models.map_saas import EnsembleMapSaasSingleTaskGP
from botorch.models.transforms import input as inputs
from botorch.models.transforms import outcome
from support.exporters import load

import covary

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

POINTS = 0.1 + 0.8 * torch.rand(25, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
X, QUERY = POINTS[:20], POINTS[20:]
Y = (3 * X).sin().sum(-1, keepdim=True)
BOTH = torch.cat([Y, Y.cos()], -1)
MODELS = {
    "warp": lambda: models.SingleTaskGP(X, Y, input_transform=inputs.Warp(2, [0, 1])),
    "log": lambda: models.SingleTaskGP(X, Y.exp(), outcome_transform=outcome.Log()),
    "Kronecker": lambda: models.KroneckerMultiTaskGP(X, BOTH, input_transform=inputs.Normalize(2)),
    "variational": lambda: models.SingleTaskVariationalGP(X, Y, inducing_points=6),
    "two outputs": lambda: models.SingleTaskGP(X, BOTH, input_transform=inputs.Log10([0])),
    "list": lambda: models.ModelListGP(MODELS["log"](), MODELS["warp"]()),
    "fidelity": lambda: models.SingleTaskMultiFidelityGP(X, Y, data_fidelities=[1]),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_a_file_gives_the_posteriors_moments(build, tmp_path):
    model = build().eval()
    found = load(covary.export(model, tmp_path / "gp.onnx").path)(QUERY)
    want = model.posterior(QUERY)
    torch.testing.assert_close(list(found), [want.mean.detach().squeeze(-1), want.variance.detach().squeeze(-1)])


def test_a_preference_model_is_written_to_torchscript(tmp_path):
    model = models.PairwiseGP(X, torch.tensor([[0, 1], [2, 3], [4, 1], [5, 2]]))
    found, want = load(covary.export(model, tmp_path / "gp.pt").path)(QUERY), model.posterior(QUERY)
    torch.testing.assert_close(list(found), [want.mean[:, 0].detach(), want.variance[:, 0].detach()])


def test_the_likelihood_means_observation_noise():
    model = MODELS["log"]()
    _, variance = covary.freeze(model, likelihood=model.likelihood)(QUERY)
    torch.testing.assert_close(variance, model.posterior(QUERY, observation_noise=True).variance[:, 0])
    with pytest.raises(TypeError, match="its own noise"):
        covary.freeze(model, likelihood=covary.likelihoods.GaussianLikelihood())


def test_an_ensemble_gives_its_mixtures_moments():
    model = EnsembleMapSaasSingleTaskGP(X, Y, input_transform=inputs.Warp(2, [0]))
    want = model.posterior(QUERY)
    torch.testing.assert_close(covary.freeze(model)(QUERY), (want.mixture_mean[:, 0], want.mixture_variance[:, 0]))


def test_moments_that_botorch_lacks_are_those_of_its_samples():
    model = models.SingleTaskGP(X, Y, outcome_transform=outcome.Bilog())
    mean, variance = covary.freeze(model)(QUERY)
    samples = model.posterior(QUERY).rsample(torch.Size([100_000]))[..., 0].detach()
    torch.testing.assert_close([mean, variance], [samples.mean(0), samples.var(0)], rtol=0.03, atol=0)
