"""A NaN target stops the very first objective, with an error whose first line blames the targets."""

import math

import pytest
import torch
from support import builders, families, served

import covary
from covary.errors import NanError

blames_the_targets = pytest.raises(NanError, match=r"^[^\n]*targets? holds 1 NaN")


@pytest.fixture(autouse=True, params=[True, False], ids=["torch validates", "torch does not"])
def validation(request, monkeypatch):
    """torch checks a distribution's arguments by default, but not after importing Pyro, nor under `python -O`."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", request.param)


def spoil(targets):
    targets[(-1,) * targets.dim()] = math.nan


@pytest.mark.parametrize("name", [name for name in served.FAMILIES if name != "list"])
def test_every_family_refuses_it(name, device):
    objective, targets = families.objective(*served.FAMILIES[name](), device)
    spoil(targets)
    with blames_the_targets:
        objective(targets)


@pytest.mark.parametrize("objective", [covary.ExactMarginalLogLikelihood, covary.mlls.LeaveOneOutPseudoLikelihood])
@pytest.mark.parametrize("count", [40, 850])
def test_the_number_of_points_makes_no_difference(objective, count, device):
    model = builders.Exact(*builders.data(count)).to(device)
    spoil(model.train_targets)
    with blames_the_targets:
        objective(model.likelihood, model)(model(*model.train_inputs), model.train_targets)
