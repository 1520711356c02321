"""The rarer variational strategies, robust bounds and fantasies, against GPyTorch and dense formulas."""

import copy
import csv
import io
import pickle

import gpytorch
import onnxruntime
import pytest
import torch
from support.second_device import DEVICE, second_device
from support.shared import SHARED, needs_shared
from support.strategies import KINDS, STRATEGIES, Ours, Theirs, inducing, stirred
from support.svgp import Coupled, Moments, data, gaussian
from torch.testing import assert_close

import covary
from covary.errors import OldVersionWarning
from covary.variational import basis

RARE = list(STRATEGIES)[2:]


def twins(name):
    ours, theirs = stirred(name), Theirs(torch.rand(10, 2), *STRATEGIES[name])
    theirs.load_state_dict(ours.state_dict(), strict=True)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    if "neighbours" in name:
        theirs.variational_strategy._compute_nn()
    return ours, theirs


@pytest.fixture(autouse=True)
def exact_quadrature():
    settings = gpytorch.settings
    with settings.minres_tolerance(1e-12), settings.num_contour_quadrature(30), settings.cg_tolerance(1e-12):
        yield


def overlap_of_the_means(model):
    """What GPyTorch leaves out of the orthogonally decoupled divergence."""
    outer, kernel = model.variational_strategy, model.covar_module
    base, a = outer.base_variational_strategy, outer.variational_distribution.mean
    z, q = base.inducing_points, base.variational_distribution
    factor = torch.linalg.cholesky(kernel(z).to_dense() + 1e-6 * torch.eye(len(z)))
    b = torch.linalg.solve(factor, kernel(z, outer.inducing_points).to_dense() @ a)
    shift = q.covariance_matrix @ b
    return shift @ (q.mean + (shift - b) / 2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", RARE)
def test_objectives_gradients_and_predictions_are_gpytorch_s(name):
    (x, y), found = data(10), []
    for model in twins(name):
        strategy, mll = model.variational_strategy, model.library.mlls.VariationalELBO(model.likelihood, model, 50)
        if "neighbours" in name:
            torch.manual_seed(1)
            strategy._set_training_iterator()
            steps = range(strategy._total_training_batches + 2)
            value = torch.stack([mll(model(None), y[strategy.current_training_indices]) for _ in steps])
        else:
            value = mll(model(x), y)
        if name == "orthogonal" and model.library is gpytorch:
            value = value - overlap_of_the_means(model) / 50
        value.sum().backward()
        if name == "ciq natural":  # GPyTorch reports no divergence there, but does follow its gradient
            value = value + strategy.kl_divergence() / 50
        found.append((value, {key: p.grad for key, p in model.named_parameters()}, Moments(model.eval())(x)))
    assert_close(*found, atol=1e-5 if "ciq" in name else 1e-9, rtol=1e-6)


def test_the_symmetric_root_has_a_gradient_where_eigenvalues_repeat():
    model, x = Ours(100 * torch.arange(4.0).unsqueeze(-1), inducing("Ciq")), torch.tensor([[0.3], [100.5]])
    model(x)
    model.variational_strategy._variational_distribution.variational_mean.data.normal_()
    scale = model.covar_module.raw_outputscale
    (gradient,) = torch.autograd.grad(model(x).mean.sum(), scale)
    before = model(x).mean.sum()
    scale.data += 1e-7
    assert_close(gradient, (model(x).mean.sum() - before) / 1e-7, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["plain", "unwhitened"])
def test_panels_and_folded_batches_have_the_derivatives_of_plain_autograd(name, monkeypatch, set_sizes):
    set_sizes(PRODUCT_PANEL=4)
    model, x, found = stirred(name), 3 * torch.rand(2, 3, 5, 2, requires_grad=True), []
    for plain in (False, True):
        monkeypatch.setattr(basis, "needs_plain_autograd", lambda plain=plain: plain)
        inputs, value = [x, *model.variational_strategy.parameters()], torch.mul(*Moments(model)(x)).sum()
        first = torch.autograd.grad(value, inputs, retain_graph=True)
        (slope,) = torch.autograd.grad(value, x, create_graph=True)
        found.append((value, first, torch.autograd.grad(slope.square().sum(), inputs)))
    assert_close(*found)


def test_batches_of_inputs_share_one_factor_unless_they_change_it(monkeypatch):
    shapes, factorise, x = [], torch.linalg.cholesky_ex, 3 * torch.rand(4, 3, 5, 2)
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda matrix: shapes.append(matrix.shape) or factorise(matrix))
    for model, batch in ((Ours(x[0, 0], inducing("", batch=(3,)), (3,)), (3,)), (Coupled(x[0, 0]), (4, 3))):
        together = Moments(model)(x)
        assert shapes[-1] == (*batch, 5, 5)
        assert_close([moment[2] for moment in together], Moments(model)(x[2]))


