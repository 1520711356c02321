"""A fit's standard errors are those of the dense formulas, and say so where there are none."""

import math

import pytest
import torch
from support import oracles
from support.builders import Exact

import covary
from covary import constraints, kernels
from covary.training.standard_errors import Estimate, as_table

NAMES = "covar_module.base_kernel.lengthscale", "covar_module.outputscale", "likelihood.noise_covar.noise"
NAMES += ("mean_module.constant",)


def wave(n=80):
    x = 3 * torch.rand(n, 1)
    return x, torch.sin(9 * x[:, 0]) + 0.1 * torch.randn(n)


def gram(x, theta):
    return theta[1] * torch.exp(-0.5 * (x - x.T) ** 2 / theta[0] ** 2) + theta[2] * torch.eye(len(x))


def fitted(model, **options):
    """The values and the errors, each ``[4, ...]``."""
    found = covary.fit(model, **options).estimates
    return [torch.stack([found[name][i].squeeze() for name in NAMES]) for i in range(2)]


def from_the_hessian(x, y, theta):
    hessian = torch.autograd.functional.hessian(lambda t: -oracles.log_density(gram(x, t), y - t[3]), theta)
    return hessian.inverse().diagonal().sqrt()


def test_they_invert_the_average_information_which_is_near_the_hessian():
    x = 10 * torch.rand(150, 1)
    y = torch.linalg.cholesky(gram(x, torch.tensor([0.2, 1, 0.05]))) @ torch.randn(150)
    theta, errors = fitted(Exact(x, y))
    inverse = gram(x, theta).inverse()
    slopes = torch.stack([gram(x, theta + step) - gram(x, theta - step) for step in 1e-6 * torch.eye(4)]) / 2e-6
    directions = slopes @ inverse @ (y - theta[3])
    information = directions @ inverse @ directions.T / 2 + torch.diag(torch.tensor([0, 0, 0, 1]) * inverse.sum())
    torch.testing.assert_close(errors, information.inverse().diagonal().sqrt(), rtol=1e-4, atol=0)
    torch.testing.assert_close(errors, from_the_hessian(x, y, theta), rtol=0.3, atol=0)


def test_a_model_with_code_of_its_own_gets_those_of_the_hessian():
    class Own(kernels.RBFKernel):
        def forward(self, x1, x2, **params):
            return super().forward(x1, x2, **params)

    x, y = wave()
    theta, errors = fitted(Exact(x, y, kernels.ScaleKernel(Own())))
    torch.testing.assert_close(errors, from_the_hessian(x, y, theta), rtol=1e-2, atol=0)


def test_they_are_in_the_data_s_units():
    x, y = wave()
    units = torch.tensor([1e3, 50.0**2, 50.0**2, 50.0])
    torch.testing.assert_close(fitted(Exact(1e3 * x, 50 * y))[1], fitted(Exact(x, y))[1] * units, rtol=1e-2, atol=0)


def test_each_member_of_a_batch_has_its_own_even_with_missing_targets():
    (x, y), batch = wave(), {"batch_shape": torch.Size([2])}
    targets = torch.stack([y, y.where(torch.arange(80) < 50, math.nan)])
    with covary.settings.observation_nan_policy("mask"):
        _, errors = fitted(Exact(x, targets, kernels.ScaleKernel(kernels.RBFKernel(**batch), **batch), batch=(2,)))
    alone = torch.stack([fitted(Exact(x[:n], y[:n]))[1] for n in (80, 50)], -1)
    torch.testing.assert_close(errors, alone, rtol=1e-2, atol=0)


@pytest.mark.filterwarnings("ignore::covary.errors.GPInputWarning")
@pytest.mark.parametrize("is_hooked", [False, True])
def test_there_is_none_at_a_bound_or_for_what_the_data_does_not_determine(is_hooked):
    x, y = wave()
    base = kernels.RBFKernel(ard_num_dims=2)
    likelihood = covary.likelihoods.GaussianLikelihood(noise_constraint=constraints.GreaterThan(0.1))
    model = Exact(torch.cat([x, 0 * x], -1), y, kernels.ScaleKernel(kernels.ScaleKernel(base)), likelihood)
    if is_hooked:
        model.register_forward_hook(lambda *_: None)
    report = covary.fit(model)
    errors = {name: estimate.standard_error for name, estimate in report.estimates.items()}
    relevant, constant = errors["covar_module.base_kernel.base_kernel.lengthscale"].flatten()
    assert 0 < relevant < 0.2 and constant == math.inf and errors["likelihood.noise_covar.noise"].isnan()
    assert errors["covar_module.outputscale"] == errors["covar_module.base_kernel.outputscale"] == math.inf
    assert str(report).count("(not determined)") == 3 and str(report).count("(at a bound)") == 1
    assert f"+- {relevant:.2g}" in str(report)


def test_a_value_is_printed_to_the_precision_of_its_error():
    x, y = wave()
    report = covary.fit(Exact(x, y + 123_456.789))
    value, error = report.estimates["mean_module.constant"]
    printed = str(report).split("mean_module.constant")[1].split()[0]
    assert abs(float(printed) - value) < error / 10


def test_they_are_left_out_unless_a_likelihood_was_maximized_and_they_are_wanted():
    x, y = wave(30)
    model = Exact(x, y)
    assert not covary.fit(model, objective=covary.mlls.LeaveOneOutPseudoLikelihood(model.likelihood, model)).estimates
    assert not covary.fit(Exact(x, y), max_iterations=1).estimates
    assert not covary.fit(Exact(x, y), standard_errors=False).estimates


def test_a_long_tensor_does_not_hide_the_hyperparameters_after_it():
    found = {name: Estimate(torch.ones(size), torch.ones(size)) for name, size in [("long", 40), ("short", 2)]}
    *lines, last = as_table(found)
    assert [line.split()[0] for line in lines] == [*(f"long[{i}]" for i in range(22)), "short[0]", "short[1]"]
    assert "18 more" in last
