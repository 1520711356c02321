"""Float32 gives float64's objective to 0.1 nats, and its gradients and predictions, however little noise there is."""

import copy
import math
from unittest import mock

import pytest
import torch
from support import deep_models, oracles

import covary
from covary import kernels, likelihoods, mlls, settings, solvers, variational
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal

NOISE = 1e-5


@pytest.fixture(autouse=True)
def float32(seeded_float64):
    torch.set_default_dtype(torch.float32)


def gaussian(noise=NOISE, tasks=None):
    options = {"noise_constraint": covary.constraints.GreaterThan(0.0)}
    if tasks is None:
        likelihood = likelihoods.GaussianLikelihood(**options)
    else:
        likelihood = likelihoods.MultitaskGaussianLikelihood(tasks, has_task_noise=False, **options)
    likelihood.noise = noise
    return likelihood


def smooth(kind=kernels.RBFKernel, lengthscale=0.15, **options):
    kernel = kernels.ScaleKernel(kind(**options), batch_shape=options.get("batch_shape", ()))
    kernel.base_kernel.lengthscale = lengthscale
    return kernel


def data(count, noise=NOISE):
    x = torch.rand(count, 1)
    return x, torch.sin(6 * x[:, 0]) + noise**0.5 * torch.randn(count)


class Exact(covary.models.ExactGP):
    def __init__(self, x, y, kernel, likelihood, solver=None):
        super().__init__(x, y, likelihood, solver)
        self.kernel = kernel

    def forward(self, x):
        covariance, zeros = self.kernel(x), torch.zeros_like(x[..., 0])
        if self.train_targets.dim() == 1:
            return MultivariateNormal(zeros, covariance)
        if covariance.dim() == 3:
            return MultitaskMultivariateNormal.from_batch_mvn(MultivariateNormal(zeros, covariance))
        return MultitaskMultivariateNormal(zeros.unsqueeze(-1), covariance)


class OwnKernel(kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, diag=False, **params):
        return torch.exp(-0.5 * ((x1 - x2.mT) / self.lengthscale) ** 2)


def sparse(likelihood, kernel=None):
    return kernels.InducingPointKernel(kernel or smooth(), torch.linspace(0, 1, 14), likelihood)


def fast_cycles(_):
    kernel = kernels.PeriodicKernel()
    kernel.period_length = 1 / 64
    return kernel


TWO = {"batch_shape": torch.Size([2])}
EXACT = {  # the kernel from the likelihood, and any tasks and solver
    "rbf": (lambda _: smooth(), {}),
    "sum": (lambda _: smooth(kernels.MaternKernel, 1.0) + smooth(kernels.RQKernel), {}),
    "own_kernel": (lambda _: smooth(OwnKernel), {}),
    "random_features": (lambda _: smooth(kernels.RFFKernel, num_samples=20, num_dims=1), {}),
    "sgpr": (sparse, {}),
    "scaled_sgpr": (lambda likelihood: kernels.ScaleKernel(sparse(likelihood)), {}),
    "sgpr_by_cholesky": (sparse, {"solver": solvers.Cholesky()}),
    "ski": (lambda _: kernels.GridInterpolationKernel(smooth(), 30, grid_bounds=[(-0.2, 1.2)]), {}),
    "vecchia": (lambda _: smooth(), {"solver": solvers.Vecchia(10)}),
    "conjugate_gradients": (lambda _: smooth(), {"solver": solvers.ConjugateGradients()}),
    "tasks": (lambda _: kernels.MultitaskKernel(smooth(), 2), {"tasks": 2}),
    "sgpr_tasks": (lambda likelihood: kernels.MultitaskKernel(sparse(likelihood), 2), {"tasks": 2}),
    "independent_tasks": (lambda _: smooth(**TWO), {"tasks": 2}),
    "state_space": (lambda _: smooth(kernels.MaternKernel, 1.0), {"solver": solvers.StateSpace()}),
}
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name == "state_space")) for name in EXACT]


def exact(name, count=400, noise=NOISE):
    kernel, options = EXACT[name]
    (x, y), likelihood = data(count, noise), gaussian(noise, options.get("tasks"))
    y = torch.stack([y, y + noise**0.5 * torch.randn(count)], -1) if "tasks" in options else y
    return Exact(x, y, kernel(likelihood), likelihood, options.get("solver"))


def evidence(model, objective=mlls.ExactMarginalLogLikelihood):
    value = objective(model.likelihood, model.train())(model(*model.train_inputs), model.train_targets)
    return value * model.train_targets.numel()


def gradient(total, model):
    found = torch.autograd.grad(total, [*model.parameters()], allow_unused=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in found]).double()


