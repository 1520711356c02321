"""Several outputs: the distribution in both layouts, the structured solvers, noise, priors and lists."""

import math

import gpytorch
import numpy as np
import pytest
import torch
from support import builders, oracles
from support.builders import Exact, Moments, data, family, gradients, loss, points
from support.exporters import load
from support.oracles import close
from support.shared import SHARED, needs_shared

import covary
from covary import kernels, likelihoods, priors
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.errors import NanError, ShapeError
from covary.testing.models import _LargestTensor

both_layouts = pytest.mark.parametrize("interleaved", [True, False])
structured = pytest.mark.parametrize("name", ["kronecker", "separate_tasks"])


def normal(interleaved, batch=(2,), n=4, t=3):
    """A distribution, and its mean [..., n, t] and covariance [..., n, t, n, t]."""
    mean, root = torch.randn(*batch, n, t), torch.randn(*batch, n * t, n * t)
    joint = (root @ root.mT + torch.eye(n * t)).view(*batch, n, t, n, t)
    laid_out = joint if interleaved else joint.transpose(-1, -2).transpose(-3, -4)
    return (
        MultitaskMultivariateNormal(mean, laid_out.reshape(*batch, n * t, n * t), interleaved=interleaved),
        mean,
        joint,
    )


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


@pytest.mark.parametrize("per_task", [False, True])
@pytest.mark.parametrize(
    "key",
    [(slice(3, 9), slice(6)), (slice(1, 8), slice(None, None, 2)), ([7, 0, 7], slice(2, None)), (4, slice(None))],
    ids=str,
)
def test_any_block_of_a_multitask_matrix_is_the_dense_one(per_task, key):
    x = points(4)
    if per_task:
        kernel = builders.kernel("rbf_ard", (2, 3))
        lazy = MultitaskMultivariateNormal.from_batch_mvn(
            MultivariateNormal(torch.zeros(4), kernel(x))
        ).lazy_covariance_matrix
        dense = torch.einsum("baij,ac->biajc", oracles.kernel_matrix(kernel, x, x), torch.eye(3))
    else:
        kernel = kernels.MultitaskKernel(builders.kernel("rbf_ard"), 3, batch_shape=(2,))
        tasks = torch.arange(3.0)[:, None]
        factors = (
            oracles.kernel_matrix(kernel.data_covar_module, x, x),
            oracles.kernel_matrix(kernel.task_covar_module, tasks, tasks),
        )
        lazy, dense = kernel(x), torch.einsum("ij,bac->biajc", *factors)
    close(lazy[(..., *key)].to_dense(), dense.reshape(2, 12, 12)[(..., *key)])


@structured
@pytest.mark.parametrize("batch", [(), (3,)])
def test_structured_solvers_equal_the_dense_one(name, batch):
    found = []
    for solver in (None, covary.solvers.Cholesky()):
        model = family(name)
        model.covar_module, model.solver = kernels.ScaleKernel(model.covar_module), solver
        model.set_train_data(targets=torch.randn(*batch, 30, 2), strict=False)
        query, parameters = points(5).requires_grad_(), list(model.parameters())
        slopes = torch.autograd.grad(loss(model).sum(), parameters, create_graph=True)
        results = gradients(loss(model), parameters) + gradients(sum(slope.sum() for slope in slopes), parameters)
        prediction = model.eval()(query)
        results += [
            prediction.covariance_matrix,
            prediction[..., 1:, 0].variance,
            *gradients(prediction.mean + prediction.variance, [query]),
        ]
        found.append(results + gradients(sum(Moments(model)(query.detach())), parameters))
    close(*found)


@structured
def test_structured_solvers_form_no_joint_matrix(name):
    model = family(name, 100)
    with _LargestTensor() as largest:
        loss(model).backward()
        prediction = model.likelihood(model.eval()(points(20)))
        assert prediction.variance.shape == (20, 2)
    assert largest.entries < 200**2


@structured
def test_fantasies_and_missing_targets_condition_on_what_is_there(name):
    whole, part, query = family(name, 12).eval(), family(name, 12).eval(), points(4)
    (x,), y = whole.train_inputs, whole.train_targets
    part.set_train_data(x[:10], y[:10], strict=False)
    close(Moments(part.get_fantasy_model(x[10:], y[10:]))(query), Moments(whole)(query))
    y[10:] = math.nan
    with pytest.raises(NanError, match=r"train_targets holds 4 NaN values of 24, the first at index \(10, 0\)"):
        whole(query)
    with covary.settings.observation_nan_policy("mask"):
        close([*Moments(whole)(query), loss(whole.train())], [*Moments(part)(query), loss(part.train())])
    part.set_train_data(targets=y[:10].T, strict=False)
    with pytest.raises(ShapeError, match="10 points and 2 tasks"):
        loss(part)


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


