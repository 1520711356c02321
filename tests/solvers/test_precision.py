"""Float32 gives float64's objective to 0.1 nats, and its gradients and predictions, however little noise there is."""

import copy
import math
from unittest import mock

import pytest
import torch
from support import deep_models, oracles
from support.precision import (
    EXACT,
    NOISE,
    VARIATIONAL,
    WHITENED,
    Exact,
    Variational,
    data,
    exact,
    gaussian,
)

from covary import kernels, mlls, variational

pytestmark = pytest.mark.usefixtures("float32")


def fast_cycles(_):
    kernel = kernels.PeriodicKernel()
    kernel.period_length = 1 / 64
    return kernel


NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name == "state_space")) for name in EXACT]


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


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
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
