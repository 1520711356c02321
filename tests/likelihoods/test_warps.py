"""Warps, and models whose targets are normal after one."""

import copy

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from support import exporters, oracles, svgp
from support.builders import Exact, loss
from support.oracles import close

import covary
from covary import kernels, likelihoods, solvers, warps
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal, Warped
from covary.errors import OutOfBoundsError, ShapeError

WARPS = {
    "log": lambda: warps.Log(0.1),
    "logit": lambda: warps.Logit(-0.1, 40.3),
    "affine": lambda: warps.Affine(1.0, 2.0),
    "arcsinh": lambda: warps.Arcsinh(0.7),
    "power": lambda: warps.BoxCox(0.4, 0.1, 1.5),
    "square": lambda: warps.BoxCox(1.9),
    "skew": lambda: warps.SinhArcsinh(1.0, 2.0).initialize(skew=0.5, tail=0.7),
    "standardized": lambda: warps.Chain(warps.Log(), warps.Affine(0.3, 0.8)),
    "chain": lambda: warps.Chain(warps.BoxCox(0.5), warps.SinhArcsinh().initialize(skew=-0.3)),
}
each_warp = pytest.mark.parametrize("name", WARPS)


def data(n=30):
    x = torch.rand(n, 1)
    return x, (torch.sin(6 * x[:, 0]) + 0.3 * torch.randn(n)).exp()


def warped_model(warp, n=30, **options):
    return Exact(*data(n), likelihood=likelihoods.GaussianLikelihood(warp=warp), **options)


@each_warp
def test_the_inverse_and_the_slope_are_those_of_forward(name):
    warp, y = WARPS[name](), data()[1].requires_grad_()
    close(warp.inverse(warp(y)), y)
    close(warp.log_slope(y).exp(), torch.autograd.grad(warp(y).sum(), y)[0])
    z = torch.linspace(-12, 12, 49)
    close(warp(warp.inverse(z)), z, 1e-6)


@each_warp
@torch.no_grad()
def test_the_moments_are_the_integrals(name, set_sizes):
    warp, mean, stddev = WARPS[name](), torch.tensor([0.3, -1.0, 2.0]), torch.tensor([0.5, 1.2, 1e-5])
    grid = np.linspace(-14, 14, 20_001)[:, None]
    values = warp.inverse(mean + stddev * torch.from_numpy(grid)).numpy()
    first = integrate.simpson(values * stats.norm.pdf(grid), x=grid[:, 0], axis=0)
    second = integrate.simpson((values - first) ** 2 * stats.norm.pdf(grid), x=grid[:, 0], axis=0)
    set_sizes(ROW_BLOCK_ENTRIES=100)
    tolerance = {"square": 1e-2, "power": 1e-4, "chain": 1e-3}.get(name, 1e-6)  # a power's inverse bends sharply
    np.testing.assert_allclose(torch.stack(warp.moments(mean, stddev**2)), [first, second], tolerance)


def test_the_power_is_box_and_coxs_away_from_zero():
    y = torch.linspace(0.5, 9, 9)
    close(warps.BoxCox(0.3)(y), torch.from_numpy(stats.boxcox(y.numpy(), 0.3)), 2e-3)


def test_a_logarithm_gives_the_log_normal():
    found = Warped(MultivariateNormal(torch.tensor([0.2, 1.0]), torch.tensor([0.25, 1.0]).diag()), warps.Log())
    expected, y = stats.lognorm([0.5, 1.0], scale=np.exp([0.2, 1.0])), torch.tensor([0.7, 3.0])
    np.testing.assert_allclose(
        [found.mean, found.stddev, found.cdf(y)], [expected.mean(), expected.std(), expected.cdf(y)]
    )
    np.testing.assert_allclose(found.quantile([0.1, 0.9]), expected.ppf([[0.1], [0.9]]))
    np.testing.assert_allclose(found.log_prob(y), expected.logpdf(y).sum())
    np.testing.assert_allclose(found.sample([20_000]).mean(0), expected.mean(), 0.03)
    assert found.cdf(-y).tolist() == [0, 0]
    close(covary.metrics.mean_standardized_log_loss(found, y), -found.log_prob(y) / 2)
    close(covary.metrics.negative_log_predictive_density(found, y), -found.log_prob(y) / 2)


