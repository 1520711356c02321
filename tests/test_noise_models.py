"""Noise that another GP predicts, and noise that is correlated between tasks."""

import copy
import pickle

import gpytorch
import pytest
import torch
from torch.testing import assert_close
from zoo import Exact, PeerExact, data, exactly, gradients, points, scrambled

import covary
from covary import errors


def heteroskedastic(x, y, levels, Model=Exact, batch=()):
    gp = Model.gp
    noise_model = Model(x, levels, batch=batch)
    likelihood = gp.likelihoods._GaussianLikelihoodBase(gp.likelihoods.HeteroskedasticNoise(noise_model))
    model = Model(x, y, likelihood=likelihood, batch=batch)
    model.register_added_loss_term("noise")
    model.update_added_loss_term("noise", gp.mlls.NoiseModelAddedLossTerm(noise_model))
    return model


def example(*batch):
    x, y = data(*batch, 15)
    return x, y, 3 * x[..., 0] - 3


def objective(model):
    (x,) = model.train_inputs
    return model.gp.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), model.train_targets, x)


def observed(model, x):
    result = model.likelihood(model(x), x)
    return result.mean, result.variance


@pytest.mark.parametrize("batch", [(), (2,)])
def test_objective_gradient_and_prediction_equal_gpytorch_s(batch):
    given, queries = example(*batch), points(5)
    peer, model = scrambled(heteroskedastic(*given, PeerExact, batch)), heteroskedastic(*given, batch=batch)
    model.load_state_dict(peer.state_dict(), strict=True)
    peer.load_state_dict(model.state_dict(), strict=True)
    with exactly():
        assert_close(*[gradients(objective(m), m.parameters()) for m in (model, peer)])
        assert all(module.training for module in model.modules())
        assert_close(*[observed(m.eval(), queries) for m in (model, peer)])


def test_copies_keep_the_noise_model_s_term():
    model = scrambled(heteroskedastic(*example()))
    expected = gradients(objective(model), model.parameters())
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_close(gradients(objective(twin), twin.parameters()), expected)


def test_a_change_to_the_noise_model_reaches_the_prediction():
    (x, y, levels), queries = example(), points(5)
    model = heteroskedastic(x, y, levels).eval()
    observed(model, queries)
    model.likelihood.noise_covar.noise_model.set_train_data(targets=-levels)
    assert_close(observed(model, queries), observed(heteroskedastic(x, y, -levels).eval(), queries))


def test_fit_finds_where_the_noise_is_large():
    x = torch.linspace(0, 1, 50)
    variances = (0.05 + 0.4 * x).square()
    y = 100 + torch.sin(6 * x) + variances.sqrt() * torch.randn(50)
    model = heteroskedastic(x, y, variances.log() + 0.2 * torch.randn(50))
    covary.fit(model, max_iterations=40)
    assert (model.likelihood.noise_covar(x).diagonal() / variances).log().abs().mean() < 0.2


@pytest.mark.parametrize(("suffix", "dtype"), [(".pt", torch.float32), (".pt2", torch.float64)])
def test_the_noise_model_is_frozen_and_exported_too(suffix, dtype, tmp_path):
    model, queries = scrambled(heteroskedastic(*example())).eval(), points(70)
    assert_close(covary.freeze(model, likelihood=model.likelihood)(queries), observed(model, queries))
    report = covary.export(model, tmp_path / f"gp{suffix}", likelihood=model.likelihood, dtype=dtype)
    assert report.max_error < (1e-4 if dtype == torch.float32 else 1e-10)


def test_the_likelihood_asks_for_the_right_points():
    model = heteroskedastic(*example()).eval()
    with pytest.raises(ValueError, match="needs the points"):
        model.likelihood(model(points(3)))
    with pytest.raises(errors.ShapeError, match="same inputs"):
        model.likelihood(model(points(3)), points(4))


@pytest.mark.parametrize("rank", [1, 3])
def test_task_noise_has_gpytorch_s_correlations(rank):
    ours, theirs = (
        gp.likelihoods._MultitaskGaussianLikelihoodBase(
            3, gp.likelihoods.noise_models.MultitaskHomoskedasticNoise(3), rank
        )
        for gp in (covary, gpytorch)
    )
    ours.load_state_dict(scrambled(theirs).state_dict(), strict=True)
    deviations = theirs.noise_covar.noise.sqrt()
    block = theirs._eval_corr_matrix() * deviations * deviations.unsqueeze(-1)
    latent = covary.distributions.MultitaskMultivariateNormal(torch.zeros(2, 3), torch.eye(6))
    assert_close(ours(latent).covariance_matrix, torch.eye(6) + torch.block_diag(block, block))


@pytest.mark.filterwarnings("ignore")
def test_a_trace_that_could_not_train_the_noise_model_is_refused():
    noise = heteroskedastic(*example()).likelihood.noise_covar
    with pytest.raises(errors.ExportError, match="eval"):
        torch.jit.trace(lambda x: noise(x).diagonal(), points(3))
