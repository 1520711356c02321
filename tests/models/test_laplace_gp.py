"""Laplace inference, against dense NumPy, finite differences, quadrature and scikit-learn."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy import stats
from support.laplace import LIKELIHOODS, Logistic, Model, build, data, dense_laplace

import covary
from covary import kernels, likelihoods, settings, solvers
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.errors import OutOfBoundsError, ShapeError
from covary.mlls import LaplaceMarginalLogLikelihood
from covary.testing import check_model

TEST = torch.linspace(-0.5, 5.5, 7, dtype=torch.float64).unsqueeze(-1)
slow = pytest.mark.slow


def evidence(model, objective=None):
    objective = objective or LaplaceMarginalLogLikelihood(model.likelihood, model)
    return objective(model.train()(*model.train_inputs), model.train_targets)


def moments(model):
    prediction = model.eval()(TEST)
    return torch.stack([prediction.mean, prediction.variance])


def assert_true_gradient(function, model, tolerance=1e-5):
    parameters = list(model.parameters())
    found = torch.cat([slope.flatten() for slope in torch.autograd.grad(function(model), parameters)])
    expected = []
    for entry in (entry for parameter in parameters for entry in parameter.data.view(-1)):
        sides = []
        for step in (1e-4, -1e-4):
            entry += step
            sides.append(function(model).item())
            entry -= step
        expected.append((sides[0] - sides[1]) / 2e-4)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_the_evidence_and_the_posterior_are_those_of_dense_numpy(name):
    model = build(name)
    expected, *posterior = dense_laplace(name, model, TEST)
    assert evidence(model).item() * 25 == pytest.approx(expected, abs=1e-5)
    np.testing.assert_allclose(moments(model).detach().flatten(1), posterior, atol=1e-5)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_gradients_follow_the_mode(name):
    assert_true_gradient(evidence, build(name))
    assert_true_gradient(lambda model: moments(model).square().mean(), build(name))


@pytest.mark.parametrize("name", ["probit", pytest.param("student", marks=slow), pytest.param("softmax", marks=slow)])
@pytest.mark.parametrize("solver", [solvers.StateSpace(), solvers.Vecchia(24, 25)], ids=repr)
def test_other_exact_solvers_give_the_same(name, solver):
    model, dense = build(name, solver=solver), build(name)
    torch.testing.assert_close(moments(model), moments(dense), atol=1e-5, rtol=0)
    if name != "softmax":  # only the dense evidence has the Hessian's entries between classes
        torch.testing.assert_close(evidence(model), evidence(dense))
    assert_true_gradient(evidence, model, 1e-4)


@pytest.mark.parametrize("name", ["probit", pytest.param("poisson", marks=slow), pytest.param("student", marks=slow)])
def test_under_few_neighbors_the_gradient_is_that_of_the_approximation(name):
    model = build(name, 100, solvers.Vecchia(10).fit_stages(0)[-1])
    assert evidence(model).item() == pytest.approx(evidence(build(name, 100)).item(), abs=0.05)
    assert_true_gradient(evidence, model, 1e-3)


def test_it_is_scikit_learns_classifier():
    process = pytest.importorskip("sklearn.gaussian_process")
    model = build("logistic")
    peer = process.GaussianProcessClassifier(3.0 * process.kernels.Matern(0.9, nu=1.5), optimizer=None)
    peer.fit(model.train_inputs[0].numpy(), model.train_targets.numpy())
    model.mean_module.constant = 0.0
    assert evidence(model).item() * 25 == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-5)
    chances = model.likelihood.log_marginal(torch.ones(7).double(), model.eval()(TEST)).exp()
    np.testing.assert_allclose(chances.detach(), peer.predict_proba(TEST.numpy())[:, 1], atol=1e-3)


def test_it_is_close_to_quadrature():
    counts = torch.tensor([7.0, 9.0, 4.0, 6.0]).double()
    model = Model(torch.zeros(4, 1).double(), counts, likelihoods.PoissonLikelihood()).double()
    model.covar_module.outputscale = 25.0
    f = np.linspace(-10, 30, 4001)
    joint = stats.poisson.pmf(counts.numpy()[:, None], np.logaddexp(0, f)).prod(0) * stats.norm.pdf(f, 0, 5)
    assert evidence(model).item() * 4 == pytest.approx(math.log(joint.sum() * 0.01), abs=0.02)


def test_a_warm_start_changes_no_value():
    model = build("poisson")
    objective = LaplaceMarginalLogLikelihood(model.likelihood, model)
    for scale, factor in [(3.0, 1), (500.0, 100), (0.01, 0)]:
        model.covar_module.outputscale = scale
        model.set_train_data(targets=data("poisson")[1] * factor)
        torch.testing.assert_close(evidence(model, objective), evidence(model))


@pytest.mark.parametrize("name", ["probit", "student", "softmax"])
def test_a_missing_target_is_a_row_left_out(name):
    model, fewer = build(name), build(name)
    x, y = data(name)
    model.set_train_data(x, y.double().index_fill(0, torch.tensor([0, 1]), math.nan), strict=False)
    fewer.set_train_data(x[2:], y[2:], strict=False)
    with settings.observation_nan_policy("mask"):
        torch.testing.assert_close(evidence(model), evidence(fewer))
        torch.testing.assert_close(moments(model), moments(fewer), atol=1e-6, rtol=0)


def test_new_observations_move_the_old_ones_weights():
    whole, model, (x, y) = build("probit"), build("probit"), data("probit")
    model.set_train_data(x[:15], y[:15], strict=False)
    moments(model)
    torch.testing.assert_close(moments(model.get_fantasy_model(x[15:], y[15:])), moments(whole))


def test_a_change_to_what_a_likelihood_reads_reaches_the_next_prediction():
    exposure = [1.0]

    class Exposed(likelihoods._OneDimensionalLikelihood):
        def forward(self, function_samples):
            return torch.distributions.Poisson(exposure[0] * function_samples.exp())

    model = Model(*data("poisson"), Exposed()).double()
    before, exposure[0] = moments(model), 5.0
    assert (moments(model) - before).abs().max() > 0.5
    torch.testing.assert_close(moments(model), moments(copy.deepcopy(model)))


def test_members_of_a_batch_and_tasks_are_independent():
    class Tasks(Model):
        def forward(self, x):
            return MultitaskMultivariateNormal.from_batch_mvn(super().forward(x))

    x, y = data("poisson")
    both, poisson = torch.stack([y, y.flip(0)]), likelihoods.PoissonLikelihood()
    apart = [Model(x, row, poisson).double() for row in both]
    batch, tasks = Model(x, both, poisson).double(), Tasks(x, both.T, poisson, batch_shape=(2,)).double()
    torch.testing.assert_close(evidence(batch), torch.stack([*map(evidence, apart)]))
    torch.testing.assert_close(evidence(tasks), evidence(batch).mean())
    torch.testing.assert_close(moments(batch), torch.stack([*map(moments, apart)], 1))
    torch.testing.assert_close(moments(tasks), moments(batch).mT)


def test_an_exact_gp_on_the_pseudo_observations_is_the_same():
    model = build("negative binomial")
    targets, noise = model.pseudo_observations()

    class Twin(covary.models.ExactGP):
        def forward(self, x):
            return MultivariateNormal(model.mean_module(x), model.covar_module(x))

    twin = Twin(model.train_inputs, targets.detach(), likelihoods.FixedNoiseGaussianLikelihood(noise.detach()))
    torch.testing.assert_close(moments(twin), moments(model))


def test_it_works_in_inference_mode_and_in_float32():
    expected = evidence(build("probit")), moments(build("probit"))
    with torch.inference_mode():
        torch.testing.assert_close((evidence(build("probit")), moments(build("probit"))), expected)
    torch.testing.assert_close(evidence(build("probit").float()), expected[0].float())


@slow
def test_sample_paths_have_the_posteriors_moments():
    model = build("probit").eval()
    paths = covary.sample_paths(model, 2000)(TEST)
    torch.testing.assert_close(torch.stack([paths.mean(0), paths.var(0)]), moments(model), atol=0.15, rtol=0.15)


@pytest.mark.parametrize(
    "name", [name if name == "student" else pytest.param(name, marks=slow) for name in LIKELIHOODS]
)
def test_fit_reaches_a_maximum_that_follows_the_function(name):
    model = Model(*data(name, 100), LIKELIHOODS[name](), batch_shape=(3,) if name == "softmax" else ())
    report = covary.fit(model, progress=False)
    assert report.converged
    assert report.objective == pytest.approx(evidence(model).item(), abs=1e-6)
    assert report.objective > evidence(build(name, 100)).item()
    mean = moments(model)[0, ..., 1:-1].detach()
    mean = mean[0] - mean[1] if name == "softmax" else mean
    assert np.corrcoef(mean, (1.5 * TEST[1:-1, 0]).sin())[0, 1] > (0.99 if name == "student" else 0.85)


@slow
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_it_keeps_every_promise(name):
    check_model(build(name, 12), formats=[".pt", ".onnx"])


def test_what_cannot_be_approximated_is_refused():
    x, y = data("softmax")
    for likelihood, message in [
        (likelihoods.GaussianLikelihood(), "ExactGP"),
        (likelihoods.LaplaceLikelihood(), "no curvature"),
        (likelihoods.SoftmaxLikelihood(2, 3), "mixing_weights=False"),
    ]:
        with pytest.raises(TypeError, match=message):
            Model(x, y, likelihood)
    with pytest.raises(ShapeError, match="batch of 3"):
        evidence(Model(x, y, LIKELIHOODS["softmax"]()))
    with pytest.raises(OutOfBoundsError, match="0 and 1"):
        covary.fit(Model(x, y, likelihoods.BernoulliLikelihood()), progress=False)
    with pytest.raises(ShapeError, match="squeeze"):
        evidence(Model(x, (y > 0).double().unsqueeze(-1), Logistic()))
    model = build("probit")
    with pytest.raises(NotImplementedError, match="first derivatives"):
        torch.autograd.grad(evidence(model), list(model.parameters()), create_graph=True)


def test_separable_labels_under_a_huge_linear_kernel_have_a_mode():
    x = torch.linspace(-1, 1, 40, dtype=torch.float64)
    model = Model(x, x > 0, likelihoods.BernoulliLikelihood()).double()
    model.covar_module = kernels.LinearKernel().double().initialize(variance=1e6)
    assert math.isfinite(evidence(model).item())
    assert model.eval()(x[-1:]).mean > 50