@pytest.mark.parametrize("solver", [None, solvers.StateSpace(), solvers.Vecchia(40)], ids=str)
def test_the_evidence_has_the_jacobian_and_the_posterior_is_that_of_the_warped_targets(solver):
    model = warped_model(warp := WARPS["power"](), covar=kernels.ScaleKernel(kernels.MaternKernel(1.5)))
    model.solver, (x,), y = solver, model.train_inputs, model.train_targets.clone().requires_grad_()
    slopes = torch.autograd.grad(warp(y).sum(), y, create_graph=True)[0]
    found, expected = loss(model), oracles.objective(model, x, warp(y)) + slopes.log().mean()
    close(found, expected)
    close(*(torch.autograd.grad(value, warp.raw_power) for value in (found, expected)))
    query = torch.rand(4, 1)
    mean, variance = oracles.moments(model, x, warp(y), query)
    upper = warp.inverse(mean + stats.norm.ppf(0.9) * (variance + model.likelihood.noise).sqrt())
    found = model.eval().likelihood(model(query)).quantile(0.9)
    close(found, upper, 1e-6)
    close(*(torch.autograd.grad(value.sum(), warp.raw_power) for value in (found, upper)), 1e-5)


def test_missing_targets_count_for_nothing():
    model = warped_model(WARPS["power"]())
    fewer = copy.deepcopy(model)
    fewer.set_train_data(model.train_inputs[0][3:], model.train_targets[3:], strict=False)
    model.train_targets[:3] = torch.nan
    with covary.settings.observation_nan_policy("mask"):
        found, expected = ([v := loss(m), *torch.autograd.grad(v, list(m.parameters()))] for m in (model, fewer))
        close(found, expected)
        covary.fit(model), covary.fit(fewer)
    close(model.likelihood.warp.power, fewer.likelihood.warp.power, 1e-2)


def test_a_fantasy_warps_its_new_targets():
    model, (x, y), query = warped_model(warps.Log()).eval(), data(3), torch.rand(4, 1)
    model(query)
    both = torch.cat([model.train_inputs[0], x]), torch.cat([model.train_targets, y]).log()
    close(model.get_fantasy_model(x, y)(query).mean, oracles.moments(model, *both, query)[0])


@pytest.mark.parametrize("n", [150, pytest.param(400, marks=pytest.mark.slow)])
def test_fit_finds_the_power_in_any_units(n, default_dtype):
    x = torch.rand(n, 1)
    y = (3 + 2 * torch.sin(6 * x[:, 0]) + 0.2 * torch.randn(n)) ** 3
    models = [Exact(x, y * unit, likelihood=likelihoods.GaussianLikelihood(warp=warps.BoxCox())) for unit in (1, 1e6)]
    reports = [covary.fit(model) for model in models]
    assert abs(models[0].likelihood.warp.power - 1 / 3) < 0.06
    close(reports[0].objective, reports[1].objective + np.log(1e6), 1e-3)
    first, second = (model.likelihood(model(x[:4] + 0.01)).mean for model in models)
    close(first, second / 1e6, 5e-3)


def test_a_fixed_warp_is_fitted_as_its_targets_would_be():
    model = warped_model(warps.Log(), 60)
    plain = Exact(model.train_inputs[0], model.train_targets.log())
    found, expected = covary.fit(model), covary.fit(plain)
    close(found.objective, expected.objective - plain.train_targets.mean().item())
    assert found.evaluations == expected.evaluations


def test_each_member_of_a_batch_has_its_own_warp():
    x = torch.rand(120, 1)
    y = (3 + 2 * torch.sin(6 * x[:, 0]) + 0.1 * torch.randn(2, 120)) ** torch.tensor([[1.0], [4.0]])
    likelihood = likelihoods.GaussianLikelihood(batch_shape=[2], warp=warps.BoxCox(batch_shape=[2]))
    covar = kernels.ScaleKernel(kernels.RBFKernel(batch_shape=[2]), batch_shape=[2])
    covary.fit(Exact(x, y, covar, likelihood, [2]))
    close(likelihood.warp.power[:, 0], torch.tensor([1.0, 0.25]), 0.1)


class Tasks(covary.models.ExactGP):
    def __init__(self, x, y, likelihood):
        super().__init__(x, y, likelihood)
        self.mean = covary.means.MultitaskMean(covary.means.ConstantMean(), 2)
        self.kernel = kernels.MultitaskKernel(kernels.RBFKernel(), 2)

    def forward(self, x):
        return MultitaskMultivariateNormal(self.mean(x), self.kernel(x))


