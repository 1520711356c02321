"""Shifting or scaling inputs or targets changes a fit by that shift or scale alone."""

import copy
import math

import pytest
import torch
from support.oracles import close
from support.stored_fits import Exact, Network, Variational, default_dtype

import covary
from covary import kernels, likelihoods
from covary.constraints import GreaterThan

X = torch.rand(70, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
WAVE = torch.sin(6 * X[:, 0]) + X[:, 1]
Y = WAVE + 0.05 * torch.randn(70, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def sgpr(x, y, unit):
    model = Exact(x, y)
    model.kernel = kernels.InducingPointKernel(model.kernel, x[:12], model.likelihood)
    return model


def network(x, y, unit):
    model = Network(torch.randn(12, 2))
    model.features[0].bias.requires_grad_(False)  # before batch normalization, its gradient is rounding alone
    return model


def nearest(x, y, unit, **options):
    strategy = covary.variational.NNVariationalStrategy
    return Variational(x, q="MeanField", strategy=strategy, k=8, **options)


def known_noise(variance):
    return lambda x, y, unit: Exact(
        x, y, likelihood=likelihoods.FixedNoiseGaussianLikelihood(torch.full_like(y, variance * unit**2))
    )


MODELS = {
    "exact": lambda x, y, unit: Exact(x, y),
    "known_noise": known_noise(0.05**2),
    "variational": lambda x, y, unit: Variational(x[:12]),
    "sgpr": sgpr,
    "no_noise": known_noise(0.0),
    "vecchia": lambda x, y, unit: Exact(x, y, solver=covary.solvers.Vecchia(8)),
    "unwhitened": lambda x, y, unit: Variational(x[:12], strategy=covary.variational.UnwhitenedVariationalStrategy),
    "network": network,
    "nearest": nearest,
    "student": lambda x, y, unit: Variational(x[:12], likelihoods.StudentTLikelihood()),
}


def predicted(name, dtype, x_unit=1.0, y_unit=1.0, shift=0.0):
    """The mean and the standard deviation at ten new points, back in the plain units."""
    x, y = ((X + shift) * x_unit).to(dtype), ((Y - shift) * y_unit).to(dtype)
    with default_dtype(dtype):
        torch.manual_seed(0)
        model = MODELS[name](x[10:], y[10:], y_unit)
        if isinstance(model, Variational | Network):
            covary.fit(model, x[10:], y[10:], max_iterations=40)
        else:
            covary.fit(model)
        found = model(x[:10])
    return found.mean.double() / y_unit + shift, found.stddev.double() / y_unit


@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.float32, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (i > 1)) for i, n in enumerate(MODELS)])
def test_predictions_follow_the_units(name, dtype):
    mean, std = predicted(name, dtype)
    tolerance = 0.01 if name in ("exact", "known_noise", "no_noise", "vecchia") else 0.4  # Adam's path is not exact
    assert (mean - WAVE[:10]).square().mean() < WAVE.var() / 2
    for units in (1e5, 1e-6, 3.0), (1e-6, 1e6, -7.0):
        # A network's first weights suit inputs of one size alone.
        other_mean, other_std = predicted(name, dtype, *((1.0, units[1]) if name == "network" else units))
        assert ((other_mean - mean).abs() < 2 * tolerance * std).all()
        assert ((other_std / std).log().abs() < tolerance).all()


def test_adam_moves_float32_parameters_that_are_far_larger_than_its_learning_rate():
    mean, _ = predicted("nearest", torch.float32, y_unit=1e6, shift=-7.0)
    assert (mean - WAVE[:10]).square().mean() < WAVE.var() / 10


def test_a_mean_field_learns_deviations_of_any_size():
    plain, tiny = (predicted("nearest", torch.float64, y_unit=unit)[1] for unit in (1.0, 1e-9))
    assert (tiny / plain).log().abs().max() < 0.3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_floor_under_targets_without_noise_follows_them(dtype):
    noises = []
    for unit in 1e-6, 1.0, 1e6:
        with default_dtype(dtype):
            model = Exact(X.to(dtype), (unit * WAVE).to(dtype), kernels.RBFKernel())
            assert covary.fit(model).converged
        noises.append(model.likelihood.noise.item() / unit**2)
    assert noises == pytest.approx([noises[1]] * 3, rel=0.1) and noises[1] < 1e-5


