"""Grid kernels, their solvers and the variational strategies on grids."""

import copy
import math
from functools import reduce

import gpytorch
import pytest
import torch
from covary.utils import grid as grids
from covary.utils import interpolation
from support.builders import Exact, Moments, PeerExact, exactly, gradients, loss, scrambled
from support.grid_models import (
    MODELS,
    TWO,
    UNIT,
    everything,
    known_noise,
    on_full_grid,
    sample,
    ski,
)
from support.second_device import second_device
from torch.testing import assert_close

import covary
from covary import kernels as K
from covary.errors import NumericalWarning, OutOfBoundsError, ShapeError
from covary.solvers import Cholesky
from covary.solvers.problem import choose
from covary.testing import check_model
from covary.testing.models import _LargestTensor


@pytest.fixture
def over_nodes(set_sizes):
    """Send small problems to the solver that large ones get."""
    set_sizes(MAX_DENSE_ENTRIES=0)


def solver_of(model):
    return type(choose(model.likelihood(model.train()(*model.train_inputs)).lazy_covariance, None)).__name__


def dense_twin(model):
    twin = copy.deepcopy(model)
    twin.solver = Cholesky()
    return twin


def test_the_utilities_give_gpytorch_s_numbers():
    axes, x = [torch.linspace(0, 1, 6), torch.linspace(-1, 1, 9)], torch.rand(200, 2)
    x[:2] = torch.tensor([[0.0, -1], [1, 1]])
    theirs = gpytorch.utils
    index, weight = interpolation.Interpolation().interpolate(axes, x)
    assert_close((index, weight), theirs.interpolation.Interpolation().interpolate(axes, x))
    matrix, nodes, points = torch.zeros(200, 54).scatter(1, index, weight), torch.randn(2, 54, 3), torch.randn(200, 3)
    assert_close(interpolation.left_interp(index, weight, nodes), matrix @ nodes)
    assert_close(interpolation.left_t_interp(index, weight, points, 54), matrix.T @ points)
    assert_close(interpolation.left_t_interp(index, weight, points[:, 0], 54), matrix.T @ points[:, 0])
    for name, *arguments in [
        ("create_grid", [6, 5], [(0, 1), (2, 4)]),
        ("create_grid", [6], UNIT, False),
        ("create_data_from_grid", axes),
        ("scale_to_bounds", x, -1, 3),
        ("choose_grid_size", x, 0.7),
        ("choose_grid_size", x, 0.5, False),
    ]:
        assert_close(getattr(grids, name)(*arguments), getattr(theirs.grid, name)(*arguments))


def test_the_kernel_is_its_definition_whatever_the_axes_and_lengthscales():
    base = K.MaternKernel(1.5, ard_num_dims=2).initialize(lengthscale=torch.tensor([0.3, 1.0]))
    kernel = K.GridInterpolationKernel(base, [7, 600], grid_bounds=[(0, 1), (-1, 2)])
    a, b, other = torch.rand(80, 2), torch.rand(70, 2), torch.randn(70, 3)

    def along(axis, length):
        nodes = kernel.grid[axis]
        sides = [gpytorch.utils.interpolation.Interpolation().interpolate([nodes], x[:, [axis]]) for x in (a, b)]
        left, right = (torch.zeros(len(i), len(nodes)).scatter(1, i, w) for i, w in sides)
        r = math.sqrt(3) * (nodes[:, None] - nodes).abs() / length
        return left @ ((1 + r) * (-r).exp()) @ right.T

    expected = along(0, 0.3) * along(1, 1.0)
    assert_close(kernel(a, b).to_dense(), expected)
    assert_close(kernel(a[:70], b, diag=True), expected.diagonal())
    assert_close(kernel(a, b) @ other, expected @ other)


PEERS = {
    "dynamic": (1, lambda k: k.ScaleKernel(k.GridInterpolationKernel(k.RBFKernel(), 30, 1))),
    "plane": (2, lambda k: k.GridInterpolationKernel(k.ScaleKernel(k.MaternKernel()), 9, grid_bounds=UNIT * 2)),
    "additive": (3, lambda k: k.AdditiveStructureKernel(k.GridInterpolationKernel(k.RBFKernel(), 12, 1), 3)),
}


@pytest.mark.parametrize("name", PEERS)
def test_a_model_gives_gpytorch_s_numbers_from_its_state_dict(name, over_nodes):
    features, build = PEERS[name]
    x, y = sample(50, features)
    theirs, ours = scrambled(PeerExact(x, y, build(gpytorch.kernels))), Exact(x, y, build(K))
    ours.load_state_dict(theirs.state_dict())
    # It lays a dynamic grid over the test points too, so they must have the same range.
    found, test = [], torch.cat([0.2 + 0.6 * x[:3], torch.stack(x.aminmax(dim=0))])
    with exactly():
        for model, gp in ((ours, covary), (theirs, gpytorch)):
            objective = gradients(loss(model, gp), [p for _, p in sorted(model.named_parameters())])
            posterior = model.eval()(test)
            found.append([*objective, posterior.mean, posterior.covariance_matrix])
    assert_close(*found, atol=2e-6, rtol=0)  # its grid is float32
    theirs.load_state_dict(ours.state_dict())


