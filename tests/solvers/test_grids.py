"""Exact GPs on grids, against GPyTorch and the dense solver."""

import copy

import gpytorch
import pytest
import torch
from support.builders import Exact, Moments, PeerExact, exactly, gradients, loss, scrambled
from support.grid_models import (
    MODELS,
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
from covary.errors import NumericalWarning
from covary.solvers import Cholesky
from covary.solvers.choice import choose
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
@pytest.mark.sweep
def test_solving_over_the_nodes_equals_the_dense_solver(name, over_nodes):
    model, test = scrambled(MODELS[name](*sample(40, 2))), 0.1 + 0.8 * torch.rand(5, 2)
    assert solver_of(model) in ("GridWoodbury", "RotatedTasks")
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
        assert solver_of(Exact(x, y, ski())) == "GridWoodbury"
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


def test_a_full_grid_is_solved_by_its_eigenvectors():
    theirs, model, test = scrambled(on_full_grid(gpytorch)), on_full_grid(), torch.rand(5, 3)
    model.load_state_dict(theirs.state_dict())
    plain = Exact(*model.train_inputs, model.train_targets, K.ScaleKernel(model.covar_module.base_kernel.base_kernel))
    for ours, given in zip(plain.parameters(), model.parameters(), strict=True):
        ours.data = given.data
    assert solver_of(model) == "GridEigenvectors"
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
