"""A default `fit` finds the optimum beside the truth, where a smooth start would take the signal for noise."""

import math

import numpy as np
import pytest
import torch
from support.stored_fits import Exact, Variational

import covary
from covary import kernels
from covary.training.starts import data_scales

slow = pytest.mark.slow


def far_row(n):
    x = torch.rand(n, 1)
    x[3] = -3e3
    return x, torch.cos(14 * x[:, 0]), lambda: kernels.RBFKernel(), {"base_kernel.lengthscale": 0.15}


def clusters(n):
    x = torch.rand(n, 1) + 500 * torch.randint(3, (n, 1))
    return x, torch.cos(8 * x[:, 0]), lambda: kernels.MaternKernel(), {"base_kernel.lengthscale": 0.3}


def one_input_of_many(n):
    x, lengths = torch.rand(n, 7), torch.tensor([50, 50, 50, 50, 0.1, 50, 50])
    return x, torch.cos(22 * x[:, 4]), lambda: kernels.RBFKernel(ard_num_dims=7), {"base_kernel.lengthscale": lengths}


def sum_of(first, second):
    return lambda: kernels.ScaleKernel(first()) + kernels.ScaleKernel(second())


def two_scales(n):
    x = torch.rand(n, 1)
    truth = {"kernels.0.base_kernel.lengthscale": 0.5, "kernels.1.base_kernel.lengthscale": 0.025}
    signal = 8 * torch.sin(4 * x[:, 0]) + 0.5 * torch.sin(90 * x[:, 0])
    return x, signal, sum_of(kernels.MaternKernel, kernels.RBFKernel), truth


def period_on_a_wave(n):
    x = 30 * torch.rand(n, 1)
    truth = {"kernels.0.base_kernel.period_length": 1.7, "kernels.1.base_kernel.lengthscale": 4.0}
    signal = 6 * torch.cos(x[:, 0] / 2) + torch.sin(2 * math.pi * x[:, 0] / 1.7)
    return x, signal, sum_of(kernels.PeriodicKernel, kernels.MaternKernel), truth


KINDS = far_row, clusters, one_input_of_many, two_scales, period_on_a_wave


def scaled(kernel):
    return kernel if isinstance(kernel, kernels.AdditiveKernel) else kernels.ScaleKernel(kernel)


def exact(x, y, kernel, solver=None):
    model = Exact(x, y, solver=solver)
    model.kernel = scaled(kernel())
    return model


def problem(kind, n, seed=0):
    torch.manual_seed(seed)
    x, signal, kernel, truth = kind(n)
    return x, signal + 0.1 * torch.randn(n), kernel, truth


@pytest.mark.parametrize(("n", "seed"), [(100, 0), *(pytest.param(*c, marks=slow) for c in [(100, 1), (600, 2)])])
@pytest.mark.parametrize("kind", KINDS)
def test_the_optimum_beside_the_truth_is_found(kind, n, seed):
    x, y, kernel, truth = problem(kind, n, seed)
    informed = exact(x, y, kernel).initialize(**{"likelihood.noise": 0.01})
    informed.kernel.initialize(**truth)
    assert n * covary.fit(exact(x, y, kernel)).objective > n * covary.fit(informed).objective - 1


@pytest.mark.parametrize(
    ("solver", "kind"),
    [
        pytest.param(covary.solvers.Vecchia(15), one_input_of_many, marks=slow),
        pytest.param(covary.solvers.Vecchia(15), far_row, marks=slow),
        pytest.param(covary.solvers.StateSpace(), clusters, marks=slow),
        pytest.param(covary.solvers.StateSpace(), period_on_a_wave, marks=slow),
    ],
)
def test_solvers_for_many_rows_start_as_well(solver, kind):
    x, y, kernel, _ = problem(kind, 3000)
    covary.fit(model := exact(x, y, kernel, solver))
    assert model.likelihood.noise.sqrt().item() == pytest.approx(0.1, rel=0.1)


