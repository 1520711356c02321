"""The steps that `fit` gives inducing points, against the lengthscales and periods that the kernels are given."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.svgp import Ours, gaussian
from torch.testing import assert_close

import covary
from covary import kernels
from covary.training.stochastic import stepper
from covary.training.stochastic.inducing_steps import inducing_step


def prior_of(kernel, features=lambda x: x):
    def prior(x):
        return covary.distributions.MultivariateNormal(torch.zeros(x.shape[:-1]), kernel(features(x)))

    return prior


def step_for(kernel, points, **options):
    with torch.no_grad():
        return inducing_step(prior_of(kernel, **options), points)


def widest(points):
    return 0.3 * points.std(-2, correction=0, keepdim=True)


@given(st.sampled_from([0.5, 1.5, 2.5]), st.lists(st.floats(-4, 2), min_size=1, max_size=5), st.integers(2, 40))
def test_each_axis_steps_by_about_its_own_lengthscale(nu, exponents, count):
    lengths = 10 ** torch.tensor([exponents])
    points = torch.linspace(0, 10, count).unsqueeze(-1).expand(-1, len(exponents))
    step = step_for(kernels.MaternKernel(nu, ard_num_dims=len(exponents)).initialize(lengthscale=lengths), points)
    assert (step <= widest(points).minimum(1.5 * lengths)).all()
    assert (step >= widest(points).minimum(0.3 * lengths)).all()


@pytest.mark.parametrize("cycles", [3, 64, 5000])
def test_a_weak_season_beside_a_strong_trend_keeps_steps_within_its_period(cycles):
    trend = kernels.ScaleKernel(kernels.RBFKernel().initialize(lengthscale=7.0 * cycles)).initialize(outputscale=100.0)
    season = kernels.PeriodicKernel().initialize(period_length=7.0)
    assert 7 / 16 < step_for(trend + season, 7 * cycles * torch.rand(30, 1)) < 7 / 4


def test_a_batch_steps_by_its_shortest_member_and_wide_inputs_by_groups_of_axes():
    lengths = torch.full((2, 1, 40), 100.0)
    lengths[1, 0, 3] = 1e-3
    kernel = kernels.RBFKernel(ard_num_dims=40, batch_shape=torch.Size([2])).initialize(lengthscale=lengths)
    points = torch.rand(2, 10, 40)
    step = step_for(kernel, points)
    assert (step[..., 3] < 2e-3).all()
    assert_close(step[..., 4:19], widest(points)[..., 4:19])


def refusing(x):
    raise ValueError("not these points")


@pytest.mark.parametrize(
    ("kernel", "features"),
    [
        (kernels.LinearKernel, lambda x: x),
        (kernels.LinearKernel, torch.zeros_like),
        (kernels.RBFKernel, lambda x: x + 0.2 * torch.randn_like(x)),
        (kernels.RBFKernel, refusing),
    ],
    ids=["linear", "no variance", "noisy features", "refused"],
)
def test_a_prior_that_shows_no_short_scale_leaves_the_step_to_the_spread(kernel, features):
    points = 1 + torch.rand(20, 1)
    assert_close(step_for(kernel(), points, features=features), widest(points))


def test_steps_shorten_as_a_fit_learns_a_short_lengthscale(monkeypatch):
    steps = []

    def recorded(prior, points):
        steps.append(inducing_step(prior, points))
        return steps[-1]

    monkeypatch.setattr(stepper, "inducing_step", recorded)
    x = 10 * torch.rand(200, 1)
    model = Ours(torch.linspace(0, 10, 40).unsqueeze(-1))
    model.kernel.base_kernel.lengthscale = 1.5
    covary.fit(model, x, torch.sin(2 * math.pi * x[:, 0]), likelihood=gaussian(), max_iterations=60)
    assert steps[-1] < 0.6 * steps[0]


def test_trial_points_leave_running_statistics_alone():
    class Normalised(Ours):
        def forward(self, x):
            return super().forward(self.norm(x))

    batches = []
    for learned in (True, False):
        x = torch.rand(30, 2)
        model = Normalised(x[:5], learn_inducing_locations=learned)
        model.norm = torch.nn.BatchNorm1d(2)
        covary.fit(model, x, x.sum(-1), likelihood=gaussian(), max_iterations=3)
        batches.append(model.norm.num_batches_tracked)
    assert batches[0] == batches[1] > 0
