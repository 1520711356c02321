"""Vecchia's approximation, against its textbook definition and the dense solver."""

import copy
import math
import pickle

import numpy as np
import pytest
import scipy.spatial
import torch
from support.oracles import close
from support.second_device import DEVICE, second_device

import covary
from covary import kernels, likelihoods
from covary.distributions import MultivariateNormal
from covary.errors import ExportError, NanError, NotPSDError, NumericalWarning
from covary.linalg import NeighborIndex
from covary.solvers import Cholesky, StateSpace, Vecchia
from covary.solvers.vecchia.metric import Metric
from covary.solvers.vecchia.ordering import coarse_to_fine, untied
from covary.testing import check_solver


class Model(covary.models.ExactGP):
    def __init__(self, x, y, kernel, solver, likelihood=None):
        super().__init__(x, y, likelihood or likelihoods.GaussianLikelihood(), solver=solver)
        self.mean_module, self.covar_module = covary.means.ConstantMean(), kernel

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


class Own(kernels.Kernel):
    has_lengthscale = True

    def forward(self, a, b, **params):
        return 1 / (1 + ((a.unsqueeze(-2) - b.unsqueeze(-3)) / self.lengthscale).square().sum(-1))


def data(n=40, d=2):
    x = torch.rand(n, d, generator=torch.Generator().manual_seed(n))
    return x, torch.sin(5 * x[:, 0]) + 0.1 * torch.randn(n, generator=torch.Generator().manual_seed(1))


def matern(**options):
    return kernels.ScaleKernel(kernels.MaternKernel(1.5, **options))


def log_density(model):
    return model.likelihood(model.train()(*model.train_inputs)).log_prob(model.train_targets)


FAMILIES = {
    "ard": lambda x, y, s: Model(x, y, matern(ard_num_dims=2).initialize(**{"base_kernel.lengthscale": [0.2, 1.0]}), s),
    "sum": lambda x, y, s: Model(x, y, matern(active_dims=[0]) * kernels.PeriodicKernel() + kernels.LinearKernel(), s),
    "own": lambda x, y, s: Model(x, y, kernels.ScaleKernel(Own(ard_num_dims=2)), s),
    "known noise": lambda x, y, s: Model(x, y, matern(), s, likelihoods.FixedNoiseGaussianLikelihood(0.1 + x[:, 0])),
    "batch": lambda x, y, s: Model(x, y, matern(batch_shape=[2]).initialize(outputscale=[1.0, 3.0]), s),
    "batch of data": lambda x, y, s: Model(torch.stack([x, x * x]), torch.stack([y, -y]), matern(), s),
    "repeated": lambda x, y, s: Model((3 * x).round(), y, matern(), s),
    "missing": lambda x, y, s: Model(x, y.masked_fill(x[:, 1] < 0.2, math.nan), matern(), s),
}


@pytest.fixture(autouse=True)
def masked_and_in_blocks(set_sizes):
    set_sizes(VECCHIA_CPU_ENTRIES=2**11)
    with covary.settings.observation_nan_policy("mask"):
        yield


@pytest.fixture(params=["compiled", "torch"])
def either_path(request, set_sizes):
    if request.param == "torch":
        set_sizes(VECCHIA_COMPILED_POINTS=0)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sweep
