"""`covary.fit` reaches an optimum from any units, and never leaves a model worse than it found it."""

import io
import math

import numpy as np
import pytest
import scipy.optimize
import torch
from support import builders, oracles
from support.builders import Exact, data, loss
from support.oracles import close
from support.shared import SHARED, needs_shared

import covary
from covary import constraints, kernels, priors
from covary.training.optimizers import lbfgs


def wave(n=60):
    x = torch.rand(n, 1)
    return x, torch.sin(9 * x[:, 0]) + 0.1 * torch.randn(n)


def test_the_optimum_is_the_one_that_scipy_finds_on_the_dense_formula():
    x, y = wave()

    def negative(p):
        matrix = math.exp(p[0]) * torch.exp(-0.5 * (x - x.T) ** 2 / math.exp(2 * p[1])) + math.exp(p[2]) * torch.eye(60)
        return -oracles.log_density(matrix, y - p[3]).item() / 60

    best, model = scipy.optimize.minimize(negative, [0, -1.5, -4, 0]), Exact(x, y)
    report = covary.fit(model)
    assert report.converged and not model.training and 0 < report.evaluations < 60
    close([report.objective, loss(model.train()).item()], [-best.fun] * 2, 1e-7)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("x_unit", "y_unit", "y_offset"), [(1e7, 1e4, 1e6), (1e-5, 30, -200)])
def test_units_do_not_matter(dtype, x_unit, y_unit, y_offset):
    x, y = wave()
    plain = covary.fit(Exact(x, y))
    report = covary.fit(Exact((x + 3) * x_unit, y * y_unit + y_offset).to(dtype))
    assert report.converged
    close(report.objective + math.log(y_unit), plain.objective, 1e-4)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_a_cubic_is_found_in_any_unit(unit):
    x = 2 * torch.rand(60, 1) - 1
    cubic = 3 * x[:, 0] ** 3 - 2 * x[:, 0]
    model = Exact(unit * x, cubic + 0.01 * torch.randn(60))
    model.covar_module = kernels.ScaleKernel(kernels.PolynomialKernel(3))
    assert covary.fit(model).converged
    close(model(unit * x[:30]).mean, cubic[:30], 0.02)


@pytest.mark.parametrize("name", builders.FAMILIES)
def test_every_family_improves(name):
    model = builders.family(name)
    before = loss(model).sum().item()
    report = covary.fit(model, max_iterations=15)
    assert report.objective > before + 0.3
    close(loss(model.train()).sum().item(), report.objective)


@pytest.mark.parametrize("name", builders.KERNELS)
def test_every_kernel_converges_from_its_defaults(name):
    x, y = data(25)
    model = Exact(x, 100 * y, builders.KERNELS[name](covary.kernels, batch_shape=torch.Size()))
    report = covary.fit(model, tolerance=1e-6)
    assert report.converged or name.startswith("wendland_0"), report  # that one has kinks in its likelihood
    assert report.objective >= -0.5 * math.log(2 * math.pi * math.e * (100 * y).var(correction=0)) - 0.02


@pytest.mark.parametrize(
    "kernel", [kernels.PeriodicKernel, kernels.CosineKernel, lambda: kernels.SpectralMixtureKernel(1)]
)
def test_a_period_is_found_among_timestamps(kernel):
    days = 40 * torch.rand(120)
    model = Exact(
        1.7e9 + 86400 * days, torch.sin(2 * math.pi * days / 7) + 0.1 * torch.randn(120), kernels.ScaleKernel(kernel())
    )
    covary.fit(model)
    ahead = torch.linspace(41, 50, 10)
    close(model(1.7e9 + 86400 * ahead).mean, torch.sin(2 * math.pi * ahead / 7), 0.15)


@pytest.mark.parametrize("size", [0.5, 2])
def test_a_small_season_is_found_beside_a_large_trend(size):
    torch.manual_seed(1)
    x = torch.linspace(0, 30, 300)
    wave = (2 * math.pi * x).sin() + 0.3 * (4 * math.pi * x).cos() + 0.1 * torch.randn(300)
    model = Exact(x, x + x**2 / 30 + size * wave)
    season = kernels.PeriodicKernel()
    model.covar_module = kernels.ScaleKernel(kernels.MaternKernel()) + kernels.ScaleKernel(season)
    covary.fit(model)
    assert season.period_length.item() == pytest.approx(1, abs=0.01) and model.likelihood.noise < 0.015 * size**2