@slow
@pytest.mark.parametrize("kind", [far_row, one_input_of_many, clusters])
@pytest.mark.parametrize("family", ["svgp", "sgpr"])
def test_inducing_point_models_start_as_well(family, kind):
    x, y, kernel, _ = problem(kind, 200)
    if family == "svgp":
        (model := Variational(x[:40])).kernel = scaled(kernel())
        covary.fit(model, x, y, max_iterations=20)
    else:
        model = exact(x, y, kernel)
        model.kernel = kernels.InducingPointKernel(model.kernel, x[:40], model.likelihood)
        covary.fit(model, max_iterations=20)
    assert model.likelihood.noise.sqrt() < 0.2
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_each_member_of_a_batch_gets_the_start_that_suits_it():
    x, batch = torch.rand(80, 4), {"batch_shape": torch.Size([3])}
    y = torch.stack([torch.cos(25 * x[:, 0]), x.sum(-1), torch.cos(25 * x[:, 3])]) + 0.1 * torch.randn(3, 80)
    model = Exact(x, y, likelihood=covary.likelihoods.GaussianLikelihood(**batch))
    model.mean = covary.means.ConstantMean(**batch)
    model.kernel = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=4, **batch), **batch)
    covary.fit(model)
    assert (model.likelihood.noise.sqrt() < 0.15).all()


def test_a_forward_that_takes_only_its_own_rows_is_fitted():
    class Offset(Exact):
        def forward(self, x):
            return super().forward(x) + offsets

    x, y, _, _ = problem(clusters, 420)
    offsets = torch.randn(420)
    covary.fit(model := Offset(x, y + offsets, kernels.RBFKernel()), tolerance=1e-4)
    assert model.likelihood.noise.sqrt() < 0.15


def test_the_ladder_of_scales_skips_empty_space():
    x = np.random.default_rng(0).random((400, 1)) + 1e6 * (np.arange(400)[:, None] % 2)
    ladder = data_scales.scale_ladder(x)[:, 0]
    assert ladder[0] > 1e5 and ladder[1:] == pytest.approx(0.2 / 3 ** np.arange(len(ladder) - 1), rel=0.35)


@pytest.mark.parametrize("seed", range(5))
def test_a_tiny_cycle_shows_under_some_trend(seed):
    random = np.random.default_rng(seed)
    times, period = random.uniform(0, 100, 500), random.uniform(1, 3)
    values = 100 * np.sin(times / 15) + np.sin(2 * np.pi * times / period) + 0.3 * random.normal(size=500)
    assert min(abs(cycle.period / period - 1) for cycle in data_scales.cycles(times, values, 1)) < 2e-3


@pytest.mark.parametrize("offset", [300.0, 1e4])
@pytest.mark.parametrize("terms", ["one", "constant", "scaled sum"])
def test_an_offset_that_a_zero_mean_leaves_is_not_taken_for_noise(terms, offset):
    torch.manual_seed(0)
    x = torch.linspace(0, 1, 80)
    model = Exact(x, offset + torch.sin(9 * x) + 0.1 * torch.randn(80), kernels.RBFKernel())
    model.mean = covary.means.ZeroMean()
    if terms != "one":
        total = model.kernel + kernels.ConstantKernel()
        model.kernel = total if terms == "constant" else kernels.ScaleKernel(total)
    covary.fit(model)
    assert 0.005 < model.likelihood.noise < 0.02


def test_the_loose_tolerance_of_the_starts_does_not_end_the_search():
    torch.manual_seed(0)
    x = 3 * torch.rand(40, 2)
    y = torch.sin(2 * x[:, 0]) + 0.1 * torch.randn(40)
    by_newton, by_lbfgs = Exact(x, y), Exact(x, y)
    by_lbfgs.register_forward_hook(lambda *args: None)
    assert covary.fit(by_lbfgs).objective == pytest.approx(covary.fit(by_newton).objective, abs=1e-6)
