"""The multivariate normal and the metrics, against torch, SciPy and GPyTorch."""

import gpytorch
import pytest
import scipy.stats
import torch
from support import builders, oracles
from support.oracles import close

import covary
from covary.distributions import MultivariateNormal
from covary.errors import ShapeError


def normals(batch=(2, 3), n=5):
    kernel, x, mean = builders.kernel("matern_52", batch[-1:]), builders.points(n), torch.randn(*batch, n)
    dense = oracles.kernel_matrix(kernel, x, x) + 0.1 * torch.eye(n)
    return MultivariateNormal(mean, kernel(x).add_jitter(0.1)), torch.distributions.MultivariateNormal(mean, dense)


@pytest.mark.parametrize("batch", [(), (1,), (2, 3)])
@pytest.mark.parametrize("samples", [(), (4, 1, 1), (2, 4, 2, 3)])
@pytest.mark.parametrize("n", [5, 70])
def test_log_prob_and_its_gradient_match_torch(batch, samples, n, small_blocks):
    kernel, x, mean = builders.kernel("matern_52", batch), builders.points(n), torch.randn(n, requires_grad=True)
    value = torch.randn(*samples, n, requires_grad=True)
    dense = torch.distributions.MultivariateNormal(mean, oracles.kernel_matrix(kernel, x, x) + torch.eye(n))
    found, inputs = (
        MultivariateNormal(mean, kernel(x).add_jitter(1.0)).log_prob(value),
        [mean, value, *kernel.parameters()],
    )
    weights = torch.rand(found.shape)
    close(builders.gradients(weights * found, inputs), builders.gradients(weights * dense.log_prob(value), inputs))


def test_log_prob_matches_scipy_and_a_dense_covariance_gets_a_symmetric_gradient(small_blocks):
    ours, dense = normals((), 70)
    value, matrix = torch.randn(70), dense.covariance_matrix.detach().requires_grad_()
    close(ours.log_prob(value).item(), scipy.stats.multivariate_normal(ours.mean, matrix.detach()).logpdf(value))
    found = builders.gradients(MultivariateNormal(ours.mean, matrix).log_prob(value), [matrix])
    close(found, builders.gradients(oracles.log_density(matrix, value - ours.mean), [matrix]))


def test_moments_match_torch():
    (ours, dense), (other, dense_other) = normals(), normals()
    assert (ours.batch_shape, ours.event_shape) == (dense.batch_shape, dense.event_shape)
    for name in ("mean", "variance", "stddev", "covariance_matrix", "scale_tril", "precision_matrix"):
        close(getattr(ours, name), getattr(dense, name))
    close(ours.entropy(), dense.entropy())
    close(ours.confidence_region(), (dense.mean - 2 * dense.stddev, dense.mean + 2 * dense.stddev))
    close(torch.distributions.kl_divergence(ours, other), torch.distributions.kl_divergence(dense, dense_other))
    close(ours.unsqueeze(-1).covariance_matrix, dense.covariance_matrix.unsqueeze(2))
    close(ours.expand((4, 2, 3)).variance, dense.expand((4, 2, 3)).variance)
    close(ours.to_data_independent_dist().scale, dense.stddev)


def test_arithmetic_follows_the_rules_for_normals():
    (ours, dense), scale = normals(), torch.rand(5)
    result = sum([ours * 3 + 1, ours / 2])
    close([result.mean, result.covariance_matrix], [3.5 * dense.mean + 1, 9.25 * dense.covariance_matrix])
    close((ours * scale).covariance_matrix, scale[:, None] * dense.covariance_matrix * scale)


@pytest.mark.parametrize(
    "key",
    [
        0,
        (1, 2),
        (..., slice(1, 4)),
        (0, ..., [3, 3, 0]),
        (..., 2),
        (0, [0, 0, 1], [1, 2, 2]),
        ([1, 0],),
        (None, 1),
        (1, 2, 3),
    ],
    ids=str,
)
def test_indexing_gives_the_marginal(key):
    ours, dense = normals()
    joint, chosen = torch.block_diag(*dense.covariance_matrix.flatten(0, 1)), torch.arange(30).view(2, 3, 5)[key]
    expected = joint[chosen[..., None], chosen[..., None, :]] if chosen.dim() else joint[chosen, chosen]
    close([ours[key].mean, ours[key].covariance_matrix], [dense.mean[key], expected])


def test_samples_are_gpytorch_s_for_the_same_seed_or_base_samples():
    ours, dense = normals()
    theirs, draws = gpytorch.distributions.MultivariateNormal(dense.mean, dense.covariance_matrix), []
    for normal in (ours, theirs):
        torch.manual_seed(0)
        draws.append(
            [normal.sample(torch.Size([4, 2])), normal.rsample(base_samples=normal.get_base_samples(torch.Size([3])))]
        )
    close(*draws)


@pytest.mark.filterwarnings("ignore::covary.errors.NumericalWarning")
def test_a_posterior_can_be_sampled_on_a_fine_grid_in_float32(float32):
    x = torch.linspace(0, 1, 30)
    model = (
        builders.Exact(x, 30 * x.sin())
        .initialize(**{"covar_module.outputscale": 900.0, "likelihood.noise": 0.5})
        .eval()
    )
    prediction = model(torch.linspace(0, 1, 400))
    close(prediction.sample((4000,)).std(0), prediction.stddev, 0.05)


def test_a_foreign_lazy_matrix_is_accepted_and_a_wrong_shape_is_not():
    x = torch.rand(4, 1)
    foreign = gpytorch.kernels.RBFKernel()(x)
    close(MultivariateNormal(torch.zeros(4), foreign).covariance_matrix, foreign.to_dense())
    with pytest.raises(ShapeError, match=r"mean of shape \(4, 1\)"):
        MultivariateNormal(x, foreign)


@pytest.mark.parametrize("name", gpytorch.metrics.__all__)
def test_metrics_match_gpytorch_and_refuse_a_column(name):
    (ours, dense), y = normals(()), torch.randn(5)
    theirs = gpytorch.distributions.MultivariateNormal(dense.mean, dense.covariance_matrix)
    extra = {"mean_standardized_log_loss": [torch.randn(9)], "quantile_coverage_error": [60]}.get(name, [])
    close(getattr(covary.metrics, name)(ours, y, *extra), getattr(gpytorch.metrics, name)(theirs, y, *extra), 1e-7)
    with pytest.raises(ShapeError, match="test_y"):
        getattr(covary.metrics, name)(ours, y[:, None])
