"""The state-space solver against the dense one."""

import math

import pytest
import torch
from support.second_device import second_device

import covary
from covary import kernels, settings
from covary.constraints import GreaterThan
from covary.errors import NotPSDError, NumericalWarning, OutOfMemoryError
from covary.kernels import CosineKernel, MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel
from covary.solvers import Cholesky, StateSpace
from covary.solvers.state_space.posterior import Smoothed
from covary.testing import check_solver


class Model(covary.models.ExactGP):
    def __init__(self, x, y, kernel, solver, likelihood=None):
        super().__init__(x, y, likelihood or covary.likelihoods.GaussianLikelihood(), solver)
        self.mean, self.kernel = covary.means.ConstantMean(), kernel

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def series(*shape):
    """Uneven and unsorted times ``[..., n, 1]``, some repeated, and targets."""
    generator = torch.Generator().manual_seed(0)
    x = 10 * torch.rand(*shape, 1, generator=generator, dtype=torch.float64)
    x[..., 1:3, :] = x[..., -1:, :]
    return x, x[..., 0].sin() + 0.3 * torch.randn(shape, generator=generator, dtype=torch.float64)


def queries(x):
    """Between, on and beyond the data, with several in one gap."""
    x = x.detach().reshape(-1, x.shape[-1])
    return torch.cat([x[:3], x[:7] + 0.013, x[:2] + 0.014, x.amin(0, True) - 1, x.amin(0, True), x.amax(0, True) + 2])


def pair(x, y, kernel, solver=StateSpace(), likelihood=lambda: None, kind=Model):  # noqa: B008
    models = [kind(x, y, kernel(), each, likelihood()).double() for each in (solver, Cholesky())]
    for model in models:
        generator = torch.Generator().manual_seed(1)
        for parameter in model.parameters():
            parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator)
    return models


def evidence(model):
    objective = covary.mlls.ExactMarginalLogLikelihood(model.likelihood, model.train())
    return objective(model(*model.train_inputs), model.train_targets)


def weighted(tensor):
    return (tensor * torch.arange(tensor.numel()).to(tensor.device).view(tensor.shape).cos()).sum()


def everything(model, *data):
    value, x = evidence(model), queries(model.train_inputs[0]).requires_grad_()
    found = [value, *torch.autograd.grad(weighted(value), [*model.parameters(), *data])]
    prediction = model.eval()(x)
    moments = [prediction.mean, prediction.variance, prediction.covariance_matrix]
    return [*found, *moments, *(torch.autograd.grad(weighted(each), x, retain_graph=True)[0] for each in moments)]


def assert_same(models, read=everything, tolerance=1e-8):
    torch.testing.assert_close(*map(read, models), rtol=tolerance, atol=tolerance / 100)


def matern_sum():
    return ScaleKernel(ScaleKernel(MaternKernel(0.5)) + MaternKernel(2.5)) + kernels.ConstantKernel()


EXACT = {
    "1/2": lambda: ScaleKernel(MaternKernel(0.5)),
    "3/2": lambda: ScaleKernel(MaternKernel(1.5)),
    "5/2": lambda: MaternKernel(2.5),
    "sum": matern_sum,
    "product": lambda: MaternKernel(1.5) * MaternKernel(2.5),
    "cosines": lambda: ScaleKernel(CosineKernel() * MaternKernel(1.5)) + CosineKernel() * CosineKernel(),
}
APPROXIMATED = {
    "periodic": lambda: ScaleKernel(PeriodicKernel()),
    "quasi-periodic": lambda: ScaleKernel(PeriodicKernel() * MaternKernel(1.5)),
    "rbf": lambda: ScaleKernel(RBFKernel()),
    "periodic rbf": lambda: PeriodicKernel(lengthscale_constraint=GreaterThan(8)) * RBFKernel(),
    "spectral mixture": lambda: kernels.SpectralMixtureKernel(2),
}


@pytest.fixture
def chosen_early(set_sizes):
    set_sizes(STATE_SPACE_MIN_POINTS=30)


@pytest.mark.parametrize("name", EXACT | APPROXIMATED)
def test_values_and_gradients_are_the_dense_solvers(name):
    x, y = (tensor.requires_grad_() for tensor in series(40))
    models = pair(x, y, (EXACT | APPROXIMATED)[name])
    assert_same(models, lambda model: everything(model, x, y), 1e-8 if name in EXACT else 1e-4)


@pytest.mark.parametrize("name", APPROXIMATED)
@pytest.mark.parametrize("tolerance", [1e-3, 1e-6, 1e-9])
def test_the_tolerance_is_met(name, tolerance):
    # After one observation, the mean is proportional to the kernel.
    x, y = torch.zeros(1, 1).double(), torch.ones(1).double()
    model = Model(x, y, APPROXIMATED[name](), StateSpace(tolerance)).double().eval()
    gaps = torch.linspace(-3, 3, 301).double()[:, None] ** 3
    with torch.no_grad():
        expected, mean = model.kernel(gaps, x).to_dense()[:, 0], model(gaps).mean
        found = mean * model.likelihood.noise / (1 - mean[150])
    assert (found - expected).abs().max() < tolerance * expected[150]


