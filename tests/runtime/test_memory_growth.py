"""Long use does not grow memory."""

import gc
from pathlib import Path

import numpy as np
import pytest
import torch
from support.small_fits import PREDICTORS, X, Y, frozen, model, resource

import covary
from covary.sklearn import GPRegressor

SLOW, LONGEST = pytest.mark.slow, [pytest.mark.slow, pytest.mark.exhaustive]


def growth(action, count):
    """Live objects and resident bytes that ``count`` calls add, after a tenth as many."""

    def after(calls):
        for i in range(calls):
            action(i)
        gc.collect()
        pages = Path("/proc/self/statm")
        resident = int(pages.read_text().split()[1]) * resource.getpagesize() if pages.exists() else 0
        return np.array([len(gc.get_objects()), resident])

    before = after(max(count // 10, 3))
    objects, resident = after(count) - before
    print(f"{count} calls added {objects} objects and {resident / 2**20:.1f} MiB")
    return objects, resident


@PREDICTORS
@pytest.mark.parametrize("count", [60, pytest.param(10_000, marks=SLOW), pytest.param(100_000, marks=LONGEST)])
def test_predictions_do_not_grow_memory(make, count, inputs):
    predictor = make(inputs)
    objects, resident = growth(lambda i: predictor(torch.rand((1, 5, 70)[i % 3], 3)), count)
    assert objects < min(count, 100) and resident < 2**23


@pytest.mark.parametrize(
    "fit",
    [lambda: covary.fit(model(), max_iterations=3), lambda: GPRegressor("linear").fit(X, Y), lambda: frozen(None)],
    ids=["model", "estimator", "freeze"],
)
@pytest.mark.parametrize("count", [4, pytest.param(150, marks=SLOW), pytest.param(1000, marks=LONGEST)])
def test_fits_and_freezes_do_not_grow_memory(fit, count):
    objects, resident = growth(lambda i: fit(), count)
    assert objects < min(count, 100) and resident < 2**23
