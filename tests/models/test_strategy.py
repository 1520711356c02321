"""A prediction strategy shows the posterior, and a model's own way to predict is honored or refused by name."""

import copy

import pytest
import torch
from covary.models.exact_prediction_strategies import DefaultPredictionStrategy
from torch.testing import assert_close

import covary
from covary.distributions import MultivariateNormal

X, Z = torch.rand(2, 9, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
Y = (3 * X).sin().sum(-1)


class Model(covary.models.ExactGP):
    def __init__(self):
        super().__init__(X, Y, covary.likelihoods.GaussianLikelihood())
        self.kernel = covary.kernels.RBFKernel()
        self.double().eval()

    def forward(self, x, level=1.0):
        return MultivariateNormal(x.new_full(x.shape[:-1], level), self.kernel(x))


class Halved(Model):
    def _get_test_prior_mean_and_covariances(self, train_inputs, test_inputs, **kwargs):
        mean, own, cross, *rest = super()._get_test_prior_mean_and_covariances(train_inputs, test_inputs, **kwargs)
        return mean, own, cross / 2, *rest


class Shifted(DefaultPredictionStrategy):
    def exact_predictive_mean(self, test_mean, test_train_covar):
        return super().exact_predictive_mean(test_mean, test_train_covar) + 7


def by_formula(model, share=1.0):
    both = torch.cat([X, Z]) / model.kernel.lengthscale
    joint = (-0.5 * (both[:, None] - both).square().sum(-1)).exp()
    inverse, cross = (joint[:9, :9] + model.likelihood.noise * torch.eye(9)).inverse(), share * joint[9:, :9]
    return inverse, 1 + cross @ inverse @ (Y - 1), joint[9:, 9:] - cross @ inverse @ cross.T


def test_the_strategy_shows_the_posterior_under_the_keywords_of_the_call():
    model = Model()
    assert model.prediction_strategy is None
    model(Z, level=3.0)
    strategy, inverse = model.prediction_strategy, by_formula(model)[0]
    assert isinstance(strategy, DefaultPredictionStrategy) and strategy.num_train == 9
    assert_close(strategy.mean_cache, inverse @ (Y - 3))
    assert_close(strategy.covar_cache @ strategy.covar_cache.T, inverse)
    assert_close(strategy.lik_train_train_covar.to_dense(), inverse.inverse())


def test_an_overridden_test_prior_gives_the_values_and_gradients_and_follows_a_change():
    model = Halved()
    for model.kernel.lengthscale in (0.3, 0.6):
        found, (_, mean, covariance) = model(Z), by_formula(model, 0.5)
        assert_close((found.mean, found.covariance_matrix), (mean, covariance))
        assert_close(*(torch.autograd.grad(m.sum(), model.kernel.raw_lengthscale) for m in (found.mean, mean)))
    assert_close(copy.deepcopy(model)(Z).mean, mean)


def test_an_assigned_strategy_predicts_until_the_mode_changes():
    model = Model()
    model.prediction_strategy = Shifted([X], model.forward(X), Y, model.likelihood)
    assert_close(model(Z).mean, by_formula(model)[1] + 7)
    with pytest.raises(NotImplementedError, match="Shifted"):
        model.get_fantasy_model(Z, Y)
    assert_close(model.train().eval()(Z).mean, by_formula(model)[1])


def test_a_patch_of_the_class_counts_for_every_model_while_it_lasts(monkeypatch):
    model, unpatched = Model(), DefaultPredictionStrategy.exact_predictive_mean
    before = model(Z).mean
    with monkeypatch.context() as patch:
        patch.setattr(DefaultPredictionStrategy, "exact_predictive_mean", lambda *given: unpatched(*given) + 7)
        assert_close(model(Z).mean, by_formula(model)[1] + 7)
        with pytest.raises(covary.errors.ExportError, match=r"DefaultPredictionStrategy\.exact_predictive_mean"):
            covary.freeze(model)
    assert_close(model(Z).mean, before)


def test_freezing_refuses_either_by_name():
    model = Model()
    model.prediction_strategy = Shifted([X], model.forward(X), Y, model.likelihood)
    for subject, name in [(model, "prediction_strategy"), (Halved(), "_get_test_prior_mean_and_covariances")]:
        with pytest.raises(covary.errors.ExportError, match=name):
            covary.freeze(subject)


def test_a_subclass_that_skips_the_initializer_loads_a_state_dict():
    class OverAnything(covary.models.ExactGP):
        def __init__(self):
            super(covary.models.ExactGP, self).__init__()
            self.train_inputs, self.train_targets, self.prediction_strategy = (["CCO", "CCN"],), Y[:2], None
            self.likelihood = covary.likelihoods.GaussianLikelihood()

    first, second = OverAnything(), OverAnything()
    first.likelihood.noise = 0.25
    second.load_state_dict(first.state_dict())
    assert second.likelihood.noise.item() == pytest.approx(0.25)
