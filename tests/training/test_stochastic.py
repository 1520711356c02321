"""`fit` on variational models."""

import math

import pytest
import torch
from support.svgp import Counts, Ours, data, gaussian

import covary
from covary.errors import NanError, ShapeError


def test_fit_finds_the_noise_in_unscaled_data(float32):
    x, y = data(600)
    x, y = 100 * x, 1000 * y + 5000
    model, likelihood = Ours(x[:24], "TrilNatural"), gaussian()
    keys = list(model.state_dict())
    covary.fit(model, x, y, likelihood=likelihood, batch_size=300, max_iterations=100)
    assert not model.training and not likelihood.training
    assert [key for key in model.state_dict() if key != "variational_strategy.fitted_jitter"] == keys
    assert 85 < likelihood.noise.sqrt() < 125
    assert (model(x).mean - y).square().mean().sqrt() < 115


def test_fit_stops_early_near_the_exact_evidence():
    x, y = data(25)
    model = Ours(x, learn_inducing_locations=False)
    model.kernel.requires_grad_(False)
    likelihood = covary.likelihoods.FixedNoiseGaussianLikelihood(0.1 + torch.rand(25))
    report = covary.fit(model, x, y, likelihood=likelihood)
    exact = torch.distributions.MultivariateNormal(model.mean(x), model.kernel(x).to_dense() + likelihood.noise.diag())
    assert report.converged and report.iterations < 300
    assert report.objective == pytest.approx(exact.log_prob(y).item() / 25, abs=1e-3)


def test_fit_is_seeded_and_learns_counts():
    x, _ = data(200)
    rate, found = torch.exp(4 + torch.sin(2 * x[:, 0])), []
    counts = torch.poisson(rate)
    for _ in range(2):
        model, state = Ours(x[:12]), torch.get_rng_state()
        covary.fit(model, x, counts, likelihood=Counts(), batch_size=100, max_iterations=60)
        assert torch.equal(state, torch.get_rng_state())
        found.append(model(x).mean)
        torch.rand(1)
    assert torch.equal(*found)
    assert (found[0] - rate.log()).abs().mean() < 0.3


def test_fit_never_leaves_nan():
    class Fragile(covary.likelihoods.GaussianLikelihood):
        calls = 0

        def expected_log_prob(self, *args):
            self.calls += 1
            return super().expected_log_prob(*args) * (1 if self.calls < 25 else math.nan)

    x, y = data()
    model = Ours(x[:6], "MeanField")
    report = covary.fit(model, x, y, likelihood=Fragile())
    assert not report.converged and math.isfinite(report.objective) and model(x).variance.isfinite().all()


def test_fit_refuses_what_it_cannot_use():
    x, y = data()
    model = Ours(x[:6])
    with pytest.raises(TypeError, match="holds no data"):
        covary.fit(model)
    with pytest.raises(TypeError, match="likelihood="):
        covary.fit(model, x, y)
    with pytest.raises(ShapeError, match="30 rows"):
        covary.fit(model, x, y[:9], likelihood=gaussian())
    with pytest.raises(NanError, match="targets"):
        covary.fit(model, x, y / 0, likelihood=gaussian())


def test_fit_gives_the_points_to_a_likelihood_that_needs_them():
    x, y = data(80)
    x[:, 1] = torch.arange(80) % 2
    likelihood = covary.likelihoods.HadamardGaussianLikelihood(2, task_feature_index=1)
    covary.fit(Ours(x[:12]), x, y + x[:, 1] * torch.randn(80), likelihood=likelihood, max_iterations=40)
    assert likelihood.noise[1] > 3 * likelihood.noise[0]


@pytest.mark.parametrize("kind", [covary.likelihoods.LaplaceLikelihood, covary.likelihoods.StudentTLikelihood])
def test_fit_starts_heavy_tailed_noise_at_the_scale_of_the_targets(kind):
    x, y = data(60)
    model, y = Ours(x[:16]), 5000 + 200 * y
    covary.fit(model, x, y, likelihood=kind(), max_iterations=20)
    assert (model(x).mean - y).abs().mean() < 50


def seasonal(period, kernel):
    torch.manual_seed(0)
    x = 50 * period * torch.rand(600, 1)
    model = Ours(x[:16].clone())
    model.kernel = kernel
    return model, x, torch.sin(2 * math.pi * x[:, 0] / period)


@pytest.mark.parametrize("period", [0.02, 12])
@pytest.mark.parametrize("mixture", [False, True])
@pytest.mark.sweep
def test_fit_finds_a_period_and_stays_on_it(period, mixture):
    kernel = covary.kernels.SpectralMixtureKernel(1) if mixture else covary.kernels.PeriodicKernel()
    model, x, wave = seasonal(period, kernel)
    covary.fit(model, x, wave + 0.1 * torch.randn(600), likelihood=gaussian(), max_iterations=60)
    assert (model(x).mean - wave).square().mean().sqrt() < 0.03


def test_fit_refines_the_period_that_a_classifier_is_given():
    model, x, wave = seasonal(7, covary.kernels.PeriodicKernel().initialize(period_length=7.01))
    labels = (wave > 0).to(x)
    covary.fit(model, x, labels, likelihood=covary.likelihoods.BernoulliLikelihood(), max_iterations=60)
    assert model.kernel.period_length.item() == pytest.approx(7, abs=0.005)
    assert ((model(x).mean > 0) == labels).double().mean() > 0.95
