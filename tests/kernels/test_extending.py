"""A user's own stationary kernel. `docs/extending.md` runs the conformance suites."""

import pytest
import torch

import covary


class Exponential(covary.kernels.StationaryKernel):
    rough = True

    @staticmethod
    def profile(r2):
        return torch.exp(-r2.sqrt())


def test_a_rough_profile_gives_the_built_in_density_and_gradient_at_repeated_points():
    x, y = torch.rand(6, 4).repeat(2, 1).requires_grad_(), torch.randn(12)

    def results(kernel):
        density = covary.distributions.MultivariateNormal(torch.zeros(12), kernel(x).add_jitter(0.1)).log_prob(y)
        return density, *torch.autograd.grad(density, [x, kernel.raw_lengthscale])

    torch.testing.assert_close(
        results(Exponential(ard_num_dims=4)), results(covary.kernels.MaternKernel(0.5, ard_num_dims=4))
    )


def test_a_profile_that_could_read_parameters_is_refused():
    class Bound(covary.kernels.StationaryKernel):
        def profile(self, r2):
            return torch.exp(-r2)

    with pytest.raises(TypeError, match="staticmethod"):
        Bound()(torch.rand(3, 1)).to_dense()
