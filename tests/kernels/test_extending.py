"""A user's own kernels. `docs/extending.md` runs the conformance suites."""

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


def test_a_smooth_profile_has_its_curvature_at_coincident_points():
    class Cauchy(covary.kernels.StationaryKernel):
        @staticmethod
        def profile(r2):
            return 1 / (1 + r2)

    kernel, point = Cauchy().initialize(lengthscale=0.5), torch.ones(1, 1)
    curvature = torch.autograd.functional.hessian(lambda x: kernel(x, point).to_dense().sum(), point.clone())
    torch.testing.assert_close(curvature.item(), -2 / 0.5**2)


def test_a_profile_that_could_read_parameters_is_refused():
    class Bound(covary.kernels.StationaryKernel):
        def profile(self, r2):
            return torch.exp(-r2)

    with pytest.raises(TypeError, match="staticmethod"):
        Bound()(torch.rand(3, 1)).to_dense()


class Powered(covary.kernels.Kernel):
    """``exp(-|x - x'|^2 / lengthscale^2)^weight``, with a hyperparameter of its own."""

    has_lengthscale = True
    weight = covary.Constrained()

    def __init__(self, weight_prior=None, **kwargs):
        super().__init__(**kwargs)
        self.register_constrained_parameter("weight", (*self.batch_shape, 1, 1), weight_prior)

    def forward(self, x1, x2, **params):
        return torch.exp(-self.weight * self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, square_dist=True))


def test_a_declared_hyperparameter_is_set_saved_and_given_a_prior_as_a_built_in_one_is():
    kernel, x = Powered(covary.priors.GammaPrior(2.0, 1.0), batch_shape=[2]), torch.rand(5, 3)
    kernel.weight = 0.5
    torch.testing.assert_close(kernel(x).to_dense(), covary.kernels.RBFKernel(batch_shape=[2])(x).to_dense())
    assert {"raw_weight", "raw_weight_constraint.lower_bound", "weight_prior.rate"} <= kernel.state_dict().keys()
    ((name, module, _, read, _),) = kernel.named_priors()
    assert name == "weight_prior"
    torch.testing.assert_close(read(module), torch.full((2, 1, 1), 0.5))
    with pytest.raises(covary.errors.OutOfBoundsError, match=r"Powered\.weight"):
        kernel.weight = -1.0


def test_a_kernel_that_builds_a_low_rank_covariance_gives_the_linear_kernel_s_density():
    class Features(covary.kernels.Kernel):
        def build_covariance(self, left, right, params):
            assert right is None
            return covary.operators.RootLinearOperator(left)

    x, y = torch.rand(12, 2), torch.randn(12)
    found = covary.distributions.MultivariateNormal(torch.zeros(12), Features()(x).add_jitter(0.1)).log_prob(y)
    expected = torch.distributions.MultivariateNormal(torch.zeros(12), x @ x.T + 0.1 * torch.eye(12)).log_prob(y)
    torch.testing.assert_close(found, expected)


def test_a_kernel_with_a_declared_hyperparameter_conforms():
    covary.testing.check_kernel(Powered(), torch.rand(12, 2), formats=[])


@pytest.mark.parametrize("kept", [-1, -2])
@pytest.mark.parametrize("shape", [(1, 2), (7, 2), (3, 7, 2)])
def test_a_diagonal_may_come_as_a_column_or_a_row(kept, shape):
    class Dot(covary.kernels.Kernel):
        def forward(self, a, b, diag=False, **options):
            return (a * b).sum(-1).unsqueeze(kept) if diag else a @ b.mT

    x = torch.randn(shape)
    for found in (Dot()(x).diagonal(), Dot()(x, diag=True)):
        torch.testing.assert_close(found, x.square().sum(-1))