def assert_as_in_float64(total_of, model):
    wide = copy.deepcopy(model).double()
    found, expected = total_of(model), total_of(wide)
    assert found.dtype == torch.float32
    assert found.item() == pytest.approx(expected.item(), abs=0.1)
    slope, expected_slope = gradient(found, model), gradient(expected, wide)
    assert (slope - expected_slope).norm() < 0.02 * expected_slope.norm()


def textbook(model):
    x, y = model.train_inputs[0].double(), model.train_targets.double()
    matrix = oracles.kernel_matrix(model.kernel, x, x) + model.likelihood.noise.double() * torch.eye(len(x))
    return -0.5 * (y @ torch.linalg.solve(matrix, y) + matrix.logdet() + len(y) * math.log(2 * math.pi)).item()


@pytest.mark.parametrize(("count", "noise"), [(500, 1.1e-4), (500, 3e-3), (1500, 1.1e-4), (1500, 1e-3)])
def test_the_evidence_is_the_textbook_s_at_any_size(count, noise):
    model = exact("rbf", count, noise)
    model.kernel.base_kernel.lengthscale = 0.5
    with torch.no_grad():
        assert evidence(model).item() == pytest.approx(textbook(model), abs=0.1)
    assert evidence(model).item() == pytest.approx(textbook(model), abs=0.1)


def test_targets_that_the_model_fits_badly_count_too():
    model = exact("rbf", 800, 1e-2)
    model.set_train_data(targets=2 * torch.randn(800))
    assert evidence(model).item() == pytest.approx(textbook(model), abs=0.1)


def test_a_kernel_of_many_periods_counts_too():
    model = Exact(*data(800), fast_cycles(None), gaussian(2e-2))
    model.set_train_data(targets=0.3 * torch.randn(800))
    assert evidence(model).item() == pytest.approx(textbook(model), abs=0.1)


@pytest.mark.parametrize("name", NAMES)
def test_every_solver_gives_the_objective_and_gradient_of_float64(name):
    assert_as_in_float64(evidence, exact(name))


def test_so_does_leave_one_out():
    assert_as_in_float64(lambda model: evidence(model, mlls.LeaveOneOutPseudoLikelihood), exact("rbf", noise=5e-5))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_so_do_transformed_and_traced_densities():
    model = exact("rbf", noise=5e-5).train()

    def density(y):
        return model.likelihood(model(*model.train_inputs)).log_prob(y)

    y, expected = model.train_targets, pytest.approx(textbook(model), abs=0.1)
    assert torch.func.grad_and_value(density)(y)[1].item() == expected
    model.requires_grad_(False)
    assert torch.jit.trace(density, y, check_trace=False)(y).item() == expected


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("noise", [2e-3, NOISE])
def test_every_solver_predicts_as_in_float64(name, noise):
    model, x = exact(name, noise=noise).eval(), torch.linspace(0, 1, 30).unsqueeze(-1)
    with torch.no_grad():
        found, expected = model(x), copy.deepcopy(model).double()(x.double())
    assert found.mean.dtype == found.variance.dtype == torch.float32
    # A user's kernel, and the features of inducing points, keep the rounding of float32 in the prior's units.
    in_mean, in_variance = 3e-4 * (name == "own_kernel"), 4e-7 * ("sgpr" in name or name == "own_kernel")
    assert ((found.mean - expected.mean).abs() < 0.1 * expected.stddev + in_mean).all()
    assert ((found.variance - expected.variance).abs() < 0.06 * expected.variance + in_variance).all()


def test_the_variance_of_the_function_stays_right_as_points_are_added():
    model, x = exact("rbf", 1500, 1.5e-4).eval(), torch.linspace(0, 1, 30).unsqueeze(-1)
    model.kernel.base_kernel.lengthscale = 2.0
    model.set_train_data(targets=0.5 * model.train_inputs[0][:, 0])
    with torch.no_grad():
        expected = copy.deepcopy(model).double()(x.double()).variance
        torch.testing.assert_close(model(x).variance.double(), expected, rtol=0.05, atol=0)


# Variational objectives.


class Variational(covary.models.ApproximateGP):
    def __init__(self, kind, likelihood, batch=(), wrap=lambda strategy: strategy):
        q = variational.CholeskyVariationalDistribution(16, torch.Size(batch))
        super().__init__(wrap(kind(self, torch.linspace(0, 1, 16), q, jitter_val=1e-6)))
        self.kernel, self.likelihood = smooth(), likelihood

    def forward(self, x):
        return MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))


class Rescaled(Variational):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs) * 0.999 + 1e-4


def independent(strategy):
    return variational.IndependentMultitaskVariationalStrategy(strategy, 2)


