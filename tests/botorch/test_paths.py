"""Sample paths drawn from an adapted model."""

import math

import pytest
import torch
from botorch.acquisition.objective import LinearMCObjective
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.sampling.pathwise import get_matheron_path_model
from support.botorch_models import (
    PAIRS,
    D,
    data,
)

import covary
from covary.botorch import as_model

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.BotorchWarning")


@pytest.mark.parametrize(
    "kind", ["standard", "normalised", "two outputs", "variational", "sampled", "list", "sum of kernels"]
)
@pytest.mark.sweep
def test_drawn_paths_have_the_posterior_s_moments(kind):
    model, x = PAIRS[kind]()[0], torch.rand(4, D)
    paths, posterior = get_matheron_path_model(model, torch.Size([300]))(x), model.posterior(x)
    assert ((paths.mean(0) - posterior.mean).abs() < 0.3 * posterior.variance.sqrt()).all()
    torch.testing.assert_close(paths.std(0), posterior.variance.sqrt(), rtol=0.35, atol=0)
    function = PathwiseThompsonSampling(model, LinearMCObjective(torch.ones(model.num_outputs)))
    assert torch.autograd.gradcheck(function, torch.rand(3, 2, D, requires_grad=True), fast_mode=True)


@pytest.mark.parametrize("kind", ["multitask"])
def test_paths_are_refused_where_the_spectrum_is_unknown(kind):
    model = PAIRS[kind]()[0]
    with pytest.raises(NotImplementedError, match="MaxPosteriorSampling"):
        get_matheron_path_model(model)


def test_a_path_passes_over_masked_targets_and_outlives_a_change_of_its_model():
    x, y = data()
    targets = (y[:, 0] - 3).index_fill(0, torch.tensor([2]), math.nan)
    gp = covary.models.SaasGP(x, targets, 1e-6)
    with covary.settings.observation_nan_policy("mask"):
        path = get_matheron_path_model(as_model(gp))
    gp.covar_module.outputscale = 9.0
    found = path(x)[:, 0]
    assert found.isfinite().all() and (found - targets).nan_to_num().abs().max() < 0.05


def test_a_converted_saas_model_has_paths_and_the_posterior_of_its_source():
    theirs, x = PAIRS["sampled"]()[1], torch.rand(3, 2, D)
    ours = as_model(covary.from_gpytorch(theirs))
    with torch.no_grad():
        torch.testing.assert_close(ours.posterior(x).variance, theirs.posterior(x).variance)
        assert PathwiseThompsonSampling(ours)(x[:, :1]).isfinite().all()


@pytest.mark.parametrize("kind", ["normalised", "two outputs", "sampled"])
def test_sample_paths_of_an_adapter_are_in_its_units(kind):
    model, x = PAIRS[kind]()[0], torch.rand(5, D)
    paths, posterior = covary.sample_paths(model, 400, frequencies=16), model.posterior(x)
    values = paths(x)
    assert values.shape == (400, *posterior.mean.squeeze(-1).shape)
    assert ((values.mean(0) - posterior.mean.squeeze(-1)).abs() < 0.3 * posterior.variance.squeeze(-1).sqrt()).all()
    torch.testing.assert_close(covary.freeze(paths)(x), values)
