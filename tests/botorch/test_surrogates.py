"""Fitting the ready-made surrogates."""

import math

import gpytorch
import pytest
import torch
from botorch import acquisition
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Log, Normalize, Standardize
from botorch.models.transforms.input import Warp
from botorch.optim import optimize_acqf
from support.botorch_models import (
    D,
    assert_same,
    data,
    moments,
    sampler,
    standard,
    value_and_gradient,
    variational,
)

from covary.botorch import SaasSurrogate, StandardSurrogate, as_model
from covary.errors import GPInputWarning, NanError, ShapeError

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.BotorchWarning")


@pytest.mark.parametrize(("outputs", "known"), [(1, False), (2, False), (2, True)])
def test_the_standard_fit_finds_botorch_s_optimum(outputs, known):
    x, y = data(outputs, 25)
    given = x, y + 0.2 * torch.randn_like(y), torch.full_like(y, 0.04) if known else None
    ours, theirs = StandardSurrogate(*given), SingleTaskGP(*given)
    report = ours.fit()
    fit_gpytorch_mll(gpytorch.ExactMarginalLogLikelihood(theirs.likelihood, theirs))
    assert report.converged and report.evaluations < 30  # the whole search, by Newton steps
    torch.testing.assert_close(ours.covar_module.lengthscale, theirs.covar_module.lengthscale, rtol=0.02, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_optimising_finds_the_peak(dtype, float32):
    x = 10 * torch.rand(25, 2, dtype=dtype)
    model = StandardSurrogate(x, -(x - 4).square().sum(-1, keepdim=True), input_transform=Normalize(2))
    model.fit()
    bounds = torch.tensor([[0, 0], [10, 10]], dtype=dtype)
    best, _ = optimize_acqf(acquisition.PosteriorMean(model), bounds, q=1, num_restarts=2, raw_samples=32)
    assert best.dtype == dtype and (best - 4).abs().max() < 0.2


def test_a_state_dict_brings_its_transforms_to_other_data():
    (x, y), test = data(), torch.rand(3, D)
    found = []
    for kind in (StandardSurrogate, SingleTaskGP):
        model = kind(x[:6], y[:6], torch.full((6, 1), 0.1))
        model.load_state_dict(kind(x, y, torch.full_like(y, 0.1)).state_dict())
        found.append(moments(model.posterior(test)))
    assert_same(*found)


@pytest.mark.parametrize("kind", [StandardSurrogate, SaasSurrogate])
@pytest.mark.parametrize("trouble", ["repeats", "noiseless repeats", "constant", "one point"])
@pytest.mark.filterwarnings("ignore::covary.errors.NumericalWarning")
def test_awkward_data_gives_a_working_model(kind, trouble):
    x, y = data(n=6)
    x, y = (x[:1], y[:1]) if trouble == "one point" else (x.repeat(2, 1), y.repeat(2, 1))
    y = torch.full_like(y, 7) if trouble == "constant" else y
    model = kind(x, y, torch.zeros_like(y) if trouble == "noiseless repeats" else None)
    model.fit(**({"warmup": 20, "samples": 8, "thinning": 4} if kind is SaasSurrogate else {}))
    assert (model.posterior(x).mean - y).abs().mean() < 0.5
    function = acquisition.qLogNoisyExpectedImprovement(model, x, sampler(), prune_baseline=False)
    assert all(part.isfinite().all() for part in value_and_gradient(function, torch.cat([x[:1], 1 - x])[:, None]))


def test_bad_input_is_named():
    (x, y), model = data(), standard()[0]
    failed = y.index_fill(0, torch.tensor(5), math.nan)
    for kind in (StandardSurrogate, SaasSurrogate):
        with pytest.raises(NanError, match=r"(?s)train_Y holds 1 NaN.*\(5, 0\).*failed trials"):
            kind(x, failed)
    with pytest.raises(NanError, match="failed trials"):
        model.condition_on_observations(x, failed)
    with pytest.raises(NanError, match="outcome transform"):
        StandardSurrogate(x, -y, outcome_transform=Log())
    with pytest.raises(ShapeError, match=r"train_Y is \[12\]"):
        StandardSurrogate(x, y[:, 0])
    with pytest.raises(ShapeError, match="ModelListGP"):
        SaasSurrogate(*data(2))
    with pytest.raises(ValueError, match="would not fit"):
        StandardSurrogate(x, y, input_transform=Warp(D, [0]))
    with pytest.raises(ValueError, match="seen no outcomes"):
        as_model(model.model, outcome_transform=Standardize(1))
    with pytest.raises(TypeError, match="from_gpytorch"):
        as_model(SingleTaskGP(x, y))
    with pytest.raises(TypeError, match="likelihood="):
        as_model(variational()[0].model).posterior(x, observation_noise=True)
    with pytest.raises(IndexError, match="2 output"):
        standard(2)[0].posterior(x, output_indices=[2])


def test_a_surrogate_takes_counts_and_has_gradients_if_it_was_built_under_inference_mode():
    (x, y), test = data(), torch.rand(2, D, requires_grad=True)
    with torch.inference_mode():
        model = StandardSurrogate(x, y.long())
    assert torch.autograd.grad(model.posterior(test).mean.sum(), test)[0].any()


def test_a_failed_refit_keeps_the_draws():
    model = SaasSurrogate(*data())
    model.model._covary_load_draws({"mean_module.raw_constant": torch.randn(3)})
    with pytest.raises(ValueError, match="at least 1"):
        model.fit(thinning=0)
    assert model.batch_shape == (3,)


@pytest.mark.parametrize("kind", [StandardSurrogate, SaasSurrogate])
def test_inputs_far_outside_the_unit_cube_are_warned_of(kind, recwarn):
    x, y = 100 * torch.rand(8, 2), torch.randn(8, 1)
    kind(x, y, input_transform=Normalize(2))
    assert not recwarn
    with pytest.warns(GPInputWarning, match="unit cube"):
        kind(x, y)


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_surrogate_s_variance_follows_the_units_of_small_targets(outputs):
    x, y, query = torch.rand(9, 2), torch.randn(9, outputs), torch.rand(3, 2)
    plain, small = (StandardSurrogate(x, scale * y).posterior(query).variance for scale in (1, 1e-6))
    torch.testing.assert_close(small * 1e12, plain)
