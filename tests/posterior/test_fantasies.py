"""After a prediction, a fantasy model extends what was stored, and equals conditioning on all the data."""

import copy

import pytest
import torch
from support.builders import Moments, family, points
from support.low_rank_models import build as low_rank
from support.oracles import close

import covary
from covary.solvers.problem import Problem

EXACT = ["rbf", "batch", "kronecker", "lcm", "separate_tasks", "opaque"]


def reading(model, query):
    prediction = model(query)
    return prediction.mean, prediction.variance, prediction.covariance_matrix


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-4)])
@pytest.mark.parametrize("members", [(), (3,)])
@pytest.mark.parametrize("name", [*EXACT, "sgpr", "rff", "product"])
@pytest.mark.sweep
def test_every_structure_is_extended(name, members, dtype, tolerance, monkeypatch):
    whole = (family(name, 30) if name in EXACT else low_rank(name)).eval()
    (x,), y, query = whole.train_inputs, whole.train_targets, points(4)
    axis = -2 if isinstance(whole.likelihood, covary.likelihoods.MultitaskGaussianLikelihood) else -1
    model = copy.deepcopy(whole)
    model.set_train_data(x[..., :26, :], y.narrow(axis, 0, 26), strict=False)
    y = y.expand(*members, *y.shape).clone()
    y.narrow(axis, 26, 4).normal_()
    whole.set_train_data(targets=y, strict=False)
    expected = reading(whole, query)

    x, y, query = x.to(dtype), y.to(dtype), query.to(dtype)
    model.to(dtype)(query)
    monkeypatch.setattr(Problem, "condition", None)
    for start, count in [(26, 1), (27, 2), (29, 1)]:
        model = model.get_fantasy_model(x.narrow(-2, start, count), y.narrow(axis, start, count))
    close(reading(model, query), expected, tolerance)
    close(torch.jit.trace(Moments(model), query[:2], check_trace=False)(query), expected[:2], tolerance)


def test_a_float32_factor_is_not_extended_by_a_point_too_precise_for_it(float32):
    x, query = torch.linspace(0, 1, 20), torch.tensor([0.5, 0.501])
    noise = torch.cat([torch.full((20,), 0.1), torch.full((2,), 1e-6)])
    model = family("rbf")
    model.likelihood = covary.likelihoods.FixedNoiseGaussianLikelihood(noise[:20])
    model.set_train_data(x, x.sin(), strict=False)
    model.eval()(query)
    with covary.settings.min_fixed_noise(1e-6):
        fantasy = model.get_fantasy_model(query, query.sin(), noise=noise[20:])
    close(fantasy(query).variance / copy.deepcopy(fantasy)(query).variance, torch.ones(2), 1e-3)


def test_several_tasks_under_one_noise_take_fantasies():
    whole, query = family("kronecker", 9), points(3)
    whole.likelihood = covary.likelihoods.GaussianLikelihood()
    (x,), y, part = whole.train_inputs, whole.train_targets, copy.deepcopy(whole)
    part.set_train_data(x[:6], y[:6], strict=False)
    close(reading(part.eval().get_fantasy_model(x[6:], y[6:]), query), reading(whole.eval(), query))


def test_a_low_rank_posterior_does_not_grow_with_the_data():
    posteriors = [covary.freeze(low_rank("sgpr", n))._pipeline.members[0].posterior for n in (20, 200)]
    assert len({sum(buffer.numel() for buffer in posterior.buffers()) for posterior in posteriors}) == 1
