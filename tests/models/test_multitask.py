"""Exact GPs with several outputs: their means, noise, missing targets and lists."""

import math

import gpytorch
import numpy as np
import pytest
import torch
from support import builders
from support.builders import Exact, Moments, data, family, gradients, loss, points
from support.exporters import load
from support.multitask_models import normal, structured
from support.oracles import close
from support.shared import SHARED, needs_shared

import covary
from covary import kernels, likelihoods
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.errors import NanError, ShapeError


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