@pytest.mark.parametrize("function", [lambda x: x.square().sum(-1), lambda x: x.prod(-1)])
def test_a_polynomial_without_noise_converges_twice_and_is_exported(function, tmp_path):
    model = Exact(X, function(X))
    assert covary.fit(model).converged and covary.fit(model).converged
    covary.export(model, tmp_path / "model.pt")
    close(torch.jit.load(tmp_path / "model.pt")(0.9 * X)[0], function(0.9 * X), 1e-3)


def test_each_task_and_member_is_fitted_in_its_own_units():
    class Tasks(Exact):
        def forward(self, x):
            return covary.distributions.MultitaskMultivariateNormal(self.mean(x), self.kernel(x))

    units = torch.tensor([1e-5, 1e3])
    model = Tasks(X[:40], Y[:40, None].roll(1, 1) * units + torch.randn(40, 2) * 0.05 * units)
    model.likelihood = likelihoods.MultitaskGaussianLikelihood(2)
    model.mean = covary.means.MultitaskMean(covary.means.ConstantMean(), 2)
    model.kernel = kernels.MultitaskKernel(kernels.RBFKernel(ard_num_dims=2), 2)
    covary.fit(model, max_iterations=30)
    close(model(X[40:]).mean / units, WAVE[40:, None].expand(30, 2), 0.2)


def floor_of(model):
    return model.likelihood.noise_covar.raw_noise_constraint.lower_bound.item()


def given(model):
    model.likelihood = likelihoods.GaussianLikelihood(noise_constraint=GreaterThan(1e-4))


def registered(model):
    model.likelihood.noise_covar.register_constraint("raw_noise", GreaterThan(1e-4))


def assigned(model):
    model.likelihood.noise_covar.raw_noise_constraint.lower_bound.fill_(2e-4)


def loaded(model):
    model.load_state_dict(Exact(X, Y).state_dict())


def frozen(model):
    model.likelihood.requires_grad_(False)


@pytest.mark.parametrize("choose", [given, registered, assigned, loaded, frozen])
def test_a_floor_that_the_user_chose_stays(choose):
    choose(model := Exact(X, 100 * Y))
    before = floor_of(model)
    covary.fit(model, max_iterations=1)
    assert floor_of(model) == before


def test_a_noise_that_the_user_set_is_still_the_start():
    model, seen = Exact(X, 1e-3 * Y).initialize(**{"likelihood.noise": 2e-4}), []
    model.register_forward_hook(lambda *_: seen.append((floor_of(model), model.likelihood.noise.item())))
    covary.fit(model)
    assert next(noise for floor, noise in seen if floor < 1e-5) == pytest.approx(2e-4)


def test_the_floor_stays_within_reach_of_a_prior():
    likelihood = likelihoods.GaussianLikelihood(covary.priors.UniformPrior(0.01, 1.0))
    covary.fit(Exact(X, 1e6 * Y, likelihood=likelihood), max_iterations=3)
    assert 0.01 <= likelihood.noise.item() <= 1


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_fitted_model_is_saved_loaded_refitted_and_frozen(unit):
    report = covary.fit(model := Exact(X, unit * Y))
    (fresh := Exact(X, unit * Y)).load_state_dict(model.state_dict())
    expected = model.likelihood(model(X[:5]))
    for other in fresh.eval(), copy.deepcopy(model):
        close(other.likelihood(other(X[:5])).variance / expected.variance, torch.ones(5))
        close(covary.fit(other).objective, report.objective, 1e-4)
    close(covary.freeze(model)(X[:5])[1] / model(X[:5]).variance, torch.ones(5), 1e-6)