def test_with_all_neighbours_it_is_the_dense_solver(family):
    def results(solver):
        model, found = FAMILIES[family](*data(), solver), []
        value = log_density(model).sum()
        found += [value, *torch.autograd.grad(value, list(model.parameters()))]
        for shape in ((7, 2), (3, 1, 5, 2), (2, 1, 2)):
            x = torch.rand(shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
            each = model.eval()(x)
            found += [each.mean, each.variance, each.covariance_matrix]
            found += torch.autograd.grad((each.mean + each.variance).sum() + each.covariance_matrix.sum(), x)
        return found

    for ours, dense in zip(results(Vecchia(40)), results(Cholesky()), strict=True):
        close(ours, dense, 1e-8)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("family", ["ard", "sum", "own", "known noise", "repeated"])
def test_the_density_and_its_gradient_are_those_of_the_product_of_conditionals(family):
    x, y = data()
    model = FAMILIES[family](x.requires_grad_(family == "ard"), y, Vecchia(4))
    value, plan = log_density(model), model.solver._plans[()].sets
    observed = model.likelihood(model(*model.train_inputs))

    def joint(index):
        return torch.distributions.MultivariateNormal(
            observed.mean[index], observed.covariance_matrix[index][:, index]
        ).log_prob(y[index])

    expected = joint(plan.first) + sum(joint(block.long()) - joint(block[:-1].long()) for block in plan.blocks)
    learned = [*model.parameters(), *([x] if x.requires_grad else [])]
    close(value, expected, 1e-10)
    for found, wanted in zip(*(torch.autograd.grad(v, learned) for v in (value, expected)), strict=True):
        close(found, wanted, 1e-8)
    seen = set(plan.first.tolist())
    for *neighbours, point in plan.blocks.tolist():
        assert seen.issuperset(neighbours) and point not in seen
        seen.add(point)
    assert len(seen) == len(y)


def test_second_derivatives_and_traces_are_never_the_dense_solver_s():
    model = FAMILIES["ard"](*data(), Vecchia(2))
    raw, expected = model.covar_module.raw_outputscale, log_density(model)

    def slope(graph=False):
        return torch.autograd.grad(log_density(model), raw, create_graph=graph)[0]

    first = slope()
    close(slope(True), first, 1e-9)
    second = torch.autograd.grad(slope(True), raw)[0]
    raw.data += 1e-6
    close(second, (slope() - first) / 1e-6, 1e-4)
    raw.data -= 1e-6
    traced = torch.jit.trace(
        lambda y: model.likelihood(model(*model.train_inputs)).log_prob(y), model.requires_grad_(False).train_targets
    )
    close(traced(model.train_targets), expected, 1e-10)


@pytest.mark.parametrize("d", [1, 3, 20])
def test_the_neighbours_are_the_nearest_earlier_points(d):
    points, rows = torch.rand(300, d), torch.arange(5, 300)
    distances = scipy.spatial.distance.cdist(points, points) + np.triu(np.full((300, 300), np.inf))
    assert np.array_equal(NeighborIndex(points).earlier(rows, 5), distances.argsort(-1)[5:, :5])


def test_the_order_covers_the_space_early():
    points = torch.rand(3000, 2)
    order = coarse_to_fine(points)
    assert torch.equal(order.sort().values, torch.arange(3000))
    closest, by_chance = (torch.pdist(first).min() for first in (points[order[:64]], points[:64]))
    assert closest > 3 * by_chance and torch.cdist(points, points[order[:64]]).amin(-1).max() < 2**0.5 / 8
    assert len(coarse_to_fine(torch.zeros(50, 3)).unique()) == 50


@pytest.mark.parametrize("kind", [kernels.RBFKernel, Own])
def test_neighbours_are_near_in_lengthscales(kind):
    kernel = kind(ard_num_dims=3).initialize(lengthscale=[0.5, 2.0, 1e6])
    metric = Metric.of(kernel(torch.rand(200, 3)) + kernels.LinearKernel()(torch.rand(200, 3)))
    assert metric == ((0, 1), (1.0, 0.25))


def test_a_prediction_is_kriging_from_the_nearest_and_its_covariance_is_that_of_the_errors():
    (x, y), test = data(60), torch.rand(6, 2)
    model = Model(x, y, matern(), Vecchia(3, 8)).eval()
    noisy = model.covar_module(x).to_dense() + model.likelihood.noise * torch.eye(60)
    cross, weights = model.covar_module(test, x).to_dense(), torch.zeros(6, 60)
    for i, near in enumerate(torch.cdist(test, x).argsort(-1)[:, :8]):
        weights[i, near] = torch.linalg.solve(noisy[near][:, near], cross[i, near]).detach()
    errors = model.covar_module(test).to_dense() - weights @ cross.T - cross @ weights.T + weights @ noisy @ weights.T
    prediction = model(test)
    close(prediction.mean, weights @ y, 1e-10)
    close(prediction.covariance_matrix, errors, 1e-10)
    close(prediction.variance, errors.diagonal(), 1e-10)
    assert (prediction.variance >= Model(x, y, matern(), None).eval()(test).variance).all()


def test_it_conforms():
    with covary.settings.observation_nan_policy("ignore"):
        check_solver(Vecchia(16), matern(ard_num_dims=2), data(16)[0])


def test_fit_reaches_about_the_dense_optimum_through_minibatches(set_sizes):
    set_sizes(VECCHIA_CPU_ENTRIES=2**18, VECCHIA_MINIBATCHES=(50, 120))
    ours, dense = (Model(*data(300, 3), matern(ard_num_dims=3), solver) for solver in (Vecchia(20), None))
    report, best = covary.fit(ours), covary.fit(dense)
    assert report.converged and ours.solver == Vecchia(20)
    assert report.objective == pytest.approx(log_density(ours).item() / 300, abs=1e-12)
    dense.load_state_dict(ours.state_dict())
    assert log_density(dense).item() / 300 > best.objective - 0.01


@pytest.mark.parametrize(
    ("family", "suffix", "dtype"),
    [
        pytest.param(
            family, suffix, dtype, marks=() if (family, suffix, dtype) == ("grid", ".pt", None) else pytest.mark.slow
        )
        for family in ("grid", "sum", "own", "batch", "missing")
        for suffix, dtype in ((".pt", None), (".pt2", None), (".onnx", None), (".onnx", torch.float32))
    ],
)
def test_the_search_is_in_the_exported_graph(family, suffix, dtype, tmp_path):
    grid = torch.cartesian_prod(torch.arange(12.0), torch.arange(12.0)) / 12  # full of ties
    model = (
        Model(grid, grid.sum(-1).sin(), matern(), Vecchia(2, 7))
        if family == "grid"
        else FAMILIES[family](*data(), Vecchia(2))
    )
    assert covary.export(model, tmp_path / f"local{suffix}", dtype=dtype).max_error < (1e-4 if dtype else 1e-10)


def test_copies_float32_and_another_device_agree():
    model, test = FAMILIES["ard"](*data(), Vecchia(5)), torch.rand(9, 2)
    value, mean = log_density(model), model.eval()(test).mean
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert not other.solver._plans and torch.equal(log_density(other), value)
    close(pickle.loads(pickle.dumps(covary.freeze(model)))(test)[0], mean, 1e-12)
    narrow = copy.deepcopy(model).float()
    assert narrow(test.float()).variance.dtype == torch.float32
    close(narrow(test.float()).mean.double(), mean, 1e-5)
    with second_device():
        moved = copy.deepcopy(model).to(DEVICE)
        found = log_density(moved)
        found.backward()
        close(found.cpu(), value, 1e-12)
        close(moved.eval()(test.to(DEVICE)).mean.cpu(), mean, 1e-12)


def test_on_each_device(device):
    model = FAMILIES["ard"](*data(), Vecchia(5))
    close(log_density(copy.deepcopy(model).to(device)).cpu(), log_density(model), 1e-10)


def test_what_it_cannot_do_is_named(tmp_path):
    class Flat(kernels.Kernel):
        def forward(self, a, b, **params):
            return (1 + a @ b.t()) ** 2

    x, y = data()
    with pytest.raises(TypeError, match="batches of points"):
        log_density(Model(x, y, Flat(), Vecchia(3)))
    with pytest.raises(TypeError, match="inducing points"):
        noise = likelihoods.GaussianLikelihood()
        log_density(Model(x, y, kernels.InducingPointKernel(matern(), x[:4], noise), Vecchia(3), noise))
    with pytest.raises(ValueError, match="positive whole"):
        Vecchia(0)
    with pytest.raises(ExportError, match="no joint covariance"):
        covary.export(Model(x, y, matern(), Vecchia(3)), tmp_path / "joint.pt", covariance=True)


def test_missing_targets_are_nobody_s_neighbours():
    x, y = data()
    gap, new = x[:, 0] < 0.6, torch.tensor([[0.5, 0.5], [0.9, 0.1]])
    whole, rest = Model(x, y, matern(), Vecchia(3, 4)), Model(x[~gap], y[~gap], matern(), Vecchia(3, 4))
    log_density(whole)  # leaves a plan for the same points
    whole.set_train_data(targets=y.masked_fill(gap, math.nan))
    close(log_density(whole), log_density(rest), 1e-10)
    close(whole.eval()(new).covariance_matrix, rest.eval()(new).covariance_matrix, 1e-10)
    close(torch.jit.trace(covary.freeze(whole), x[:3])(new)[0], rest(new).mean, 1e-10)


def test_a_plan_made_in_inference_mode_serves_training():
    model = Model(*data(), matern(), Vecchia(3))
    with torch.inference_mode():
        log_density(model)
    log_density(model).backward()
    assert model.covar_module.base_kernel.raw_lengthscale.grad != 0


def test_features_that_are_not_finite_raise_what_fit_backs_off_from():
    x, y = data()
    with pytest.raises(NanError, match="kernel's input"):
        Vecchia(3).log_density(matern()((x - 0.1).log()).add_jitter(0.1), y)


@pytest.mark.parametrize("solver", [Vecchia, StateSpace])
def test_rank_leaves_a_small_posterior_as_it_is(solver):
    model, new = Model(*data(d=1), matern(), solver()), torch.rand(5, 1)
    close(covary.freeze(model, rank=2)(new)[1], model.eval()(new).variance, 1e-10)


def test_it_works_inside_torch_func():
    x, y = data()
    model, new = Model(x, y, matern(), Vecchia(3)).eval(), torch.rand(2, 3, 2)

    def density(points):
        return model.solver.log_density(model.covar_module(points).add_jitter(0.1), y)

    def mean(points):
        return model(points).mean

    close(torch.func.vmap(mean)(new), mean(new), 1e-10)
    for function, points in ((density, x), (mean, new[0])):
        close(torch.func.jacrev(function)(points), torch.autograd.functional.jacobian(function, points), 1e-8)
    with pytest.raises(TypeError, match="vmapped"):
        torch.func.vmap(density)(torch.stack([x, x]))


def test_a_tight_cluster_keeps_its_nearest_neighbours():
    x = torch.cat([data(70)[0], 0.5 + 1e-5 * data(30)[0]])
    moved = untied(x) - (x - x.mean(0))
    assert 0 < moved.abs().max() < 0.1 * torch.pdist(x[70:]).median()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", ["ard", "sum", "known noise", "repeated", "missing"])
@pytest.mark.sweep
def test_the_compiled_passes_agree_with_torch_on_any_number_of_threads(family, seed, set_sizes):
    random = np.random.default_rng(seed)
    count, neighbors, dtype = (
        int(random.integers(2, 90)),
        int(random.integers(1, 12)),
        [torch.float64, torch.float32][seed % 2],
    )
    (x, y), test = data(count), torch.rand(37, 2, dtype=dtype)

    def results(**sizes):
        set_sizes(VECCHIA_CPU_ENTRIES=1, VECCHIA_TASK_BLOCKS=5, VECCHIA_KRIGING_POINTS=200, **sizes)
        model = FAMILIES[family](x, y, Vecchia(neighbors)).to(dtype)
        value = log_density(model)
        gradients, prediction = torch.autograd.grad(value, list(model.parameters())), model.eval()(test)
        assert value.dtype == prediction.mean.dtype == dtype
        return [value, *gradients, prediction.mean, prediction.variance]

    threads = torch.get_num_threads()
    torch.set_num_threads(1 + seed)
    try:
        found = results()
    finally:
        torch.set_num_threads(threads)
    for ours, theirs in zip(found, results(VECCHIA_COMPILED_POINTS=0), strict=True):
        close(ours, theirs, 1e-9 if dtype == torch.float64 else 1e-4)


@pytest.mark.usefixtures("either_path")
def test_singular_blocks_get_jitter_and_indefinite_ones_are_refused():
    x, y = data()
    x[20:], y[20:] = x[:20], y[:20]
    signal = kernels.MaternKernel(0.5).requires_grad_(False)(x)
    with pytest.warns(NumericalWarning, match="jitter"):
        found = Vecchia(3).log_density(signal.add_jitter(-1e-12), y)
    close(found, Vecchia(3).log_density(signal.add_jitter(1e-8 - 1e-12), y), 1e-4)
    with pytest.warns(NumericalWarning, match="jitter"):
        conditional = Vecchia(3, 30).condition(signal.add_jitter(-1e-12), y)
        close(conditional.predict(signal, signal.replace(right=x))[0], y, 1e-5)
    with pytest.raises(NotPSDError, match="even with jitter"):
        Vecchia(3).log_density(signal.add_jitter(-0.5), y)
    with pytest.raises(NanError):
        Vecchia(3).log_density(signal.add_jitter(math.nan), y)
