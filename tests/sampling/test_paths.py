"""Whole functions drawn from a posterior."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import covary
from covary import kernels as K
from covary import variational as V
from covary.distributions import MultivariateNormal
from covary.errors import NanError, ShapeError
from covary.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood

slow = pytest.mark.slow


def data(n=12, batch=()):
    x = torch.rand(*batch, n, 2)
    return x, torch.sin(4 * x).sum(-1) + 0.1 * torch.randn(*batch, n)


def near_and_far(x):
    return torch.cat([x.reshape(-1, 2)[:1], torch.rand(3, 2), torch.tensor([[1.4, -0.3], [9.0, 7.0], [9.2, 7.1]])])


def shaken(module):
    for parameter in module.parameters():
        parameter.data += 0.4 * torch.randn_like(parameter)
    return module


class Exact(covary.models.ExactGP):
    def __init__(self, x, y, kernel=None, likelihood=None, solver=None, net=None):
        super().__init__(x, y, likelihood or GaussianLikelihood().initialize(noise=0.05), solver)
        self.mean, self.kernel = covary.means.LinearMean(2), kernel or K.ScaleKernel(K.MaternKernel())
        self.net = net or torch.nn.Identity()

    def forward(self, x):
        return MultivariateNormal(self.mean(x), self.kernel(self.net(x)))


class Sparse(covary.models.ApproximateGP):
    def __init__(self, z, strategy=V.VariationalStrategy, q=V.CholeskyVariationalDistribution, tasks=None):
        batch = torch.Size([2] if tasks else [])
        inner = strategy(self, z, q(len(z), batch_shape=batch), jitter_val=1e-4)
        super().__init__(tasks(inner) if tasks else inner)
        self.mean, self.kernel = covary.means.ConstantMean(), K.ScaleKernel(K.MaternKernel(1.5, batch_shape=batch))
        self(z)
        shaken(self).eval()

    def forward(self, x):
        return MultivariateNormal(self.mean(x), self.kernel(x))


class InUnits(Exact):
    def __call__(self, x):
        return super().__call__(x / 2) * 3 + 10


def network():
    return torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3))


def dense_posterior(model, z, noise):
    """By the textbook's formula, from the joint prior of the observed rows and the test points."""
    seen = ~model.train_targets.isnan()
    x, y, n = model.train_inputs[0][seen], model.train_targets[seen], int(seen.sum())
    prior = model.forward(torch.cat([x, z]))
    mean, k = prior.mean.double(), prior.covariance_matrix.double()
    gain = torch.linalg.solve(k[:n, :n] + torch.diag(noise.expand(len(seen))[seen]), k[:n, n:]).T
    return mean[n:] + gain @ (y - mean[:n]), k[n:, n:] - gain @ k[:n, n:]


def assert_moments(values, mean, covariance):
    """The mean and every product of two errors are within five standard errors, and those are small."""
    errors = values.double() - mean.detach()
    for found, expected in ((errors, 0), (errors.unsqueeze(-1) * errors.unsqueeze(-2), covariance.detach())):
        assert ((found.mean(0) - expected).abs() < 5 * found.std(0) / math.sqrt(len(values))).all()
    torch.testing.assert_close(errors.square().mean(0), covariance.diagonal(0, -2, -1).double(), rtol=0.3, atol=0)


def drawn(model, count=3000):
    # So few frequencies would be far off, if the paths shared them.
    return covary.sample_paths(model, count, frequencies=24)


KERNELS = {
    "rbf": lambda: K.RBFKernel(ard_num_dims=2),
    **{f"matern {nu}": lambda nu=nu: K.ScaleKernel(K.MaternKernel(nu, ard_num_dims=2)) for nu in (0.5, 1.5, 2.5)},
    "rq": K.RQKernel,
    "periodic": lambda: K.PeriodicKernel(ard_num_dims=2),
    "cosines": lambda: K.CosineKernel(active_dims=[0]) * K.CosineKernel(active_dims=[1]),
    "spectral mixture": lambda: K.SpectralMixtureKernel(3, ard_num_dims=2),
    "linear": lambda: K.LinearKernel(ard_num_dims=2),
    "constant": K.ConstantKernel,
    "sum": lambda: K.ScaleKernel(K.RBFKernel(active_dims=[1]) + K.LinearKernel(active_dims=[0])) + K.ConstantKernel(),
    "product": lambda: (K.RQKernel() + K.ConstantKernel()) * K.PeriodicKernel(active_dims=[0]) * K.MaternKernel(),
    "growing": lambda: K.LinearKernel(active_dims=[0]) * (K.RBFKernel() + K.LinearKernel()),
}