def test_the_divergence_that_the_objective_shares_is_the_strategy_s():
    (x, y), model, other = data(), stirred("unwhitened"), stirred("unwhitened")
    objective = covary.mlls.VariationalELBO(model.likelihood, model, 1, combine_terms=False)
    for output in (model(x), model(x.expand(2, -1, -1)), other(x)):
        assert_close(objective(output, y)[1], model.variational_strategy.kl_divergence())


def test_neighbours_are_the_nearest_in_any_blocks(set_sizes):
    set_sizes(NEAREST_BLOCK_ENTRIES=1)
    z = torch.rand(60, 5)
    strategy = Ours(z, inducing("NN", "MeanField", k=4)).variational_strategy
    want = [(z[:i] - z[i]).norm(dim=-1).argsort()[:4] for i in range(4, 60)]
    assert torch.equal(strategy.nn_xinduce_idx, torch.stack(want))


def test_with_every_earlier_neighbour_the_divergence_is_the_dense_one(monkeypatch):
    z = 3 * torch.rand(7, 2)
    model = Ours(z, inducing("NN", "MeanField", k=6))
    q = model(None)
    prior = torch.distributions.MultivariateNormal(0 * q.mean, model.covar_module(z).to_dense() + 1e-3 * torch.eye(7))
    dense = torch.distributions.MultivariateNormal(q.mean, q.covariance_matrix)
    assert_close(model.variational_strategy.kl_divergence(), torch.distributions.kl_divergence(dense, prior))
    assert_close(model(z[[4, 1]]).mean, q.mean[[4, 1]])


@pytest.mark.parametrize("name", KINDS)
def test_eval_mode_in_blocks_has_the_values_and_gradients_of_training_mode(name, small_blocks, set_sizes):
    set_sizes(VNNGP_PREDICTION_ENTRIES=50)
    model, x, found = stirred(name), data(11)[0], []
    for mode in (True, False, False):
        value = torch.mul(*Moments(model.train(mode))(x))
        found.append((value, torch.autograd.grad(value.sum(), list(model.parameters()), materialize_grads=True)))
    assert_close(found[1:], [found[0]] * 2)
    assert model(x[:0]).variance.shape[-1] == 0


@pytest.mark.parametrize("name", KINDS)
def test_a_pickle_on_a_second_device_gives_the_same_numbers(name):
    def results(model, device):
        torch.manual_seed(1)
        model.to(device)
        value = covary.mlls.VariationalELBO(model.likelihood, model, 30)(model(x.to(device)), y.to(device)).sum()
        found = (*torch.autograd.grad(value, list(model.parameters())), *Moments(model.eval())(x.to(device)))
        return [t.detach().cpu() for t in found]

    (x, y), model = data(), stirred(name)
    want = results(pickle.loads(pickle.dumps(model)), "cpu")
    with second_device():
        got = results(model, DEVICE)
    assert_close(got, want)


