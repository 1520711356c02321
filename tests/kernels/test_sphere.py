"""Kernels over latitude and longitude, against the haversine formula."""

import pytest
import torch
from support.builders import Exact, loss
from support.oracles import close

import covary
from covary.kernels import MaternKernel, RBFKernel, ScaleKernel, SphereKernel


def places(n):
    return torch.stack([(2 * torch.rand(n) - 1).asin().rad2deg(), 360 * torch.rand(n) - 180], -1)


def chords(a, b):
    (lat, lon), (other_lat, other_lon) = a.deg2rad().T[..., None], b.deg2rad().T
    haversine = ((lat - other_lat) / 2).sin() ** 2 + lat.cos() * other_lat.cos() * ((lon - other_lon) / 2).sin() ** 2
    return 2 * 6371.0088 * haversine.sqrt()


def exponential(lengthscale=3000.0, **options):
    return SphereKernel(MaternKernel(0.5).initialize(lengthscale=lengthscale), **options)


def test_the_lengthscale_is_in_kilometers_of_chord():
    a, b = places(9), places(7)
    close(exponential()(a, b).to_dense(), (-chords(a, b) / 3000).exp())
    close(exponential(active_dims=[1, 0])(a.flip(-1), b.flip(-1)).to_dense(), (-chords(a, b) / 3000).exp())


def test_there_is_no_seam():
    a, b = (
        torch.tensor([[10, 180], [90, 0], [-90, 33], [5, 350]]),
        torch.tensor([[10, -180], [90, 120], [-90, 0], [5, -10]]),
    )
    close(exponential(1.0)(a, b, diag=True), torch.ones(4))


def test_vecchia_finds_its_neighbors_on_the_sphere():
    x = torch.stack([10 * torch.rand(150), (350 + 20 * torch.rand(150)) % 360], -1)
    model = Exact(x, torch.randn(150), exponential(300.0))
    exact, model.solver = loss(model), covary.solvers.Vecchia(20)
    close(loss(model), exact, 2e-3)


@pytest.mark.parametrize("inside", [False, True])
def test_fit_finds_the_lengthscale(inside):
    x = places(200)
    y = 50 * (
        torch.linalg.cholesky((-(chords(x, x) ** 2) / 2 / 2500**2).exp() + 0.01 * torch.eye(200)) @ torch.randn(200)
    )
    base = RBFKernel()
    covary.fit(Exact(x, y, SphereKernel(ScaleKernel(base)) if inside else ScaleKernel(SphereKernel(base))))
    assert 2200 < base.lengthscale < 2800


def test_other_inputs_are_refused():
    with pytest.raises(covary.errors.OutOfBoundsError, match="latitude comes first"):
        exponential()(torch.tensor([[151.2, -33.9]]))
    with pytest.raises(covary.errors.ShapeError, match="active_dims"):
        exponential()(torch.rand(4, 3))
    with pytest.raises(ValueError, match="ard_num_dims"):
        SphereKernel(RBFKernel(ard_num_dims=2))


@pytest.mark.slow
@pytest.mark.parametrize("formats", [(".pt", ".c")])
def test_the_conformance_suite_passes(formats):
    covary.testing.check_kernel(
        SphereKernel(MaternKernel().initialize(lengthscale=4000.0)), places(12), formats=formats
    )