@pytest.mark.parametrize("name", KERNELS)
def test_paths_have_the_dense_posterior_s_moments_near_and_far(name):
    x, y = data()
    model, z = Exact(x, y, shaken(KERNELS[name]())), near_and_far(x)
    assert_moments(drawn(model)(z), *dense_posterior(model, z, model.likelihood.noise))


@slow
@settings(max_examples=15)
@given(st.lists(st.sampled_from(sorted(KERNELS)), min_size=3, max_size=3), st.integers(0, 1000))
def test_so_do_those_of_any_sum_and_product(names, seed):
    torch.manual_seed(seed)
    (x, y), (a, b, c) = data(), (shaken(KERNELS[name]()) for name in names)
    model, z = Exact(x, y, a + b * c, GaussianLikelihood()), near_and_far(x)
    assert_moments(drawn(model, 8000)(z), *dense_posterior(model, z, model.likelihood.noise))


@pytest.mark.parametrize("solver", ["Cholesky", "ConjugateGradients", "Vecchia"])
@pytest.mark.parametrize("large", [False, True])
def test_paths_are_exact_under_any_solver_with_known_noise_and_missing_targets(solver, large, set_sizes):
    (x, y), noise = data(), 0.02 + 0.2 * torch.rand(12)
    y[3] = noise[3] = math.nan
    if large:
        set_sizes(MAX_DENSE_ENTRIES=100)
    with covary.settings.observation_nan_policy("mask"):
        model = Exact(x, y, None, FixedNoiseGaussianLikelihood(noise), getattr(covary.solvers, solver)())
        paths, z = drawn(model, 1000), near_and_far(x)
    assert_moments(paths(z), *dense_posterior(model, z, noise))


def test_a_deep_kernel_has_paths_in_either_dtype(default_dtype):
    x, y = data()
    model, z = Exact(x, y, net=network()), near_and_far(x)
    values = drawn(model)(z)
    assert values.dtype == default_dtype and not values.requires_grad
    assert_moments(values, *dense_posterior(model, z, model.likelihood.noise))


@pytest.mark.parametrize("part", ["data", "kernel", "targets"])
def test_the_members_of_a_batch_have_independent_paths(part):
    x, y = data(batch=() if part == "kernel" else (2,))
    kernel = shaken(K.ScaleKernel(K.RBFKernel(batch_shape=[2] if part == "kernel" else [])))
    model, z = Exact(x[0] if part == "targets" else x, y, kernel).eval(), near_and_far(x)
    values, posterior = drawn(model)(z), model(z)
    assert values.shape == (3000, 2, 7)
    joint = torch.block_diag(*posterior.covariance_matrix.expand(2, 7, 7))
    assert_moments(values.flatten(1), posterior.mean.flatten(), joint)


VARIATIONAL = {
    "whitened": {},
    "unwhitened": {"strategy": V.UnwhitenedVariationalStrategy},
    "ciq": {"strategy": V.CiqVariationalStrategy},
    "mean field": {"q": V.MeanFieldVariationalDistribution},
    "delta": {"q": V.DeltaVariationalDistribution},
    "independent tasks": {"tasks": lambda inner: V.IndependentMultitaskVariationalStrategy(inner, 2)},
    "mixed tasks": {"tasks": lambda inner: V.LMCVariationalStrategy(inner, 3, 2)},
}


@pytest.mark.parametrize("name", VARIATIONAL)
def test_a_variational_model_s_paths_have_the_moments_of_q(name):
    x, _ = data(6)
    model, z = Sparse(x, **VARIATIONAL[name]), near_and_far(x)
    values, q = drawn(model)(z), model(z).as_interleaved()
    assert values.shape == (3000, *q.mean.shape)
    assert_moments(values.flatten(1), q.mean.flatten(), q.covariance_matrix)


