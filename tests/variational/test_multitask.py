"""Variational models with several tasks, against GPyTorch and through export."""

import gpytorch
import pytest
import torch
from support import builders
from support.multitask_svgp import build
from support.oracles import close

import covary

every_kind = pytest.mark.parametrize("kind", ["independent", "lmc"])


@every_kind
@pytest.mark.parametrize("indexed", [False, True])
def test_objective_gradients_and_predictions_match_gpytorch(kind, indexed):
    x, y, found = torch.rand(8, 1), torch.randn(8) if indexed else torch.randn(8, 3), []
    options, state = (
        {"task_indices": torch.randint(3, (8,))} if indexed else {},
        builders.scrambled(build(kind)).state_dict(),
    )
    for gp in (covary, gpytorch):
        model = build(kind, gp)
        model.load_state_dict(state)
        likelihood = gp.likelihoods.GaussianLikelihood() if indexed else gp.likelihoods.MultitaskGaussianLikelihood(3)
        value = gp.mlls.VariationalELBO(likelihood, model, num_data=50)(model(x, **options), y)
        results = builders.gradients(value, [parameter for _, parameter in sorted(model.named_parameters())])
        prediction = model.eval()(x, **options)
        found.append([*results, prediction.mean, prediction.variance, prediction.covariance_matrix])
    close(*found, 1e-7)


@every_kind
@pytest.mark.parametrize(
    ("suffix", "classes"), [pytest.param(".onnx", False, marks=pytest.mark.slow), (".pt2", False), (".pt", True)]
)
@pytest.mark.sweep
def test_an_export_is_verified(kind, suffix, classes, tmp_path):
    likelihood = (
        covary.likelihoods.SoftmaxLikelihood(3, 4) if classes else covary.likelihoods.MultitaskGaussianLikelihood(3)
    )
    assert (
        covary.export(builders.scrambled(build(kind)), tmp_path / f"gp{suffix}", likelihood=likelihood).max_error < 1e-9
    )


@every_kind
def test_fit_learns_every_task(kind):
    x = torch.rand(150, 1)
    clean = torch.cat([torch.sin(4 * x), torch.cos(4 * x), -torch.sin(4 * x)], -1)
    model, likelihood = build(kind), covary.likelihoods.MultitaskGaussianLikelihood(3)
    covary.fit(model, x, clean + 0.1 * torch.randn(150, 3), likelihood=likelihood, max_iterations=60)
    assert (model(x).mean - clean).square().mean(0).sqrt().max() < 0.1


@every_kind
def test_fantasies_condition_every_task(kind):
    model, x, y = builders.scrambled(build(kind)).eval(), torch.rand(5, 1), torch.randn(2, 3)
    model.likelihood = covary.likelihoods.MultitaskGaussianLikelihood(3, has_task_noise=False)
    model.likelihood.noise = 0.1
    before = model(x)
    mean, covariance = before.mean.flatten(), before.covariance_matrix
    if not before._interleaved:
        covariance = covariance.reshape(3, 5, 3, 5).permute(1, 0, 3, 2).reshape(15, 15)
    gain = covariance[6:, :6] @ torch.linalg.inv(covariance[:6, :6] + 0.1 * torch.eye(6))
    after = model.get_fantasy_model(x[:2], y)(x[2:])
    close(after.mean.flatten(), mean[6:] + gain @ (y.flatten() - mean[:6]), 1e-4)
    close(after.variance.flatten(), (covariance[6:, 6:] - gain @ covariance[:6, 6:]).diagonal(), 1e-4)
    close(model.variational_strategy.amortized_exact_gp()(x).mean, before.mean)


def test_a_seed_gives_the_samples_that_it_does_in_gpytorch():
    x, state, draws = torch.rand(5, 1), builders.scrambled(build("independent")).state_dict(), []
    for gp in (covary, gpytorch):
        model = build("independent", gp)
        model.load_state_dict(state)
        torch.manual_seed(1)
        draws.append(model.eval()(x).rsample(torch.Size([4])))
    close(*draws, 1e-6)


def test_fit_learns_class_labels():
    x, model = torch.rand(40, 1), build("independent")
    labels, likelihood = x[:, 0] > 0.5, covary.likelihoods.SoftmaxLikelihood(3, 2)
    covary.fit(model, x, labels, likelihood=likelihood, max_iterations=20)
    assert (covary.freeze(model, likelihood=likelihood)(x)[0].argmax(-1) == labels).double().mean() > 0.85


@every_kind
def test_fit_starts_each_task_at_its_own_scale(kind):
    x, model, units = torch.rand(40, 1), build(kind), torch.tensor([1e3, 1.0, 0.1])
    y, likelihood = (5 + torch.sin(4 * x)) * units, covary.likelihoods.MultitaskGaussianLikelihood(3)
    with pytest.raises(covary.errors.ShapeError, match="each of the 3 tasks"):
        covary.fit(model, x, y[:, 0], likelihood=likelihood)
    covary.fit(model, x, y, likelihood=likelihood, max_iterations=20)
    assert ((model(x).mean - y) / units).abs().mean() < 0.15


class Spread(covary.likelihoods.Likelihood):
    def forward(self, f):
        return torch.distributions.Normal(f[..., 0] - f[..., 1], f[..., 2].exp())


class Classes(covary.likelihoods.Likelihood):
    def forward(self, f):
        return torch.distributions.Categorical(logits=f)


def test_a_users_likelihood_of_several_functions_freezes_to_its_expectations():
    x, model = torch.rand(4, 1), build("independent").eval()
    model.covar_module.outputscale = 0.25
    mean, variance = covary.freeze(model)(x)
    spread = variance[:, 0] + variance[:, 1] + torch.exp(2 * mean[:, 2] + 2 * variance[:, 2])
    close(covary.freeze(model, likelihood=Spread())(x), (mean[:, 0] - mean[:, 1], spread), 0.02)
    probs = (mean + variance.sqrt() * torch.randn(50_000, 4, 3)).softmax(-1).mean(0)
    close(covary.freeze(model, likelihood=Classes())(x)[0], probs, 0.004)
