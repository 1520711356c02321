"""Variational GPs, against GPyTorch and dense formulas."""

import copy
import math
import pickle

import gpytorch
import pytest
import torch
from support.second_device import DEVICE, second_device
from support.svgp import Counts, Coupled, Moments, Ours, Parts, data, gaussian, stirred
from torch.testing import assert_close

import covary
from covary.errors import NanError, NotPSDError, ShapeError

FAMILIES = ["Cholesky", "MeanField", "Delta", "Natural", "TrilNatural"]


class Theirs(Parts, gpytorch.models.ApproximateGP):
    def __init__(self, z, family="Cholesky", strategy="", batch=(), **options):
        self.build(gpytorch, z, family, strategy, batch, **options)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("strategy", ["", "Unwhitened"])
@pytest.mark.parametrize("family", FAMILIES)
def test_objectives_gradients_and_predictions_are_gpytorch_s(family, strategy, batch):
    (x, y), ours = data(), stirred(family, strategy, batch)
    theirs = Theirs(x[:6], family, strategy, batch)
    theirs.load_state_dict(ours.state_dict(), strict=True)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    for objective in ("VariationalELBO", "PredictiveLogLikelihood"):
        found = []
        for gp, model in ((covary, ours), (gpytorch, theirs)):
            model.zero_grad()
            value = getattr(gp.mlls, objective)(gaussian(gp), model, num_data=100, beta=0.7)(model(x), y)
            value.sum().backward()
            found.append((value, {name: p.grad for name, p in model.named_parameters()}))
        assert_close(*found, atol=1e-9, rtol=1e-7)
    for points in (x, x.view(3, 1, 10, 2)):
        got, want = ours.eval()(points), theirs.eval()(points)
        assert_close((got.mean, got.variance), (want.mean, want.variance))
        assert_close(got.covariance_matrix, want.covariance_matrix)


@pytest.mark.parametrize("strategy", ["", "Unwhitened"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_seed_starts_where_gpytorch_does(family, strategy):
    (x, _), states = data(), []
    for kind in (Ours, Theirs):
        torch.manual_seed(1)
        model = kind(x[:6], family, strategy)
        model(x)
        states.append(model.state_dict())
    assert_close(*states, atol=1e-8, rtol=1e-6)


def test_training_an_unwhitened_model_at_its_inducing_points_sees_q_itself():
    strategy = stirred("Cholesky", "Unwhitened").variational_strategy
    got, q = strategy.model(strategy.inducing_points.detach()), strategy.variational_distribution
    assert_close((got.mean, got.covariance_matrix), (q.mean, q.covariance_matrix), atol=1e-14, rtol=0)


def test_one_full_natural_step_at_the_data_gives_the_exact_evidence():
    x, y = data(12)
    model, likelihood = Ours(x, "Natural", jitter_val=1e-12), gaussian()
    elbo = covary.mlls.VariationalELBO(likelihood, model, num_data=12)
    (-elbo(model(x), y)).backward()
    covary.optim.NGD(model.variational_parameters(), num_data=12, lr=1).step()
    covariance = model.kernel(x).to_dense() + likelihood.noise * torch.eye(12)
    assert_close(12 * elbo(model(x), y), torch.distributions.MultivariateNormal(0 * y, covariance).log_prob(y))


def test_each_member_pays_its_own_prior():
    (x, y), model = data(), stirred(batch=(2,))
    model.kernel.register_prior("prior", covary.priors.GammaPrior(2.0, 3.0), "outputscale")
    fit, divergence, prior = covary.mlls.VariationalELBO(gaussian(), model, 50, combine_terms=False)(model(x), y)
    assert_close(prior, torch.distributions.Gamma(2.0, 3.0).log_prob(model.kernel.outputscale) / 50)
    assert_close(covary.mlls.VariationalELBO(gaussian(), model, 50)(model(x), y), fit - divergence + prior)


def test_a_point_mass_has_all_its_density_at_its_point():
    point = covary.distributions.Delta(torch.tensor([1.0, 2.0]), -3.0, event_dim=1).expand([2])
    assert point.log_prob(torch.tensor([[1.0, 2.0], [1.0, 0.0]])).tolist() == [-3, -math.inf]
    assert point.sample([4]).shape == (4, 2, 2)


class Opaque(Ours):
    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x).to_dense())