def test_the_floor_follows_new_targets():
    covary.fit(model := Exact(X, Y))
    before = floor_of(model)
    model.set_train_data(targets=Y / 8)
    covary.fit(model)
    assert floor_of(model) == pytest.approx(before / 64)


@pytest.mark.parametrize("is_learned", [True, False])
def test_the_floor_follows_what_the_mean_leaves_of_a_steep_trend(is_learned):
    model = Exact(X, Y + 1e5 * X[:, 0])
    model.mean = covary.means.LinearMean(2)
    if not is_learned:
        model.mean.initialize(weights=torch.tensor([[1e5], [0.0]]), bias=0.0).requires_grad_(False)
    covary.fit(model)
    assert 0.5 < model.likelihood.noise / 0.05**2 < 2


def test_an_outputscale_that_stops_at_its_limit_has_no_standard_error():
    model = Exact(X, X.square().sum(-1))
    report = covary.fit(model)
    assert model.kernel.outputscale > 1e5 * model.train_targets.var()
    assert report.estimates["kernel.outputscale"].standard_error.isnan()


@pytest.mark.parametrize("given", [{}, {"jitter_val": 1e-3}])
def test_the_nearest_neighbors_jitter_follows_the_targets_unless_it_is_given(given):
    model, loaded = nearest(X, Y, 1, **given), nearest(X, Y, 1, **given)
    assert model.variational_strategy.jitter_val == 1e-3
    covary.fit(model, X, 0.5 * Y, max_iterations=1)
    loaded.load_state_dict(model.state_dict())
    expected = 1e-3 * (1 if given else (0.5 * Y).var(correction=0).item())
    assert loaded.variational_strategy.jitter_val == pytest.approx(expected)


def test_a_variational_fit_does_not_shake_a_steep_mean():
    objectives = []
    for slope in 1.0, 1e5:
        torch.manual_seed(0)
        model = Variational(X[:12])
        model.mean = covary.means.LinearMean(2)
        objectives.append(covary.fit(model, X, Y + slope * X[:, 0], max_iterations=60).objective)
    assert objectives[1] > objectives[0] - 1


@pytest.mark.parametrize(("across", "up"), [(1e-40, 1.0), (1.0, 1e-30), (1e40, 1e40)])
def test_units_may_be_atomic_or_astronomical(across, up):
    expected = covary.fit(Exact(X, Y)).objective
    close(covary.fit(Exact(across * X, up * Y)).objective + math.log(up), expected, 1e-6)


@pytest.mark.parametrize("search", ["Newton", "Vecchia", "L-BFGS"])
def test_a_linear_mean_may_be_far_from_the_origin(search, tmp_path):
    def fitted(origin):
        model = Exact(X + origin, Y, solver=covary.solvers.Vecchia(10) if search == "Vecchia" else None).double()
        model.mean = covary.means.LinearMean(2).double()
        if search == "L-BFGS":
            model.register_forward_hook(lambda *_: None)
        return covary.fit(model, checkpoint=tmp_path / str(origin))

    near, far, resumed = fitted(0), fitted(1e6), fitted(1e6)
    close(far.objective, near.objective, 1e-6)
    assert resumed.objective == far.objective
    for found, expected in zip(far.estimates["mean.weights"], near.estimates["mean.weights"], strict=True):
        close(found, expected, 0.02)


def test_a_linear_means_errors_are_those_of_generalized_least_squares():
    model = Exact(x := X + 50, Y)
    model.mean = covary.means.LinearMean(2)
    found = covary.fit(model).estimates
    design = torch.cat([x, torch.ones_like(x[:, :1])], -1)
    covariance = model.kernel(x).to_dense() + model.likelihood.noise * torch.eye(len(x))
    expected = (design.T @ torch.linalg.solve(covariance, design)).inverse().diagonal().sqrt()
    errors = torch.cat([found[name].standard_error.flatten() for name in ("mean.weights", "mean.bias")])
    close(errors / expected, torch.ones(3), 1e-3)