def test_the_user_s_values_are_the_start_and_frozen_parameters_stay():
    model = Exact(*wave())
    model.covar_module.base_kernel.lengthscale = 0.07
    model.covar_module.raw_outputscale.requires_grad_(False)
    seen = []
    model.register_forward_hook(lambda m, *_: seen.append(m.covar_module.base_kernel.lengthscale.item()))
    covary.fit(model)
    close(seen[:4], [0.07] * 4)
    assert model.covar_module.raw_outputscale.item() == 0


@pytest.mark.parametrize(
    "option",
    [
        {"lengthscale_constraint": constraints.Interval(0.5, 2)},
        {"lengthscale_constraint": constraints.GreaterThan(0.5, transform=None, initial_value=1)},
        {"lengthscale_prior": priors.UniformPrior(0.5, 2)},
    ],
)
def test_an_optimum_on_a_bound_is_reached_and_not_crossed(option):
    model = Exact(*wave(), kernels.MaternKernel(**option))
    assert covary.fit(model).converged
    assert 0.5 <= model.covar_module.lengthscale.item() < 0.501


def test_a_batch_is_fitted_as_its_members_are():
    (x, y), batch = wave(), {"batch_shape": torch.Size([2])}
    targets = torch.stack([y, 50 * y.roll(1) + 300 * x[:, 0]])
    together = covary.fit(Exact(x, targets, kernels.ScaleKernel(kernels.RBFKernel(**batch), **batch), batch=(2,)))
    close(together.objective, sum(covary.fit(Exact(x, row)).objective for row in targets), 1e-5)


def test_restarts_are_seeded_and_escape_a_bad_start():
    x = torch.rand(60, 1)
    y = 3 * x[:, 0] + 0.5 * torch.sin(30 * x[:, 0]) + 0.02 * torch.randn(60)  # a line with noise is a local optimum

    def fitted(restarts):
        model = Exact(x, y).initialize(**{"covar_module.base_kernel.lengthscale": 0.7, "likelihood.noise": 0.1})
        return covary.fit(model, restarts=restarts).objective

    state = torch.get_rng_state()
    assert fitted(8) == fitted(8) > fitted(0) + 0.5
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("broken", [-1.0, math.nan])
@pytest.mark.parametrize(("limit", "converged"), [(0.12, False), (0.3, True)])
def test_it_backs_off_from_steps_that_fail(broken, limit, converged):
    class Fragile(kernels.RBFKernel):
        def forward(self, x1, x2, **params):
            return super().forward(x1, x2, **params) * (broken if self.lengthscale > limit else 1)

    model = Exact(*wave(), kernels.ScaleKernel(Fragile().initialize(lengthscale=0.1)))
    report = covary.fit(model)
    assert report.converged == converged and 0.1 < model.covar_module.base_kernel.lengthscale <= limit
    assert converged or "factorised" in report.message


@pytest.mark.parametrize("after", [2, 5, 14, 20])
def test_ctrl_c_leaves_the_best_parameters_so_far(after):
    model, calls = Exact(*wave()), iter(range(1, 1000))
    before = loss(model).item()

    def interrupt(*_):
        if next(calls) == after:
            model.likelihood.raw_noise.data.fill_(math.nan)
            raise KeyboardInterrupt

    hook = model.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        covary.fit(model)
    hook.remove()
    assert not model.training and loss(model.train()).item() >= before


def test_the_report_says_why_it_stopped_and_a_bar_shows_only_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    for stream, shown in ((Terminal(), True), (io.StringIO(), False)):
        monkeypatch.setattr("sys.stderr", stream)
        report = covary.fit(Exact(*wave()), max_iterations=2)
        assert ("Fitting" in stream.getvalue()) == shown
    assert not report.converged and "max_iterations=2" in str(report)