@pytest.mark.parametrize("kind", [Ours, Coupled, Opaque])
@pytest.mark.parametrize("strategy", ["", "Unwhitened"])
def test_eval_mode_has_the_values_and_gradients_of_training_mode(kind, strategy, small_blocks):
    model, x, found = stirred("Cholesky", strategy, kind=kind), data(11)[0].requires_grad_(), []
    for mode in (True, False, False):
        out = model.train(mode)(x)
        found.append((out.mean, torch.autograd.grad((out.mean * out.variance).sum(), [x, *model.parameters()])))
    assert_close(found[1:], [found[0]] * 2)


def test_no_change_leaves_a_prediction_stale():
    (x, _), model = data(), stirred().eval()
    for parameter in [*model.parameters(), None]:
        before = model(x).mean + model(x).variance
        if parameter is None:
            model.variational_strategy.jitter_val = 0.1
        else:
            parameter.data.mul_(1.1)
        assert not torch.allclose(model(x).mean + model(x).variance, before)
        assert_close(Moments(model)(x), Moments(copy.deepcopy(model).train())(x))


@pytest.mark.parametrize("training", [True, False])
def test_variances_need_no_joint_covariance(training):
    model, x = stirred().train(training), data(200_000)[0]
    assert_close(model(x).variance[-3:], model(x[-3:]).covariance_matrix.diagonal())


def test_a_copy_or_a_pickle_stands_alone():
    (x, _), model = data(), stirred("Natural").eval()
    want, copies = Moments(model)(x), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    copies.append(pickle.loads(pickle.dumps(covary.freeze(model))))
    model.kernel.outputscale = 9.0
    assert_close([Moments(copies[0])(x), Moments(copies[1])(x), copies[2](x)], [want] * 3)


def test_a_strategy_of_one_s_own_runs_in_both_modes():
    class Shifted(covary.variational.VariationalStrategy):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs) + 5.0

    (x, _), model = data(), stirred()
    want = model(x).mean + 5
    model.variational_strategy.__class__ = Shifted
    assert_close([model(x).mean, model.eval()(x).mean], [want] * 2)


@pytest.mark.parametrize("training", [True, False])
def test_bad_input_is_named(training):
    (x, y), model = data(), stirred("Natural").train(training)
    with pytest.raises(NanError, match=r"^targets holds 1 NaN"):
        covary.mlls.VariationalELBO(Counts(), model, 30)(model(x), y.index_fill(0, torch.tensor(3), math.nan))
    with pytest.raises(NanError, match=r"^inputs"):
        model(x / 0)
    with pytest.raises(ShapeError, match="2 feature"):
        model(x[:, :1])
    with pytest.raises(ShapeError, match="squeeze"):
        covary.mlls.VariationalELBO(gaussian(), model, 30)(model(x), y[:, None])
    model.variational_strategy._variational_distribution.natural_mat.data.neg_()
    with pytest.raises(NotPSDError, match="NGD"):
        model(x)
    model.variational_strategy.inducing_points.data[0] = math.nan
    with pytest.raises(NanError, match="inducing_points"):
        model(x)


@pytest.mark.parametrize("training", [True, False])
def test_float32_parameters_follow_float64_data_and_survive_a_large_amplitude(training, float32):
    x, model = data()[0], stirred(jitter_val=1e-4).train(training)
    assert model(x.double()).variance.dtype == torch.float64
    model.kernel.outputscale, model.kernel.base_kernel.lengthscale = 1e6, 300.0
    got, want = Moments(model)(x), Moments(copy.deepcopy(model).double())(x.double())
    assert_close(got, tuple(t.float() for t in want), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize(("family", "strategy"), [("Cholesky", ""), ("Natural", "Unwhitened"), ("MeanField", "")])
def test_a_second_device_gives_the_same_numbers(family, strategy):
    def results(model, device):
        model.to(device)
        value = covary.mlls.VariationalELBO(gaussian().to(device), model, 30)(model(x.to(device)), y.to(device))
        found = (*torch.autograd.grad(value, list(model.parameters())), *Moments(model.eval())(x.to(device)))
        return [t.detach().cpu() for t in found]

    (x, y), model = data(), stirred(family, strategy)
    want = results(copy.deepcopy(model), "cpu")
    with second_device():
        got = results(model, DEVICE)
    assert_close(got, want)