@pytest.mark.parametrize("suffix", [".pt", *[pytest.param(s, marks=pytest.mark.slow) for s in (".pt2", ".onnx")]])
@pytest.mark.parametrize("shared", ["tasks", "points"])
def test_a_model_with_a_shared_mean_predicts_and_exports_at_any_size(shared, suffix, tmp_path):
    class Shared(torch.nn.Module):
        def __init__(self, expanded):
            super().__init__()
            self.expanded, self.level = expanded, torch.nn.Parameter(torch.tensor([[0.5, -1.0]]))

        def forward(self, x):
            mean = x[..., :2] @ self.level.T if shared == "tasks" else self.level
            return mean.expand(len(x), 2) if self.expanded else mean

    model, whole = family("kronecker"), family("kronecker")
    model.mean_module, whole.mean_module = Shared(False), Shared(True)
    close(*([loss(each), *gradients(loss(each), each.parameters())] for each in (model, whole)))
    covary.export(model, tmp_path / f"gp{suffix}")
    for predict in (Moments(model.eval()), covary.freeze(model), load(tmp_path / f"gp{suffix}")):
        for query in map(points, (1, 2, 9)):
            close(predict(query), Moments(whole.eval())(query))


def test_a_model_may_return_the_other_layout():
    model, query = family("separate_tasks"), points(4)
    expected = [loss(model), *Moments(model.eval())(query)]

    def forward(x):
        batch = MultivariateNormal(model.mean_module(x), model.covar_module(x))
        return MultitaskMultivariateNormal.from_independent_mvns([batch[0], batch[1]])

    model.forward = forward
    close([loss(model.train()), *Moments(model.eval())(query)], expected)
    close(torch.jit.trace(Moments(model), points(3))(query), expected[1:])


@structured
def test_tasks_in_different_units_are_fitted(name):
    x = points(40)
    y = torch.stack([1e3 + 100 * torch.sin(5 * x[:, 0]), torch.cos(5 * x[:, 0])], -1) + torch.tensor(
        [5, 0.05]
    ) * torch.randn(40, 2)
    model = builders._FAMILIES[covary][name](40)
    model.set_train_data(x, y)
    if name == "separate_tasks":
        model.covar_module = builders.KERNELS["matern_52"](kernels, batch_shape=(2,))
    else:
        model.covar_module = kernels.MultitaskKernel(kernels.MaternKernel(ard_num_dims=4), 2)
    covary.fit(model, tolerance=1e-6)
    assert ((model(x + 1e-6).mean - y).std(0) < torch.tensor([7, 0.07])).all()


@pytest.mark.parametrize("options", [{}, {"rank": 2}, {"has_task_noise": False}, {"has_global_noise": False}], ids=str)
def test_multitask_noise_and_metrics_match_gpytorch(options):
    (_, mean, joint), y, found = normal(True, ()), torch.randn(4, 3), []
    state = builders.scrambled(
        gpytorch.likelihoods.MultitaskGaussianLikelihood(3, noise_prior=gpytorch.priors.GammaPrior(2.0, 3.0), **options)
    ).state_dict()
    for gp in (covary, gpytorch):
        likelihood = gp.likelihoods.MultitaskGaussianLikelihood(
            3, noise_prior=gp.priors.GammaPrior(2.0, 3.0), **options
        )
        likelihood.load_state_dict(state)
        latent = gp.distributions.MultitaskMultivariateNormal(mean, joint.view(12, 12))
        results = [
            likelihood(latent).covariance_matrix,
            likelihood(y).stddev,
            likelihood.expected_log_prob(y, latent),
            likelihood.log_marginal(y, latent),
        ]
        found.append(
            results
            + [
                getattr(gp.metrics, metric)(latent, y)
                for metric in gpytorch.metrics.__all__
                if "standardized_mean" not in metric
            ]
        )
    close(*found, 1e-7)


