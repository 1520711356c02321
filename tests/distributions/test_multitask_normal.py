"""The multitask normal in both layouts, against dense formulas and GPyTorch."""

import gpytorch
import pytest
import torch
from support import builders
from support.builders import points
from support.multitask_models import normal
from support.oracles import close

import covary
from covary.distributions import MultitaskMultivariateNormal
from covary.errors import ShapeError

both_layouts = pytest.mark.parametrize("interleaved", [True, False])


def by_point(distribution):
    matrix = distribution.covariance_matrix
    if getattr(distribution, "_interleaved", True):
        return matrix
    order = torch.arange(matrix.shape[-1]).view(distribution.event_shape[::-1]).T.flatten()
    return matrix[..., order, :][..., order]


@both_layouts
def test_densities_samples_and_arithmetic_follow_the_dense_normal(interleaved):
    (ours, mean, joint), y, scale = normal(interleaved), torch.randn(5, 1, 4, 3), torch.rand(3)
    dense = torch.distributions.MultivariateNormal(mean.flatten(-2), joint.view(2, 12, 12))
    close(
        [ours.mean, ours.variance, ours.log_prob(y)],
        [mean, dense.variance.view(2, 4, 3), dense.log_prob(y.flatten(-2))],
    )
    deviations = (ours.rsample(base_samples=torch.eye(12).view(12, 1, 4, 3)) - mean).flatten(-2)
    close(torch.einsum("sbi,sbj->bij", deviations, deviations), dense.covariance_matrix)
    close(ours.to_data_independent_dist(0).covariance_matrix, torch.einsum("biaic->biac", joint))
    other, other_mean, other_joint = normal(not interleaved)
    total = ours * scale + other + scale
    close([total.mean, total.variance], [mean * scale + other_mean + scale, ours.variance * scale**2 + other.variance])
    dense_other = torch.distributions.MultivariateNormal(other_mean.flatten(-2), other_joint.view(2, 12, 12))
    close(torch.distributions.kl_divergence(ours, other), torch.distributions.kl_divergence(dense, dense_other))
    assert ours.sample((7,)).shape == ours.expand((7, 2)).mean.shape == (7, 2, 4, 3)


@both_layouts
@pytest.mark.parametrize(
    "key",
    [
        1,
        (0, 2),
        (..., 1),
        (..., slice(1, None), 0),
        (0, slice(1, 3)),
        (..., slice(0, 2)),
        (1, [3, 0], slice(1, 3)),
        (..., [0, 1], [2, 0]),
        (..., 1, 2),
        ([1, 0],),
    ],
    ids=str,
)
def test_indexing_gives_the_marginal(interleaved, key):
    ours, mean, joint = normal(interleaved)
    part, chosen = ours[key], torch.arange(24).view(2, 4, 3)[key]
    chosen = chosen.flatten(-len(part.event_shape))
    close(part.mean, mean[key])
    close(by_point(part), torch.block_diag(*joint.view(2, 12, 12))[chosen[..., None], chosen[..., None, :]])


def test_the_constructors_match_gpytorch():
    x, means, found = points(5), torch.randn(2, 3, 5), []
    for gp in (covary, gpytorch):
        torch.manual_seed(0)
        batch, Multitask = (
            gp.distributions.MultivariateNormal(means, builders.kernel("rbf_ard", (2, 3), gp)(x).evaluate_kernel()),
            gp.distributions.MultitaskMultivariateNormal,
        )
        built = [
            Multitask.from_batch_mvn(batch),
            Multitask.from_batch_mvn(batch, 0),
            Multitask.from_repeated_mvn(batch[0], 2),
        ]
        built.append(Multitask.from_independent_mvns([batch[0], batch[1]]))
        built.append(
            gp.likelihoods.MultitaskGaussianLikelihood(2, rank=0).initialize(task_noises=torch.tensor([0.1, 0.7]))(
                built[-1]
            )
        )
        found.append([(each.mean, each.variance, each.covariance_matrix) for each in built])
    close(*found)


@both_layouts
@pytest.mark.parametrize("shape", [(4, 1), (1, 3), (2, 4, 1), (2, 1, 3)])
def test_a_mean_that_tasks_or_points_share_is_broadcast_as_in_gpytorch(shape, interleaved):
    mean, matrix, y = torch.randn(shape), normal(interleaved)[0].covariance_matrix, torch.randn(4, 3)
    ours, theirs = (
        gp.distributions.MultitaskMultivariateNormal(mean, matrix, interleaved=interleaved) for gp in (covary, gpytorch)
    )
    whole = MultitaskMultivariateNormal(mean.expand(2, 4, 3), matrix, interleaved=interleaved)
    close([ours.mean, ours.variance, ours.log_prob(y)], [theirs.mean, theirs.variance, whole.log_prob(y)])


@pytest.mark.parametrize("shape", [(5, 1), (1, 5), (13, 1), (2, 3), (0, 1), (1, 0), (12,)])
def test_a_mean_that_cannot_fill_the_covariance_is_refused(shape):
    with pytest.raises(ShapeError, match=rf"multitask mean.*shape \({shape[0]},"):
        MultitaskMultivariateNormal(torch.zeros(shape), torch.eye(12))