@pytest.mark.parametrize("unrolled", [False, True])
def test_long_series_go_by_chunks(set_sizes, unrolled):
    set_sizes(STATE_SPACE_CHUNK_ENTRIES=1, UNROLL_MIN_POINTS=1 if unrolled else math.inf)
    x, y = series(300)
    x = x.sort(0).values.requires_grad_()
    assert_same(pair(x, y, EXACT["3/2"]), lambda model: everything(model, x))


def test_timestamps_with_tiny_and_huge_gaps():
    x, y = series(40)
    x[5:9], x[20:] = x[4] + 1e-6 * x[5:9], x[20:] + 1e8
    assert_same(pair(x + 1e9, y, matern_sum))


def test_a_huge_amplitude_over_little_noise_keeps_its_variances():
    models = pair(*series(300), EXACT["3/2"])
    for model in models:
        model.kernel.outputscale, model.kernel.base_kernel.lengthscale, model.likelihood.noise = 1e3, 100, 2e-4
    x = queries(models[0].train_inputs[0])
    torch.testing.assert_close(*(model.eval()(x).variance for model in models), rtol=0, atol=1e-8)


def test_whole_timestamps_keep_their_digits_in_float32():
    x, y = series(40)
    x = (3 * x).long() + 10**9
    models = [model.float().eval() for model in pair(x, y, EXACT["3/2"])]
    assert_same(models, lambda model: [model(x[:9] + 1).mean, model(x[:9] + 1).variance, evidence(model)], 1e-4)


def test_known_noise_missing_targets_and_active_dims():
    (x, y), noise = series(2, 40), torch.linspace(0.01, 0.5, 40).double().requires_grad_()
    x, y[0, ::3], y[1, 5] = torch.cat([x[1], x[0]], -1), math.nan, math.nan
    models = pair(
        x,
        y,
        lambda: ScaleKernel(MaternKernel(1.5, active_dims=[1])) + MaternKernel(0.5, active_dims=[1]),
        likelihood=lambda: covary.likelihoods.FixedNoiseGaussianLikelihood(noise, learn_additional_noise=True),
    )
    with settings.observation_nan_policy("mask"):
        assert_same(models, lambda model: everything(model, noise))


@pytest.mark.parametrize(("data", "own"), [((2,), ()), ((), (2,)), ((3, 1), (2,)), ((1,), ())])
def test_batches_broadcast(data, own):
    models = pair(*series(*data, 20), lambda: ScaleKernel(MaternKernel(1.5, batch_shape=own)))
    assert_same(models)
    x = series(4, 1, 2, 5)[0]
    assert_same(models, lambda model: [model(x).mean, model(x).variance, model(x).covariance_matrix])


def test_it_conforms():
    check_solver(StateSpace(), EXACT["3/2"](), series(14)[0][2:])


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (MaternKernel(), "sees 2 features"),
        (MaternKernel(active_dims=[0]) + MaternKernel(active_dims=[1]), "different features"),
        (kernels.RQKernel(active_dims=[0]), "rational quadratic"),
        (kernels.LinearKernel(active_dims=[0]) * MaternKernel(active_dims=[0]), "holds a kernel .* 'dot product'"),
    ],
)
def test_other_covariances_are_refused(kernel, reason):
    x, y = series(10)
    with pytest.raises(TypeError, match=reason):
        evidence(Model(torch.cat([x, -x], -1), y, kernel, StateSpace()))


def test_a_singular_covariance_gets_jitter_and_an_indefinite_one_an_error():
    x, y = series(10)
    prior, solver = MaternKernel(1.5).double()(x), StateSpace()
    with pytest.warns(NumericalWarning, match="jitter"):
        assert solver.log_density(prior, y).isfinite()
    with pytest.raises(NotPSDError, match="fails at the time"):
        solver.log_density(prior.add_jitter(-0.1), y)


def test_states_that_cannot_fit_are_refused():
    model = Model(*series(10_000), APPROXIMATED["quasi-periodic"](), StateSpace()).eval()
    with settings.available_memory(10**8), pytest.raises(OutOfMemoryError, match="Raise StateSpace's tolerance"):
        model(torch.zeros(1))


def test_it_runs_for_another_device():
    models = pair(*series(20), matern_sum)
    expected = everything(models[1])
    with second_device() as device:
        found = everything(models[0].to(device))
        assert {tensor.device for tensor in found} == {device}
        torch.testing.assert_close([tensor.cpu() for tensor in found], expected)


def is_smoothed(model):
    model.eval()(queries(model.train_inputs[0]))
    return any(isinstance(part, Smoothed) for part in model.prediction_strategy.modules())


def test_it_is_chosen_for_long_matern_series_only(chosen_early):
    assert is_smoothed(Model(*series(40), matern_sum(), None))
    assert not is_smoothed(Model(*series(20), matern_sum(), None))
    assert not is_smoothed(Model(*series(40), RBFKernel(), None))