def test_an_overridden_call_a_wrapper_and_a_list_are_honored():
    class Wrapper(torch.nn.Module):
        def __init__(self, gp):
            super().__init__()
            self.gp = gp

        def forward(self, x):
            return self.gp(x[..., :2] + x[..., 2:])

    (x, y), z = data(), torch.rand(5, 2)
    plain, scaled = Exact(x, y), InUnits(x, y)
    scaled.load_state_dict(plain.state_dict())
    paths = covary.sample_paths(plain, 3)
    torch.testing.assert_close(covary.sample_paths(scaled, 3)(z), 3 * paths(z / 2) + 10)
    wrapped = covary.sample_paths(Wrapper(plain), 3, example=torch.rand(4, 3))
    torch.testing.assert_close(wrapped(torch.cat([z, z[:, :1]], 1)), paths(z + z[:, :1]))
    both = covary.sample_paths(covary.models.IndependentModelList(plain, scaled), 3)(z)
    assert both.shape == (3, 5, 2)
    torch.testing.assert_close(both[..., 0], paths(z))


@pytest.mark.parametrize("nu", [1.5, 2.5])
def test_a_typical_path_is_as_uncertain_as_the_posterior_among_dense_data(nu):
    x = torch.linspace(0, 1, 150).unsqueeze(-1).expand(-1, 2)
    likelihood = GaussianLikelihood(noise_constraint=covary.constraints.Positive()).initialize(noise=1e-8)
    model, z = Exact(x, x[:, 0].sin(), K.MaternKernel(nu).initialize(lengthscale=0.3), likelihood), x[:-1] + 0.5 / 149
    mean, covariance = dense_posterior(model, z, likelihood.noise)
    spread = ((covary.sample_paths(model, 15)(z) - mean).square() / covariance.diagonal()).mean(1)
    assert 0.7 < spread.median() < 1.3


@pytest.mark.parametrize("kind", ["exact", "variational"])
def test_a_path_is_one_function_whatever_becomes_of_the_model(kind, set_sizes):
    x, y = data()
    model, z = (
        Exact(x, y, KERNELS["sum"](), net=torch.nn.Linear(2, 2)) if kind == "exact" else Sparse(x),
        torch.rand(30, 2),
    )
    state, weights, mode = torch.get_rng_state(), copy.deepcopy(model.state_dict()), model.training
    paths = covary.sample_paths(model, 4, seed=7)
    values = paths(z)
    assert values.shape == (4, 30) and torch.equal(state, torch.get_rng_state()) and model.training == mode
    torch.testing.assert_close(model.state_dict(), weights)
    assert torch.equal(covary.sample_paths(model, 4, seed=7)(z), values)
    assert not torch.allclose(covary.sample_paths(model, 4, seed=8)(z), values)
    shaken(model), x.zero_(), y.zero_()
    assert torch.equal(paths.train()(z), values) and torch.equal(pickle.loads(pickle.dumps(paths))(z), values)
    assert paths(z[:0]).shape == (4, 0)
    set_sizes(CPU_TILE_ENTRIES=1, ROW_BLOCK_ENTRIES=1, MIN_BLOCK_ROWS=7)
    torch.testing.assert_close(torch.cat([paths(part) for part in z.split([1, 20, 9])], 1), values)
    torch.testing.assert_close(paths(z.view(3, 10, 2)), values.view(4, 3, 10))
    torch.testing.assert_close(paths.float()(z.float()), values.float(), rtol=0, atol=2e-3)


def test_without_a_seed_torch_s_generator_decides():
    model, z, found = Exact(*data()), torch.rand(3, 2), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        found.append(covary.sample_paths(model, 2, seed=None)(z))
    assert torch.equal(found[0], found[1]) and not torch.equal(found[0], found[2])


