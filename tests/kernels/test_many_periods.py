"""Float32 keeps the phase of an oscillating kernel over thousands of periods."""

import math

import pytest
import torch
from support.precision import Exact, gaussian
from torch.nn.functional import softplus

import covary
from covary import kernels

NOISE = 0.01


def spectral():
    return kernels.SpectralMixtureKernel(1).initialize(mixture_means=1 / 0.7, mixture_scales=1e-5, mixture_weights=1.0)


def damped_wave(gap, raw):
    envelope = torch.exp(-2 * (math.pi * gap * raw["mixture_scales"][0]) ** 2)
    return raw["mixture_weights"] * envelope * torch.cos(2 * math.pi * gap * raw["mixture_means"][0])


KERNELS = {  # each with its formula
    "periodic": (
        lambda: kernels.PeriodicKernel().initialize(period_length=0.7),
        lambda gap, raw: torch.exp(-2 * torch.sin(math.pi * gap / raw["period_length"]) ** 2 / raw["lengthscale"]),
    ),
    "cosine": (
        lambda: kernels.CosineKernel().initialize(period_length=0.35),
        lambda gap, raw: torch.cos(math.pi * gap / raw["period_length"]),
    ),
    "spectral": (spectral, damped_wave),
}


@pytest.mark.parametrize("solver", [None, pytest.param(covary.solvers.StateSpace(), marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", KERNELS)
def test_the_objective_its_gradient_and_predictions_are_float64_s(name, solver):
    build, formula = KERNELS[name]
    x, new = (1400 * torch.rand(420, 1)).float().split([400, 20])
    y = (torch.sin(2 * math.pi * 1.0001 * x[:, 0].double() / 0.7) + NOISE**0.5 * torch.randn(400)).float()
    model = Exact(x, y, build(), gaussian(NOISE), solver).float()
    values = {name[4:]: softplus(raw.double()) for name, raw in model.kernel.named_parameters()}

    def kernel(a, b):
        return formula(a.double() - b.double().T, values)

    noisy, cross = kernel(x, x) + NOISE * torch.eye(400), kernel(new, x)
    expected = torch.distributions.MultivariateNormal(torch.zeros(400), noisy).log_prob(y.double())
    found = 400 * covary.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y)
    assert found.item() == pytest.approx(expected.item(), abs=0.1)
    slopes = (torch.autograd.grad(side, [*model.kernel.parameters()]) for side in (found, expected))
    torch.testing.assert_close(*slopes, rtol=1e-2, atol=1e-2)
    with torch.no_grad():
        prediction, weights = model.eval()(new), torch.linalg.solve(noisy, cross.T)
        variance = kernel(new, new).diagonal() - (cross.T * weights).sum(0)
        assert ((prediction.mean - y.double() @ weights).abs() < 0.1 * variance.sqrt()).all()
        assert ((prediction.variance - variance).abs() < 1e-3 * NOISE).all()
