"""A second fit of a model is as good as a new model's, whatever the first one found."""

import copy

import pytest
import torch
from support.oracles import close
from support.stored_fits import Exact

import covary

X = torch.rand(400, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
NOISE = torch.randn(400, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
Y = torch.sin(6 * X[:, 0]) + torch.cos(5 * X[:, 1]) + 0.05 * NOISE
EARLIER = {
    "one row": (X[:1], Y[:1]),
    "constant targets": (X[:5], 0 * Y[:5]),
    "an idle input": (X[:30], torch.sin(6 * X[:30, 0])),
    "other inputs": (1e-3 * X[:30], Y[:30]),
    "other targets": (X[:30], 1e6 * Y[:30] + 1e8),
}


@pytest.mark.parametrize("count", [40, 400])
@pytest.mark.parametrize("earlier", EARLIER)
def test_a_refit_does_not_stay_where_other_data_left_it(earlier, count):
    covary.fit(model := Exact(*EARLIER[earlier]))
    model = copy.deepcopy(model)
    model.set_train_data(X[:count], Y[:count], strict=False)
    close(covary.fit(model).objective, covary.fit(Exact(X[:count], Y[:count])).objective, 1e-5)


def test_a_refit_goes_on_from_the_earlier_result():
    model = Exact(X[:40], Y[:40])
    found = [covary.fit(model, max_iterations=1).objective for _ in range(8)]
    assert found[0] < found[1] < found[2]
    close(found[-1], covary.fit(Exact(X[:40], Y[:40])).objective, 1e-3)


def test_a_value_that_is_set_between_fits_is_the_start():
    covary.fit(model := Exact(X[:40], Y[:40]))
    model.kernel.base_kernel.lengthscale = 1e-6  # where it has no gradient
    covary.fit(model)
    close(1e6 * model.kernel.base_kernel.lengthscale, torch.ones(1, 2), 1e-3)