def test_each_task_of_a_hadamard_model_has_its_own_noise():
    model, noise = family("hadamard"), torch.tensor([0.1, 0.2, 0.4])
    (x, task), y, query = model.train_inputs, model.train_targets, builders.queries("hadamard", 4)
    model.likelihood = likelihoods.FixedNoiseGaussianLikelihood(noise[task[:, 0]])
    expected = [loss(model), *Moments(model.eval())(*query)]
    model.likelihood = likelihoods.HadamardGaussianLikelihood(3).initialize(noise=noise)
    model.likelihood.load_state_dict(
        gpytorch.likelihoods.HadamardGaussianLikelihood(3).state_dict() | model.likelihood.state_dict()
    )
    value = covary.ExactMarginalLogLikelihood(model.likelihood, model)(model.train()(x, task), y, [task])
    close([value, *Moments(model.eval())(*query)], expected)
    close(covary.freeze(model, likelihood=model.likelihood)(*query)[1], expected[2] + noise[query[1][:, 0]])
    assert covary.fit(model, max_iterations=5).objective > value


def test_lkj_priors_match_gpytorch_and_sample_their_support():
    deviations, ours = priors.SmoothedBoxPrior(0.5, 2.0, 0.3), priors.LKJPrior(3, 1.5)
    theirs = gpytorch.priors.LKJCovariancePrior(3, 1.5, gpytorch.priors.SmoothedBoxPrior(0.5, 2.0, 0.3))
    matrices, correlations = priors.LKJCovariancePrior(3, 1.5, deviations).sample((4,)), ours.sample((4000,))
    close(priors.LKJCovariancePrior(3, 1.5, deviations).log_prob(matrices), theirs.log_prob(matrices))
    close(ours.log_prob(correlations[:3]), gpytorch.priors.LKJPrior(3, 1.5).log_prob(correlations[:3]))
    close(correlations[:, 0, 1].var().item(), 1 / (2 * 1.5 + 3 - 1), 0.02)


def test_a_list_of_models_is_its_members():
    members, query = [builders.scrambled(Exact(*data(n))) for n in (6, 9)], points(3)
    models = covary.models.IndependentModelList(*members)
    objective = covary.mlls.SumMarginalLogLikelihood(models.likelihood, models)
    close(objective(models(*models.train_inputs), models.train_targets), (loss(members[0]) + loss(members[1])) / 2)
    new = data(2)
    fantasies = models.eval().get_fantasy_model([new[0]] * 2, [new[1]] * 2)
    found = fantasies.likelihood(*fantasies(query, query))[1]
    close(found.variance, members[1].likelihood(members[1].get_fantasy_model(*new)(query)).variance)
    peer = gpytorch.models.IndependentModelList(builders.PeerExact(*data(2)), builders.PeerExact(*data(2)))
    assert not peer.load_state_dict(models.state_dict()).missing_keys


def test_kronecker_and_block_operators_match_torch():
    a, b, blocks = torch.randn(2, 3), torch.randn(2, 2), torch.randn(3, 2, 2)
    close(covary.operators.KroneckerProductLinearOperator(a, b, b).to_dense(), torch.kron(torch.kron(a, b), b))
    close(covary.operators.BlockDiagLinearOperator(blocks).to_dense(), torch.block_diag(*blocks))


@needs_shared
def test_coregionalisation_predicts_jura_cadmium_within_0_47():
    known, hidden = (
        np.genfromtxt(SHARED / f"data/jura_{name}.csv", delimiter=",", names=True)
        for name in ("prediction", "validation")
    )
    x, y = (
        torch.tensor(np.concatenate([[table[c] for c in columns] for table in (known, hidden)], 1).T)
        for columns in (("Xloc", "Yloc"), ("Cd", "Ni", "Zn"))
    )
    logs = y.log()
    logs[len(known) :, 0] = math.nan
    model = builders._FAMILIES[covary]["kronecker"](5)
    model.likelihood, model.mean_module = (
        likelihoods.MultitaskGaussianLikelihood(3, rank=3),
        covary.means.MultitaskMean(covary.means.ConstantMean(), 3),
    )
    model.covar_module = kernels.MultitaskKernel(kernels.MaternKernel(0.5), 3, rank=2)
    model.set_train_data(x[: len(known)], logs[: len(known)], strict=False)
    covary.fit(model)
    model.set_train_data(x, logs, strict=False)
    with covary.settings.observation_nan_policy("mask"):
        median = model(x[len(known) :]).mean[:, 0].exp()
    error = (median - y[len(known) :, 0]).abs().mean().item()
    assert error <= 0.47
