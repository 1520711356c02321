"""`fit` spreads out learnable inducing points that miss the data, and leaves all others where they are."""

import pytest
import torch
from support.stored_fits import Exact, Variational

import covary
from covary import kernels


def sorted_rows(features=1):
    x = torch.cat([torch.linspace(0, 6, 300)[:, None], torch.rand(300, features - 1)], -1)
    return x, torch.sin(3 * x[:, 0]) + 0.1 * torch.randn(300)


def svgp(x, y, z, learn=True, steps=1):
    model = Variational(z, learn_inducing_locations=learn)
    covary.fit(model, x, y, max_iterations=steps, learning_rate=0.05 if steps > 1 else 1e-12)
    return model, model.variational_strategy.inducing_points


def sgpr(x, y, z, learn=True, steps=1):
    model = Exact(x, y)
    model.kernel = kernels.InducingPointKernel(model.kernel, z, model.likelihood)
    model.kernel.base_kernel = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=x.shape[-1]))
    model.kernel.inducing_points.requires_grad_(learn)
    covary.fit(model, max_iterations=steps)
    return model, model.kernel.inducing_points


@pytest.mark.parametrize("fitted", [svgp, sgpr])
def test_the_first_rows_of_a_sorted_table_will_do(fitted):
    x, y = sorted_rows()
    model, _ = fitted(x, y, x[:16], steps=40)
    assert (model(x[1:]).mean - torch.sin(3 * x[1:, 0])).square().mean().sqrt() < 0.1


@pytest.mark.parametrize("start", [lambda x: x[:16], lambda x: x[-16:], lambda x: 1e3 * torch.randn(16, 6)])
def test_one_sorted_column_among_many_is_covered(start):
    x, y = sorted_rows(6)
    points = svgp(x, y, start(x))[1][:, 0]
    assert -0.1 < points.min() < 1.5 and 4.5 < points.max() < 6.1


@pytest.mark.parametrize("fitted", [svgp, sgpr])
def test_fixed_points_stay(fitted):
    x, y = sorted_rows()
    assert torch.equal(fitted(x, y, x[:16], learn=False)[1], x[:16])


@pytest.mark.parametrize("features", [1, 4])
def test_random_rows_stay(features):
    x, y = sorted_rows(features)
    z = x[torch.randperm(300)[:16]]
    torch.testing.assert_close(svgp(x, y, z)[1], z)


def test_the_points_of_a_trained_model_stay():
    x, y = sorted_rows()
    model, points = svgp(x[:50], y[:50], x[:50:5], steps=5)
    before = points.detach().clone()
    covary.fit(model, x, y, max_iterations=1, learning_rate=1e-12)
    torch.testing.assert_close(points, before)