@pytest.mark.filterwarnings("error::covary.errors.NumericalWarning")
@pytest.mark.parametrize("name", MODELS)
def test_solving_over_the_nodes_equals_the_dense_solver(name, over_nodes):
    model, test = scrambled(MODELS[name](*sample(40, 2))), 0.1 + 0.8 * torch.rand(5, 2)
    assert solver_of(model) in ("_OverNodes", "Rotated")
    assert_close(everything(model, test), everything(dense_twin(model), test), atol=1e-7, rtol=1e-6)


def test_a_user_s_trace_predicts_from_the_nodes(over_nodes):
    model, test = MODELS["separate_tasks"](*sample(30, 2)), torch.rand(7, 2)
    loss(model)
    expected = Moments(model.eval())(test)
    assert_close(torch.jit.trace(Moments(model), test[:3], check_trace=False)(test), expected)


def test_missing_targets_are_as_if_dropped(over_nodes):
    (x, y), test = sample(40, 2), torch.rand(5, 2)
    expected = everything(Exact(x[7:], y[7:], ski()), test)
    y[:7] = torch.nan
    with covary.settings.observation_nan_policy("mask"):
        assert solver_of(Exact(x, y, ski())) == "_OverNodes"
        assert_close(everything(Exact(x, y, ski()), test), expected)


def test_second_derivatives_are_the_dense_solver_s(over_nodes):
    def curvature(model):
        (slope,) = torch.autograd.grad(loss(model), model.covar_module.base_kernel.raw_lengthscale, create_graph=True)
        return gradients(slope, model.parameters())

    model = Exact(*sample(30, 2), ski())
    assert_close(curvature(model), curvature(dense_twin(model)))


def test_many_points_need_no_matrix_over_them_in_float32(float32):
    (x, y), test = sample(20_000, 2), torch.rand(20_000, 2)
    model = Exact(x, y, K.ScaleKernel(ski(K.MaternKernel(), 16)))
    with _LargestTensor() as largest:
        loss(model).backward()
        posterior = model.eval()(test)
        assert posterior.variance.dtype == torch.float32 and posterior.variance.max() < 0.05
    assert (posterior.mean - torch.sin(5 * test).sum(-1)).abs().mean() < 0.03
    assert largest.entries < 20_000 * 16**2 / 2


def test_what_is_too_large_for_any_exact_solver_says_so(over_nodes, set_sizes):
    set_sizes(NODES_MAX_ENTRIES=100)
    with pytest.warns(NumericalWarning, match="conjugate gradients approximate"):
        assert solver_of(Exact(*sample(30, 2), ski())) == "ConjugateGradients"


def test_a_dynamic_grid_continues_beyond_its_data_and_moves_for_new_data(over_nodes):
    (x, y), beyond = sample(40, 1), torch.tensor([-0.4, 0.5, 1.0, 3.0])
    x[0] = 0.995
    model, exact = Exact(x, y, K.GridInterpolationKernel(K.RBFKernel(), 100, 1)).eval(), Exact(x, y, K.RBFKernel())
    assert_close(Moments(model)(beyond), Moments(exact.eval())(beyond), atol=1e-4, rtol=0)
    assert_close(model(beyond).mean[1:2], model(beyond[1:2]).mean)
    for new in (x[:3] / 2 + 0.2, x[:3] + 2):
        whole = Exact(torch.cat([x, new]), torch.cat([y, y[:3]]), K.GridInterpolationKernel(K.RBFKernel(), 100, 1))
        assert_close(Moments(model.get_fantasy_model(new, y[:3]))(beyond), Moments(whole.eval())(beyond))
    predictor = covary.freeze(model)
    assert_close(predictor(beyond), Moments(model)(beyond))
    assert model.prediction_strategy.route.name == predictor._members[0].posterior.route.name == "PAIRED"
    for moment, expected in zip(torch.jit.trace(predictor, x[:2, 0])(beyond), predictor(beyond), strict=True):
        assert_close(moment[:3], expected[:3])
        assert moment[3].isnan()


def test_bad_grids_and_points_are_refused():
    with pytest.raises(OutOfBoundsError, match="feature 1 is 2"):
        ski()(torch.tensor([[0.5, 2]]))
    with pytest.raises(ShapeError, match="2 dimension"):
        ski()(torch.rand(4, 3))
    with pytest.raises(RuntimeError, match="stationary"):
        ski(K.LinearKernel())
    with pytest.raises(ValueError, match="4 or more"):
        ski(size=3)
    with pytest.raises(ValueError, match="for each axis"):
        K.GridInterpolationKernel(K.RBFKernel(), 9, grid_bounds=(0, 1))