def mixed(strategy):
    wrapped = variational.LMCVariationalStrategy(strategy, 2, 2, jitter_val=1e-6)
    wrapped.lmc_coefficients.data.copy_(torch.tensor([[0.7, 0.4], [0.3, 0.6]]))
    return wrapped


def student():
    likelihood = likelihoods.StudentTLikelihood()
    likelihood.noise = NOISE
    return likelihood


WHITENED = variational.VariationalStrategy
VARIATIONAL = {
    "whitened": lambda: Variational(WHITENED, gaussian()),
    "unwhitened": lambda: Variational(variational.UnwhitenedVariationalStrategy, gaussian()),
    "decoupled": lambda: Variational(variational.BatchDecoupledVariationalStrategy, gaussian()),
    "independent": lambda: Variational(WHITENED, gaussian(tasks=2), [2], independent),
    "lmc": lambda: Variational(WHITENED, gaussian(tasks=2), [2], mixed),
    "student": lambda: Variational(WHITENED, student()),
    "rescaled": lambda: Rescaled(WHITENED, gaussian()),
}


def trained(name, count=1000):
    """With q(u) at the optimum of Titsias (2009)."""
    model, (x, y) = VARIATIONAL[name](), data(count)
    model(x[:2])
    with torch.no_grad():
        z = torch.linspace(0, 1, 16).double().unsqueeze(-1)
        factor = torch.linalg.cholesky(oracles.kernel_matrix(model.kernel, z, z) + 1e-6 * torch.eye(16))
        basis = torch.linalg.solve(factor, oracles.kernel_matrix(model.kernel, z, x.double()))
        covariance = torch.linalg.inv(torch.eye(16) + basis @ basis.mT / NOISE)
        mean, root = covariance @ basis @ y.double() / NOISE, torch.linalg.cholesky(covariance)
        (q,) = (part for part in model.modules() if isinstance(part, variational.CholeskyVariationalDistribution))
        q.variational_mean.copy_(factor @ mean if name == "unwhitened" else mean)
        q.chol_variational_covar.copy_(factor @ root if name == "unwhitened" else root)
    return model, x, torch.stack([y, y], -1) if name in ("independent", "lmc") else y


def bound(model, x, y, objective=mlls.VariationalELBO):
    dtype = next(model.parameters()).dtype
    return objective(model.likelihood, model, len(x))(model(x.to(dtype)), y.to(dtype)) * len(x)


@pytest.mark.parametrize("name", VARIATIONAL)
@pytest.mark.parametrize("objective", [mlls.VariationalELBO, mlls.PredictiveLogLikelihood])
def test_every_strategy_gives_the_bound_and_gradient_of_float64(name, objective):
    model, x, y = trained(name)
    assert_as_in_float64(lambda model: bound(model, x, y, objective), model)


def test_so_it_does_in_eval_mode():
    model, x, y = trained("whitened")
    model.variational_strategy.jitter_val = 1e-6
    expected = bound(copy.deepcopy(model).double(), x, y).item()
    with torch.no_grad():
        assert bound(model.eval(), x, y).item() == pytest.approx(expected, abs=0.1)


def test_a_deep_gp_s_last_layer_counts_too():
    model, x = deep_models.deep(dspp=True, width=1, hidden=(), inducing=12), torch.rand(1000, 1)
    strategy, model.likelihood = model.last.variational_strategy, gaussian(1e-4)
    strategy.jitter_val, strategy.inducing_points.data = 1e-5, torch.linspace(0, 1, 12).unsqueeze(-1)
    model(x[:2])
    strategy._variational_distribution.chol_variational_covar.data.mul_(1e-3)
    y = model(x).mean[0].detach() + 1e-2 * torch.randn(1000)
    found, expected = (
        deep_models.objective(m, 1000)(m(x.to(dtype)), y.to(dtype)).item() * 1000
        for m, dtype in ((model, torch.float32), (copy.deepcopy(model).double(), torch.float64))
    )
    assert found == pytest.approx(expected, abs=0.02)


def test_computing_again_leaves_running_statistics_and_random_numbers_alone():
    class Normalized(Variational):
        def forward(self, x):
            return super().forward(self.norm(x + 1e-3 * torch.randn_like(x)))

    model, (x, y) = Normalized(WHITENED, gaussian()), data(200)
    model.norm = torch.nn.BatchNorm1d(1)
    output = model(x)
    statistics, state = copy.deepcopy(model.norm.state_dict()), torch.get_rng_state()
    mlls.VariationalELBO(model.likelihood, model, 200)(output, y).backward()
    torch.testing.assert_close(model.norm.state_dict(), statistics, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["small", "dense", "sgpr", "variational"])
