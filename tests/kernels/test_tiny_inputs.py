"""`covar_dist` does not depend on the units of the inputs."""

import pytest
import torch

from covary.kernels import Kernel

UNITS = [(torch.float64, 1.0), (torch.float64, 1e-18), (torch.float64, 1e-170), (torch.float32, 1e-25)]


@pytest.mark.parametrize(("dtype", "unit"), UNITS)
@pytest.mark.parametrize("options", [{}, {"diag": True}, {"last_dim_is_batch": True}], ids=str)
def test_distances_and_their_gradients_follow_the_units(dtype, unit, options):
    a, b = torch.rand(2, 3, 5, 2, dtype=dtype)
    b[:, 0] = a[:, 0]
    a.requires_grad_()
    gaps = a[..., :, None, :] - b[..., None, :, :]
    expected = gaps.abs().movedim(-1, -3) if "last_dim_is_batch" in options else gaps.norm(dim=-1)
    expected = expected.diagonal(0, -2, -1) if "diag" in options else expected
    found = Kernel().covar_dist(a * unit, b * unit, **options) / unit
    assert (found > 0).all()
    sides = [(side, *torch.autograd.grad(side.sum(), a)) for side in (found, expected)]
    torch.testing.assert_close(*sides, atol=300 * torch.finfo(dtype).eps, rtol=1e-4 if dtype == torch.float32 else 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_kernel_may_divide_by_the_distance_at_the_origin(dtype):
    origin = torch.zeros(1, 1, dtype=dtype)
    distance = Kernel().covar_dist(origin, origin)
    assert distance < 1e-18
    assert (distance.sin().square() / distance.square()).item() == pytest.approx(1)