@pytest.mark.slow
def test_each_task_has_its_own_warp():
    x = torch.rand(80, 1)
    y = (3 + 2 * torch.sin(6 * x) + 0.1 * torch.randn(80, 2)) ** torch.tensor([1.0, 4.0])
    model = Tasks(x, y, likelihoods.MultitaskGaussianLikelihood(2, warp=warps.BoxCox(num_tasks=2)))
    covary.fit(model, tolerance=1e-5)
    close(model.likelihood.warp.power[0], torch.tensor([1.0, 0.25]), 0.1)
    close(
        covary.freeze(model, likelihood=model.likelihood)(x[:3] + 0.01)[0], model.likelihood(model(x[:3] + 0.01)).mean
    )
    with pytest.raises(ShapeError, match=r"BoxCox\(num_tasks=2\)"):
        covary.fit(Tasks(x, y, likelihoods.MultitaskGaussianLikelihood(2, warp=warps.BoxCox())))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["variational", "inducing"])
def test_sparse_models_learn_the_warp(family):
    x = torch.rand(300, 1)
    y = (3 + 2 * torch.sin(6 * x[:, 0]) + 0.2 * torch.randn(300)) ** 3
    likelihood = likelihoods.GaussianLikelihood(warp=warps.BoxCox())
    if family == "variational":
        covary.fit(svgp.Ours(x[:20].clone()), x, y, likelihood=likelihood, max_iterations=150)
    else:
        covar = kernels.InducingPointKernel(kernels.ScaleKernel(kernels.RBFKernel()), x[:20].clone(), likelihood)
        covary.fit(Exact(x, y, covar, likelihood), max_iterations=60)
    assert abs(likelihood.warp.power - 1 / 3) < 0.06


def test_a_prediction_does_not_follow_later_changes():
    model, query = warped_model(warps.BoxCox()).eval(), torch.rand(3, 1)
    expected, before = model.likelihood(model(query)).mean, model.likelihood(model(query))
    model.likelihood.warp.power = 0.2
    close(before.mean, expected)
    close(model(query).mean, copy.deepcopy(model)(query).mean)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["log", "chain"])
def test_the_conformance_suites_pass(name):
    covary.testing.check_likelihood(likelihoods.GaussianLikelihood(warp=WARPS[name]()), data(12)[1].clamp(0.5, 1.5))
    covary.testing.check_model(warped_model(WARPS[name]()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ending"),
    [*((n, ".onnx") for n in ("log", "logit", "arcsinh", "chain")), ("chain", ".pt2"), ("chain", ".c")],
)
def test_a_file_gives_the_moments_of_an_observation(name, ending, tmp_path):
    model, query = warped_model(WARPS[name]()).eval(), torch.rand(5, 1)
    covary.export(model, path := tmp_path / f"gp{ending}", likelihood=model.likelihood)  # which verifies the file
    expected = model.likelihood(model(query))
    if ending != ".c":
        close(exporters.load(path)(query), (expected.mean, expected.variance))


def test_a_frozen_mean_keeps_the_warp_and_the_variance_that_it_needs():
    x, y = data()
    model = Exact(x, y, likelihood=likelihoods.FixedNoiseGaussianLikelihood(0.1 * y, warp=warps.Log())).eval()
    with pytest.warns(covary.errors.GPInputWarning, match="training points only"):
        predictor = covary.freeze(model, likelihood=model.likelihood, variance=False)
    latent = model(x[:4] + 0.1)
    close(predictor(x[:4] + 0.1), (latent.mean + latent.variance / 2).exp())


def test_what_a_warp_cannot_do_is_refused_by_name():
    model = warped_model(warps.BoxCox())
    with pytest.raises(ValueError, match="covariance=True needs a normal"):
        covary.freeze(model, likelihood=model.likelihood, covariance=True)
    with pytest.raises(NotImplementedError, match="no mixture of normals"):
        model.eval().mixture(torch.rand(2, 1), likelihood=model.likelihood)
    with pytest.raises(ValueError, match="first warp"):
        warps.Chain(warps.Affine(), warps.Log())
    model.train_targets[4] = 0
    with pytest.raises(OutOfBoundsError, match="above 0 under BoxCox, but 1 of 30"):
        covary.fit(model)