@pytest.mark.parametrize("name", ["neighbours", "fantasy"])
def test_a_frozen_model_is_captured_without_a_solve(name):
    (x, y), blob = data(), io.BytesIO()
    model = stirred("plain").get_fantasy_model(x[:3], y[:3]) if name == "fantasy" else stirred(name).eval()
    predictor, example, want = covary.freeze(model), (x[:4].clone(),), Moments(model)(x)
    saved = torch.jit.trace(Moments(model), example, check_trace=False).save_to_buffer()
    assert_close(torch.jit.load(io.BytesIO(saved))(x), want)
    torch.onnx.export(predictor, example, blob, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n"}})
    got = onnxruntime.InferenceSession(blob.getvalue()).run(None, {"x": x.numpy()})
    assert_close(tuple(map(torch.from_numpy, got)), want)


@pytest.mark.parametrize("name", ["ciq natural", "orthogonal", "decoupled", "neighbours"])
@pytest.mark.sweep
def test_fit_learns_a_curve(name, float32):
    (x, y), test = data(120), data()[0]
    model = Ours(x if name == "neighbours" else x[:14], *STRATEGIES[name])
    covary.fit(model, x, y, batch_size=60, max_iterations=40)
    truth = torch.sin(2 * test[:, 0])
    assert (model(test).mean - truth).square().mean() < 0.25 * truth.var()


@pytest.mark.parametrize("name", ["plain", "unwhitened", "orthogonal"])
def test_a_fantasy_is_q_conditioned_on_the_new_observations(name):
    def textbook(new):
        joint = model(torch.cat([new, x[6:]]))
        matrix = joint.covariance_matrix
        gain = torch.linalg.solve(matrix[:6, :6] + model.likelihood.noise * torch.eye(6), matrix[:6, 6:]).mT
        return joint.mean[6:] + gain @ (y[:6] - joint.mean[:6]), (matrix[6:, 6:] - gain @ matrix[:6, 6:]).diagonal()

    (x, y), model = data(10), stirred(name).eval()
    fantasy = model.get_fantasy_model(x[:4], y[:4]).get_fantasy_model(x[4:6], y[4:6])
    assert isinstance(fantasy, covary.models.ExactGP)
    got, want = Moments(fantasy)(x[6:]), textbook(x[:6])
    assert_close(got, want)
    scales = [m.covar_module.raw_outputscale for m in (fantasy, model)]
    assert_close(*[torch.autograd.grad(out[0].sum(), s) for out, s in zip((got, want), scales, strict=True)])
    new = x[:6].clone().requires_grad_()
    got = model.get_fantasy_model(new, y[:6].expand(2, 6))(x[6:]).mean[1]
    assert_close(torch.autograd.grad(got.sum(), new), torch.autograd.grad(textbook(new)[0].sum(), new))


def test_a_fantasy_under_known_noise_takes_the_new_noise_alone():
    (x, y), model = data(5), stirred("plain").eval()
    want = Moments(model.get_fantasy_model(x, y))(x + 1)
    noise, model.likelihood = model.likelihood.noise.expand(5), covary.likelihoods.FixedNoiseGaussianLikelihood(y.exp())
    assert_close(Moments(model.get_fantasy_model(x, y, noise=noise.detach()))(x + 1), want)


def test_pseudo_points_turn_the_prior_into_q():
    strategy = stirred("unwhitened").variational_strategy
    (noise, observed), prior, q = strategy.pseudo_points, strategy.prior_distribution, strategy.variational_distribution
    gain = torch.linalg.solve(prior.covariance_matrix + noise, prior.covariance_matrix).mT
    assert_close(prior.mean + gain @ observed[:, 0], q.mean)
    assert_close(prior.covariance_matrix - gain @ prior.covariance_matrix, q.covariance_matrix)


def test_an_old_state_dict_is_whitened_as_gpytorch_does():
    (x, _), old, found = data(), stirred("unwhitened").eval(), []
    for kind in (Ours, Theirs):
        model = kind(x[:10], inducing("")).eval()
        with pytest.warns(OldVersionWarning if kind is Ours else UserWarning):
            model.load_state_dict(copy.deepcopy(old.state_dict()), strict=True)
        found.append((Moments(model)(x), model.state_dict()))
    assert_close(*found)
    assert_close(found[0][0][0], old(x).mean)


def test_the_gamma_robust_score_is_its_integral():
    (x, y), model, gamma = data(5), stirred("plain"), 1.4
    out, grid, noise = model(x), torch.linspace(-15, 15, 3001).unsqueeze(-1), model.likelihood.noise.sqrt()
    weights = 0.01 * torch.distributions.Normal(out.mean, out.stddev).log_prob(grid).exp()
    expected = (weights * torch.distributions.Normal(grid, noise).log_prob(y).exp() ** (gamma - 1)).sum(0)
    integral = 0.01 * (torch.distributions.Normal(0, noise).log_prob(grid).exp() ** gamma).sum()
    objective = covary.mlls.GammaRobustVariationalELBO(model.likelihood, model, gamma, num_data=5, combine_terms=False)
    assert_close(objective(out, y)[0], gamma / (gamma - 1) * expected.mean() / integral ** (1 - 1 / gamma))


def test_misuse_is_named():
    (x, y), model = data(), stirred("plain")
    with pytest.raises(ValueError, match="gamma must be above 1"):
        covary.mlls.GammaRobustVariationalELBO(gaussian(), model, 1.0, num_data=5)
    with pytest.warns(DeprecationWarning, match="IndependentMultitask"):
        covary.variational.MultitaskVariationalStrategy(model.variational_strategy, 2)
    model.likelihood = covary.likelihoods.BernoulliLikelihood()
    with pytest.raises(NotImplementedError, match="Gaussian"):
        model.get_fantasy_model(x, y)
    with pytest.raises(ValueError, match="k must be between 1 and 29"):
        Ours(x, inducing("NN", "MeanField", k=30))
    with pytest.raises(TypeError, match="MeanField"):
        Ours(x, inducing("NN", k=3))
    with pytest.raises(TypeError, match="eval mode"):
        stirred("neighbours").eval()(None)


@needs_shared
def test_pima_test_error_is_at_most_22_percent(float32):
    def read(part):
        with (SHARED / "data" / f"pima_{part}.csv").open() as file:
            rows = list(csv.reader(file))[1:]
        return torch.tensor([[*map(float, row[:-1]), row[-1] == "Yes"] for row in rows]).split([7, 1], -1)

    (x, y), (test, labels) = read("train"), read("test")
    x, test = (x - x.mean(0)) / x.std(0), (test - x.mean(0)) / x.std(0)
    model, likelihood = Ours(x[:32], inducing("")), covary.likelihoods.BernoulliLikelihood()
    covary.fit(model, x, y[:, 0], likelihood=likelihood)
    assert ((likelihood(model(test)).mean > 0.5) != labels[:, 0]).float().mean() <= 0.22