def test_paths_have_first_and_second_derivatives_across_blocks(set_sizes):
    set_sizes(CPU_TILE_ENTRIES=1)
    paths = covary.sample_paths(Exact(*data(), KERNELS["sum"](), net=network()), 2, frequencies=8)
    z = torch.rand(6, 2, requires_grad=True)
    assert torch.autograd.gradcheck(paths, z, fast_mode=True) and torch.autograd.gradgradcheck(paths, z, fast_mode=True)


class Sharper(K.RBFKernel):
    def forward(self, x1, x2, **params):
        return super().forward(x1, x2, **params) ** 2


class Stretched(K.MaternKernel):
    def covar_dist(self, x1, x2, **params):
        return 2 * super().covar_dist(x1, x2, **params)


class Cauchy(K.StationaryKernel):
    profile = staticmethod(lambda r2: 1 / (1 + r2))


REFUSED = {
    "Sharper": Sharper,
    "Stretched": Stretched,
    "Cauchy": Cauchy,
    "PolynomialKernel": lambda: K.PolynomialKernel(2),
    "PiecewisePolynomialKernel": K.PiecewisePolynomialKernel,
    "CosineKernel": K.CosineKernel,
    "InducingPointKernel": lambda: K.InducingPointKernel(K.RBFKernel(), torch.rand(4, 2), GaussianLikelihood()),
    "GridInterpolationKernel": lambda: K.GridInterpolationKernel(K.RBFKernel(), 8, 2),
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_kernels_are_refused_by_name(name):
    with pytest.raises(NotImplementedError, match=f"drawn for {name}"):
        covary.sample_paths(Exact(*data(), K.RBFKernel() + K.ScaleKernel(REFUSED[name]())), 2)


def test_models_whose_paths_would_be_wrong_are_refused():
    class Noisy(Exact):
        def __call__(self, x):
            return self.likelihood(super().__call__(x))

    class Flattening(Exact):
        def __call__(self, x):
            return super().__call__(x).mean.flatten()

    class Centering(torch.nn.Module):
        def forward(self, x):
            return x - x.mean(-2, keepdim=True)

    x, y = data()
    cases = {
        "add noise": Noisy(x, y),
        "first batch dimension": Flattening(x, y),
        "rows influence": Exact(x, y, net=Centering()),
        "BatchDecoupledVariationalStrategy": Sparse(x, V.BatchDecoupledVariationalStrategy),
        "NNVariationalStrategy": Sparse(x, partial(V.NNVariationalStrategy, k=3), V.MeanFieldVariationalDistribution),
    }
    for words, model in cases.items():
        with pytest.raises(NotImplementedError, match=words):
            covary.sample_paths(model, 2)


def test_bad_arguments_are_named():
    model = Exact(*data())
    for name, value in (("count", 0), ("count", 2.0), ("count", True), ("seed", -1), ("frequencies", 0)):
        with pytest.raises(ValueError, match=name):
            covary.sample_paths(model, **{"count": 2, name: value})
    with pytest.raises(ValueError, match="no training data"):
        covary.sample_paths(Exact(None, None), 2)
    paths = covary.sample_paths(model, 2)
    with pytest.raises(ShapeError, match="2 feature"):
        paths(torch.rand(4, 3))
    with pytest.raises(NanError):
        paths(torch.full((1, 2), math.nan))
    for name, value in (("covariance", True), ("rank", 3), ("likelihood", model.likelihood)):
        with pytest.raises(ValueError, match=name):
            covary.freeze(paths, **{name: value})


SHIPPED = {
    "exact": lambda x, y: Exact(x, y, KERNELS["sum"](), net=torch.nn.Linear(2, 2)),
    "in units": InUnits,
    "variational": lambda x, y: Sparse(x),
    "tasks": lambda x, y: Sparse(x, **VARIATIONAL["mixed tasks"]),
}


@pytest.mark.parametrize("name", SHIPPED)
def test_frozen_paths_give_the_same_values_and_each_path_s_gradient(name):
    paths, z = covary.sample_paths(SHIPPED[name](*data()), 3, frequencies=16), torch.rand(5, 2)
    torch.testing.assert_close(covary.freeze(paths)(z), paths(z))
    frozen = covary.freeze(paths, gradients=True)
    assert frozen.output_names == ["paths", "paths_gradient"]
    torch.testing.assert_close(frozen(z), (paths(z), torch.autograd.functional.jacobian(paths, z).sum(-2)))


def test_a_file_gives_the_paths_and_its_report_names_the_training_data(tmp_path, default_dtype):
    paths, z = covary.sample_paths(SHIPPED["exact"](*data()), 3, frequencies=16), torch.rand(9, 2)
    report = covary.export(paths, tmp_path / "paths.pt")
    assert "12 rows" in report.training_data and list(report.errors) == ["paths"]
    torch.testing.assert_close(torch.jit.load(report.path)(z), paths(z), rtol=0, atol=1e-4)


@pytest.mark.parametrize("learned", [True, False])
def test_a_variational_file_holds_no_data_but_inducing_points_that_are_rows(tmp_path, learned):
    model = Sparse(data()[0])
    model.variational_strategy.inducing_points.requires_grad_(learned)
    report = covary.export(covary.sample_paths(model, 2, frequencies=8), tmp_path / "paths.pt")
    assert ("inducing points" in report.training_data) != learned


@slow
@pytest.mark.parametrize("name", SHIPPED)
def test_onnx_runtime_gives_the_paths_at_any_number_of_points(tmp_path, name):
    runtime = pytest.importorskip("onnxruntime")
    paths = covary.sample_paths(SHIPPED[name](*data()), 3)
    session = runtime.InferenceSession(covary.export(paths, tmp_path / "paths.onnx").path)
    for z in (torch.rand(count, 2) for count in (0, 1, 3000)):
        torch.testing.assert_close(torch.from_numpy(session.run(["paths"], {"x": z.numpy()})[0]), paths(z))


@slow
@pytest.mark.parametrize("ending", ["onnx", "pt2", "c"])
@pytest.mark.parametrize("gradients", [False, True])
def test_paths_reach_every_format(tmp_path, ending, gradients, float32):
    paths = covary.sample_paths(Exact(*data()), 2, frequencies=32)
    report = covary.export(paths, tmp_path / f"paths.{ending}", gradients=gradients)
    assert list(report.errors) == ["paths", "paths_gradient"][: 1 + gradients] and report.max_error < 1e-2


@slow
def test_casadi_differentiates_paths(tmp_path):
    casadi, x = pytest.importorskip("casadi", minversion="3.8"), torch.rand(10, 2)
    paths, point = covary.sample_paths(Exact(x[1:], x[1:].sum(-1)), 3, frequencies=16), x[:1]
    file = casadi.GraphBuilder(str(covary.export(paths, tmp_path / "gp.onnx", rows=1).path))
    symbol, function = casadi.MX.sym("x", 1, 2), file.create("gp", {"symbolic": True})
    slopes = casadi.Function("slopes", [symbol], [casadi.jacobian(function(symbol), symbol)])(point.numpy())
    torch.testing.assert_close(torch.tensor(slopes.full()), torch.autograd.functional.jacobian(paths, point).view(3, 2))


@slow
def test_a_long_series_with_flat_inputs_has_paths():
    class Series(covary.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, GaussianLikelihood())
            self.kernel = K.MaternKernel(1.5)

        def forward(self, x):
            return MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))

    x, z = 1e9 + torch.linspace(0, 50, 1200), 1e9 + torch.tensor([3.0, 3.3, 51.0, 99.0])
    model = Series(x, x.sin())
    values = covary.sample_paths(model, 600, frequencies=16)(z)
    assert_moments(values, *dense_posterior(model, z.unsqueeze(-1), model.likelihood.noise))


def test_a_gp_that_gives_the_noise_or_the_mean_is_not_drawn_from():
    class OnTop(Exact):
        def forward(self, x):
            return MultivariateNormal(self.inner(x).mean, self.kernel(x))

    x, y = data()
    noise = covary.likelihoods.HeteroskedasticNoise(Exact(x, -y).eval())
    model, z = OnTop(x, y, likelihood=covary.likelihoods._GaussianLikelihoodBase(noise)), near_and_far(x)
    model.inner = Exact(*data())
    posterior = model.eval()(z)
    assert_moments(drawn(model)(z), posterior.mean, posterior.covariance_matrix)
