"""Grid kernels, against their definition and GPyTorch."""

import math

import gpytorch
import pytest
import torch
from covary.utils import grid as grids
from covary.utils import interpolation
from support.builders import Exact, Moments
from support.grid_models import (
    UNIT,
    sample,
    ski,
)
from torch.testing import assert_close

import covary
from covary import kernels as K
from covary.errors import OutOfBoundsError, ShapeError


@pytest.fixture
def over_nodes(set_sizes):
    """Send small problems to the solver that large ones get."""
    set_sizes(MAX_DENSE_ENTRIES=0)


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


@pytest.mark.parametrize("shape", [(2, 1), (10, 2), (100, 3)])
def test_the_suggested_grid_is_large_enough_to_interpolate_from(shape):
    x = torch.rand(shape)
    kernel = K.GridInterpolationKernel(K.RBFKernel(), grids.choose_grid_size(x), num_dims=shape[1])
    assert kernel.grid_sizes == [5] * shape[1] and (kernel(x).diagonal() > 0).all()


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
    assert model.prediction_strategy.route.name == predictor._pipeline.members[0].posterior.route.name == "PAIRED"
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