def test_a_well_conditioned_problem_is_computed_once_and_in_float32(name):
    count = 200 if name == "small" else 1000
    if name == "variational":
        model, (x, y) = Variational(WHITENED, gaussian(0.05)), data(count, 0.05)
        model.variational_strategy.jitter_val = 1e-4
    else:
        model = exact("sgpr" if name == "sgpr" else "rbf", count, 0.05)
    next(part for part in model.modules() if isinstance(part, kernels.RBFKernel)).lengthscale = 0.07
    wide = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
                wide.append(result.numel())
            return result

    with Watch(), mock.patch.object(model, "forward", wraps=model.forward) as forward:
        total = bound(model, x, y) if name == "variational" else evidence(model)
    assert total.isfinite()
    assert forward.call_count == 1
    assert max(wide, default=0) < 2 * count


# Floors and jitter follow the units.


@pytest.mark.parametrize("name", ["rbf", "sgpr", "ski", "tasks", "vecchia", "random_features"])
@pytest.mark.parametrize(("dtype", "unit"), [(torch.float32, 2.0**-14), (torch.float64, 2.0**-30)])
def test_a_predicted_deviation_is_in_the_targets_units(name, dtype, unit):
    model, x = exact(name, 60, 1e-3).to(dtype).eval(), torch.rand(5, 1, dtype=dtype)
    small = copy.deepcopy(model)
    small.set_train_data(targets=unit * model.train_targets)
    scale = next(part for part in small.modules() if isinstance(part, kernels.ScaleKernel))
    scale.outputscale, small.likelihood.noise = unit**2 * scale.outputscale, unit**2 * small.likelihood.noise
    with torch.no_grad():
        torch.testing.assert_close(small(x).stddev / unit, model(x).stddev, rtol=0.02, atol=0)
        torch.testing.assert_close((model(x) * unit).stddev / unit, model(x).stddev)


def test_a_fit_to_small_targets_is_surer_than_the_noise():
    x, y = data(100, 4e-4)
    likelihood = likelihoods.GaussianLikelihood(noise_constraint=covary.constraints.GreaterThan(1e-14))
    covary.fit(model := Exact(x, 1e-3 * y, kernels.ScaleKernel(kernels.RBFKernel()), likelihood))
    assert 1e-6 < model(torch.tensor([[0.5]])).stddev.item() < 2e-5


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_the_floor_is_a_share_of_the_prior_variance_unless_it_is_set(scale):
    x, kernel = torch.linspace(0, 1, 5).double(), smooth().double()
    kernel.outputscale = scale
    model = Exact(x, torch.zeros_like(x), kernel, gaussian(1e-14 * scale).double()).eval()
    torch.testing.assert_close(model(x + 1e-12).variance / scale, torch.full_like(x, 1e-10), rtol=1e-4, atol=0)
    with settings.min_variance(double_value=0.5 * scale):
        assert model(x + 1e-12).variance.tolist() == [0.5 * scale] * 5


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_jitter_is_a_share_of_the_diagonal_unless_it_is_set(scale):
    singular = MultivariateNormal(torch.zeros(3).double(), torch.full((3, 3), scale * 2.0**-2).double() * 4)
    with pytest.warns(covary.errors.NumericalWarning, match="jitter"):
        assert singular.scale_tril[1, 1].item() ** 2 / scale == pytest.approx(2e-8, rel=1e-3)
    with settings.cholesky_jitter(double_value=1e-3 * scale), pytest.warns(covary.errors.NumericalWarning):
        assert singular.scale_tril[1, 1].item() ** 2 / scale == pytest.approx(2e-3, rel=1e-2)


@pytest.mark.filterwarnings("ignore::covary.errors.NumericalWarning")
def test_samples_of_small_targets_have_the_predicted_spread():
    model = exact("rbf", 100, 1e-2)
    model.set_train_data(targets=1e-4 * model.train_targets)
    model.kernel.outputscale, model.likelihood.noise = 1e-8, 1e-10
    with torch.no_grad():
        prediction = model.eval()(torch.linspace(0, 1, 60))
        torch.testing.assert_close(prediction.sample((2000,)).std(0), prediction.stddev, rtol=0.1, atol=0)


@pytest.mark.parametrize("name", ["whitened", "unwhitened", "lmc"])
def test_the_floor_leaves_a_selection_of_a_variational_prediction_alone(name):
    model, rows = VARIATIONAL[name]().double().eval(), torch.tensor([3, 0, 2])
    with torch.no_grad():
        prediction = model(torch.rand(5, 1).double())
        torch.testing.assert_close(prediction[rows].variance, prediction.variance[rows])
