"""Targets with bounds, and targets that pile up on them."""

import numpy as np
import pandas as pd
import pytest
import torch

from covary.automatic.fitting import fit_regression
from covary.automatic.targets import support_of

BAND = [0.025, 0.975]


def predicted(x, y, new=None):
    model = fit_regression(x, y)
    return model.predict(model.encode(x if new is None else new))[0]


@pytest.mark.parametrize("kind", ["counts", "claims", "series"])
def test_a_target_that_is_mostly_zero_keeps_its_mean_and_deviation(kind):
    random = np.random.default_rng(0)
    x = pd.DataFrame({"x": pd.date_range("2020", periods=120) if kind == "series" else random.uniform(size=120)})
    y = random.poisson(0.15, 120) * (random.gamma(2, 500, 120) if kind == "claims" else 1)
    prediction = predicted(x, y)
    assert prediction.mean.mean().item() == pytest.approx(y.mean(), rel=0.1)
    assert prediction.variance.mean().sqrt().item() == pytest.approx(y.std(), rel=0.3)
    assert (prediction.quantiles(BAND)[:, 0] == 0).all()


@pytest.mark.parametrize("kind", ["floor", "ceiling", "share", "negative"])
def test_intervals_keep_to_the_bounds_and_hold(kind):
    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, (360, 1))
    f = 2 * x[:, 0] + 0.4 * random.normal(size=360)
    y, low, high = {
        "floor": (f.clip(0), 0, np.inf),
        "ceiling": ((90 + 10 * f).clip(None, 100), 0, 100),
        "share": (1 / (1 + np.exp(-f)), 0, 1),
        "negative": (-np.exp(f), -np.inf, 0),
    }[kind]
    lower, upper = predicted(x[:60], y[:60], x[60:]).quantiles(BAND).numpy().T
    assert low <= lower.min() and upper.max() <= high
    assert np.mean((lower <= y[60:]) & (y[60:] <= upper)) > 0.88


def test_repeats_alone_make_no_ceiling():
    assert support_of(torch.arange(1.0, 7.0).repeat(10))[:2] == (0, np.inf)
    assert support_of(torch.tensor([0.0, 1.0]).repeat(10))[:2] == (0, 1)