def on_columns(*columns):
    return ScaleKernel(MaternKernel(0.5, active_dims=columns[:1])) + MaternKernel(1.5, active_dims=columns[1:])


class WithMagnitude(Model):
    def forward(self, x):
        return super().forward(torch.cat([x[..., :1], x[..., :1].abs()], -1))


@pytest.mark.parametrize("kind", [Model, WithMagnitude])
def test_features_that_only_agree_in_training_are_not_merged(kind, chosen_early):
    (t, y), query = series(40), torch.tensor([[-1.5, 4.7], [2.0, 2.0]])
    automatic, dense = pair(t.expand(-1, 2), y, lambda: on_columns(0, 1), None, kind=kind)
    found, expected = automatic.eval()(query), dense.eval()(query)
    torch.testing.assert_close((found.mean, found.variance), (expected.mean, expected.variance))
    named = pair(t.expand(-1, 2), y, lambda: on_columns(0, 1), kind=kind)[0].eval().requires_grad_(False)
    torch.testing.assert_close(named(query[1:]).mean, expected.mean[1:])
    with pytest.raises(ValueError, match="the same feature"):
        named(query)
    assert torch.jit.trace(lambda x: named(x).mean, query[1:], check_trace=False)(query).isnan().tolist() == [
        True,
        False,
    ]


def test_it_is_chosen_for_terms_that_select_the_same_column(chosen_early):
    t, y = series(40)
    assert is_smoothed(Model(torch.cat([torch.rand_like(t), t], -1), y, on_columns(1, -1), None))


def test_what_the_dense_solver_does_still_works_once_it_is_chosen(chosen_early):
    x, y = series(40)

    def read(model):
        at, parameters = queries(x), list(model.parameters())
        slopes = torch.autograd.grad(evidence(model), parameters, create_graph=True)
        found = [*torch.autograd.grad(sum(slope.sum() for slope in slopes), parameters)]
        prediction = model.eval()(at)
        found += torch.autograd.grad(weighted(prediction.mean + prediction.variance), parameters)
        with torch.no_grad():
            fantasy = model.get_fantasy_model(at[:2], y[:6].view(3, 2))(at)
            found += [fantasy.mean, fantasy.variance, model(at[3:9] + y[3:9, None]).rsample(base_samples=y[:6])]
        for options in ({"covariance": True, "gradients": True}, {"variance": False}):
            found.append(covary.freeze(model, **options)(at))
        traced = torch.jit.trace(covary.freeze(model, covariance=True), at[:4])
        return [*found, traced(at), torch.func.hessian(lambda x: model(x).variance.sum())(at[4:6])]

    assert_same(pair(x, y, matern_sum, None), read)
    # Its posterior is small already, so it keeps the exact variance whatever the rank.
    model, at = Model(x, y, matern_sum(), None).eval(), queries(x)
    torch.testing.assert_close(covary.freeze(model, rank=5)(at)[1], model(at).variance)


def test_a_forward_that_couples_rows_predicts_as_the_dense_solver_does(chosen_early):
    class Coupled(Model):
        def forward(self, x):
            return super().forward(x / x.amax(-2, True))

    assert_same(pair(*series(40), EXACT["3/2"], None, kind=Coupled))


def test_tasks_are_rotated_into_series(chosen_early):
    class Tasks(Model):
        def forward(self, x):
            return covary.distributions.MultitaskMultivariateNormal(0 * x.expand(-1, 2), self.kernel(x))

    def kernel():
        torch.manual_seed(0)
        return kernels.MultitaskKernel(MaternKernel(1.5), 2)

    x, y = series(2, 40)
    models = pair(x[0], y.T, kernel, None, lambda: covary.likelihoods.MultitaskGaussianLikelihood(2), Tasks)
    for model in models:
        del model.mean
    assert_same(models)
    assert is_smoothed(models[0])


@pytest.mark.parametrize(
    ("ending", "dtype"),
    [
        (".pt", torch.float32),
        pytest.param(".pt2", torch.float64, marks=pytest.mark.slow),
        pytest.param(".onnx", torch.float64, marks=pytest.mark.slow),
    ],
)
def test_it_exports(tmp_path, ending, dtype):
    model = pair(*series(12), lambda: ScaleKernel(MaternKernel(1.5) * CosineKernel()))[0]
    report = covary.export(model, tmp_path / f"model{ending}", dtype=dtype)
    assert report.max_error < (1e-4 if dtype == torch.float32 else 1e-10)


def test_fit_recovers_the_noise_of_a_series_too_long_for_a_matrix():
    x, y = series(30_000)
    y = y - x[:, 0].sin() + (600 * x[:, 0]).sin()  # a thousand cycles, which a long lengthscale takes for noise
    model = Model(x, y, ScaleKernel(MaternKernel(1.5)), None).double()
    assert covary.fit(model).converged
    assert model.likelihood.noise.item() == pytest.approx(0.09, rel=0.1)