def test_a_full_grid_is_solved_by_its_eigenvectors():
    theirs, model, test = scrambled(on_full_grid(gpytorch)), on_full_grid(), torch.rand(5, 3)
    model.load_state_dict(theirs.state_dict())
    plain = Exact(*model.train_inputs, model.train_targets, K.ScaleKernel(model.covar_module.base_kernel.base_kernel))
    for ours, given in zip(plain.parameters(), model.parameters(), strict=True):
        ours.data = given.data
    assert solver_of(model) == "_Eigenvectors"
    assert_close(everything(model, test), everything(plain, test))
    assert_close(covary.freeze(model)(test), Moments(plain)(test))
    with exactly():
        assert_close(loss(model.train()), loss(theirs, gpytorch))
    assert solver_of(on_full_grid(likelihood=known_noise(model.train_targets))) == "Cholesky"


def test_a_model_keeps_every_promise(over_nodes):
    model = Exact(*sample(30, 1), K.GridInterpolationKernel(K.RBFKernel(), 12, 1))
    check_model(model, skip=["objective_gradient", "prediction_gradient"])  # compared with the dense solver's above


def test_a_model_stays_on_its_device(over_nodes):
    model, test = Exact(*sample(20, 1), K.GridInterpolationKernel(K.RBFKernel(), 8, 1)), torch.rand(3)
    expected = [loss(model), *Moments(model.eval())(test)]
    with second_device() as device:
        model = model.to(device).train()
        value = loss(model)
        value.backward()
        assert_close([t.cpu() for t in (value, *Moments(model.eval())(test.to(device)))], expected)


def variational(strategy, gp=covary):
    class Model(gp.models.ApproximateGP):
        def __init__(self):
            super().__init__(strategy(self, gp.variational))
            self.mean, self.kernel = gp.means.ConstantMean(), gp.kernels.ScaleKernel(gp.kernels.RBFKernel())

        def forward(self, x):
            return gp.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    return Model()


def plane(model, V):
    return V.GridInterpolationVariationalStrategy(model, 6, UNIT * 2, V.CholeskyVariationalDistribution(36))


def layer(model, V):
    each = V.GridInterpolationVariationalStrategy(model, 8, UNIT, V.CholeskyVariationalDistribution(8, TWO))
    return V.IndependentMultitaskVariationalStrategy(each, 2)


def additive(model, V):
    q = V.NaturalVariationalDistribution(8, TWO)
    return V.AdditiveGridInterpolationVariationalStrategy(model, 8, UNIT, 2, q, mixing_params=True)


@pytest.mark.parametrize(("strategy", "shape"), [(plane, (9, 2)), (layer, (2, 9, 1))])
def test_a_strategy_gives_gpytorch_s_numbers(strategy, shape):
    theirs, ours, x = variational(strategy, gpytorch), variational(strategy), torch.rand(shape)
    theirs(x)
    ours.load_state_dict(scrambled(theirs).state_dict())
    found = []
    with exactly():
        for model in (ours, theirs):
            q, divergence = model(x), model.variational_strategy.kl_divergence()
            total = q.mean.sum() + q.variance.sum() + 1e-3 * divergence
            found.append([q.mean, q.variance, *gradients(total, [p for _, p in sorted(model.named_parameters())])])
    assert_close(*found)
    theirs.load_state_dict(ours.state_dict())


def test_the_additive_strategy_sums_a_function_of_each_feature():
    model, (x, y) = variational(additive), sample(20, 2)
    model.load_state_dict(variational(additive, gpytorch).state_dict())
    found, strategy = model(x), model.variational_strategy
    q, terms = strategy.variational_distribution, []
    for i in range(2):
        index, weight = gpytorch.utils.interpolation.Interpolation().interpolate([strategy.grid[:, 0]], x[:, [i]])
        matrix = torch.zeros(20, 8).scatter(1, index, weight) / 2
        terms.append(torch.cat([matrix @ q.mean[i, :, None], matrix @ q.covariance_matrix[i] @ matrix.T], -1))
    assert_close(torch.cat([found.mean[:, None], found.covariance_matrix], -1), reduce(torch.add, terms))
    likelihood = covary.likelihoods.GaussianLikelihood()
    check_model(model, x, y, likelihood=likelihood, skip=["objective_gradient"])  # its gradient is the natural one


@pytest.mark.parametrize("additive", [False, True])
def test_a_fit_on_a_grid_does_not_depend_on_the_units_of_the_inputs(additive):
    x, y = sample(40, 2)

    def fitted(x):
        base = K.RBFKernel()
        grid = K.GridInterpolationKernel(base, grid_size=12, num_dims=1 if additive else 2)
        kernel = K.ScaleKernel(K.AdditiveStructureKernel(grid, num_dims=2) if additive else grid)
        return covary.fit(Exact(x, y, kernel)).objective, base.lengthscale.item()

    objective, length = fitted(x)
    assert fitted(3000 * x + 180_000) == pytest.approx((objective, 3000 * length), rel=1e-3)
