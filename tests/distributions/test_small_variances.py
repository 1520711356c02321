"""The floor on a variance, and jitter, follow the targets' units."""

import copy

import pytest
import torch
from support.precision import (
    VARIATIONAL,
    Exact,
    data,
    exact,
    gaussian,
    smooth,
)

import covary
from covary import kernels, likelihoods, settings
from covary.distributions import MultivariateNormal

pytestmark = pytest.mark.usefixtures("float32")


# Floors and jitter follow the units.


@pytest.mark.parametrize("name", ["rbf", "sgpr", "ski", "tasks", "vecchia", "random_features"])
@pytest.mark.parametrize(("dtype", "unit"), [(torch.float32, 2.0**-14), (torch.float64, 2.0**-30)])
def test_a_predicted_deviation_is_in_the_targets_units(name, dtype, unit):
    model, x = exact(name, 60, 1e-3).to(dtype).eval(), torch.rand(5, 1, dtype=dtype)
    small = copy.deepcopy(model)
    small.set_train_data(targets=unit * model.train_targets)
    scale = next(part for part in small.modules() if isinstance(part, kernels.ScaleKernel))
    scale.outputscale, small.likelihood.noise = unit**2 * scale.outputscale, unit**2 * small.likelihood.noise
    with torch.no_grad():
        torch.testing.assert_close(small(x).stddev / unit, model(x).stddev, rtol=0.02, atol=0)
        torch.testing.assert_close((model(x) * unit).stddev / unit, model(x).stddev)


def test_a_fit_to_small_targets_is_surer_than_the_noise():
    x, y = data(100, 4e-4)
    likelihood = likelihoods.GaussianLikelihood(noise_constraint=covary.constraints.GreaterThan(1e-14))
    covary.fit(model := Exact(x, 1e-3 * y, kernels.ScaleKernel(kernels.RBFKernel()), likelihood))
    assert 1e-6 < model(torch.tensor([[0.5]])).stddev.item() < 2e-5


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_the_floor_is_a_share_of_the_prior_variance_unless_it_is_set(scale):
    x, kernel = torch.linspace(0, 1, 5).double(), smooth().double()
    kernel.outputscale = scale
    model = Exact(x, torch.zeros_like(x), kernel, gaussian(1e-14 * scale).double()).eval()
    torch.testing.assert_close(model(x + 1e-12).variance / scale, torch.full_like(x, 1e-13), rtol=1e-4, atol=0)
    with settings.min_variance(double_value=0.5 * scale):
        assert model(x + 1e-12).variance.tolist() == [0.5 * scale] * 5


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_jitter_is_a_share_of_the_diagonal_unless_it_is_set(scale):
    singular = MultivariateNormal(torch.zeros(3).double(), torch.full((3, 3), scale * 2.0**-2).double() * 4)
    with pytest.warns(covary.errors.NumericalWarning, match="jitter"):
        assert singular.scale_tril[1, 1].item() ** 2 / scale == pytest.approx(2e-8, rel=1e-3)
    with settings.cholesky_jitter(double_value=1e-3 * scale), pytest.warns(covary.errors.NumericalWarning):
        assert singular.scale_tril[1, 1].item() ** 2 / scale == pytest.approx(2e-3, rel=1e-2)


@pytest.mark.filterwarnings("ignore::covary.errors.NumericalWarning")
def test_samples_of_small_targets_have_the_predicted_spread():
    model = exact("rbf", 100, 1e-2)
    model.set_train_data(targets=1e-4 * model.train_targets)
    model.kernel.outputscale, model.likelihood.noise = 1e-8, 1e-10
    with torch.no_grad():
        prediction = model.eval()(torch.linspace(0, 1, 60))
        torch.testing.assert_close(prediction.sample((2000,)).std(0), prediction.stddev, rtol=0.1, atol=0)


@pytest.mark.parametrize("name", ["whitened", "unwhitened", "lmc"])
def test_the_floor_leaves_a_selection_of_a_variational_prediction_alone(name):
    model, rows = VARIATIONAL[name]().double().eval(), torch.tensor([3, 0, 2])
    with torch.no_grad():
        prediction = model(torch.rand(5, 1).double())
        torch.testing.assert_close(prediction[rows].variance, prediction.variance[rows])


def test_a_large_constant_term_does_not_raise_the_variances():
    x, variances = torch.linspace(0, 1, 60).double(), []
    for size in 1e4, 1e9:
        constant = kernels.ConstantKernel().double()
        constant.constant = torch.tensor(size).double()
        model = Exact(x, torch.zeros_like(x), smooth().double() + constant, gaussian(0.01).double()).eval()
        variances.append(model(x + 0.001).variance)
    torch.testing.assert_close(*variances, rtol=0.05, atol=0)