def test_an_objective_that_would_train_other_parameters_is_refused():
    model, other, kind = Exact(*wave()), Exact(*wave()), covary.mlls.LeaveOneOutPseudoLikelihood
    for parts in [(other.likelihood, other), (model.likelihood, other), (other.likelihood, model)]:
        with pytest.raises(ValueError, match="built for another model or likelihood"):
            covary.fit(model, objective=kind(*parts))
    with pytest.raises(TypeError, match="objective must be an instance"):
        covary.fit(model, objective=kind)


@pytest.mark.parametrize("ceiling", [math.inf, 0.5])
def test_the_optimiser_agrees_with_scipy_on_rosenbrock(ceiling):
    def function(point):
        return scipy.optimize.rosen(point.numpy()), torch.from_numpy(scipy.optimize.rosen_der(point.numpy()))

    start = torch.full((6,), -0.5)
    expected = scipy.optimize.minimize(
        scipy.optimize.rosen, start, jac=scipy.optimize.rosen_der, bounds=[(-2, ceiling)] * 6, tol=1e-14
    )
    outcome, _ = lbfgs.minimize(function, start, torch.full((6,), -2.0), torch.full((6,), ceiling), 500, 1e-12)
    assert outcome.converged
    close(outcome.loss, float(expected.fun), 1e-7)


@needs_shared
@pytest.mark.slow
def test_concrete_is_predicted_within_5_3():
    table = np.loadtxt(SHARED / "data/uci_concrete.csv", delimiter=",", skiprows=1)
    errors = []
    for rows in np.loadtxt(SHARED / "data/uci_concrete_test_indices.csv", delimiter=",", skiprows=1, dtype=int).T:
        train, test = torch.from_numpy(np.delete(table, rows, 0)), torch.from_numpy(table[rows])
        model = Exact(train[:, :-1], train[:, -1], kernels.ScaleKernel(kernels.MaternKernel(2.5, ard_num_dims=8)))
        assert covary.fit(model).converged
        errors.append((model(test[:, :-1]).mean - test[:, -1]).square().mean().sqrt().item())
    assert np.mean(errors) <= 5.3


@pytest.mark.parametrize("shape", [torch.square, lambda x: 3 * x])
def test_a_float32_model_predicts_accurately_at_an_ill_conditioned_optimum(shape, float32):
    x, query = torch.linspace(0, 10, 100), 10 * torch.rand(20)
    model = Exact(x, shape(x) + 0.05 * torch.randn(100))
    covary.fit(model)
    found = [
        builders.Moments(model)(query),
        covary.freeze(model)(query),
        torch.jit.trace(builders.Moments(model), x[:3])(query),
    ]
    assert {output.dtype for moments in found for output in moments} == {torch.float32}
    with pytest.warns(covary.errors.NumericalWarning, match="float32"):
        covary.freeze(model, dtype=torch.float32)
    close(found, [builders.Moments(model.double())(query.double())] * 3, 1e-4)


def test_a_model_made_in_inference_mode_is_fitted():
    x, y = wave()
    with torch.inference_mode():
        model = Exact(x.clone(), y.clone())
    close(covary.fit(model).objective, covary.fit(Exact(x, y)).objective)


def test_tied_parameters_that_were_made_in_inference_mode_stay_tied():
    def tied():
        first, second = covary.kernels.RBFKernel(), covary.kernels.MaternKernel()
        second.raw_lengthscale = first.raw_lengthscale
        return Exact(x.clone(), y.clone(), first + second)

    x, y = wave()
    with torch.inference_mode():
        model = tied()
    close(covary.fit(model).objective, covary.fit(tied()).objective)
    close(*[kernel.lengthscale for kernel in model.covar_module.kernels])


def test_a_noise_floor_that_spoils_the_fit_is_reported():
    (x, y), floor = wave(), constraints.GreaterThan(1e-4)
    with pytest.warns(covary.errors.GPInputWarning, match="lower bound"):
        covary.fit(Exact(x, 1e-3 * y, likelihood=covary.likelihoods.GaussianLikelihood(noise_constraint=floor)))


def test_a_class_in_place_of_an_instance_is_named():
    with pytest.raises(TypeError, match="not the class ExactGP itself"):
        covary.fit(covary.models.ExactGP)
    with pytest.raises(RuntimeError, match="not the class GaussianLikelihood"):
        covary.models.ExactGP(torch.rand(3), torch.rand(3), covary.likelihoods.GaussianLikelihood)
