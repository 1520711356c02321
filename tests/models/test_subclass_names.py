"""A subclass of a model, a strategy or an objective can use any name that is not part of the documented interface."""

import dis
import inspect
from pathlib import Path

import gpytorch
import pytest
import torch
from support import families
from support.oracles import close

import covary
from covary import mlls, models, variational

PACKAGES = [(models, gpytorch.models), (models.deep_gps, gpytorch.models.deep_gps), (mlls, gpytorch.mlls)]
PACKAGES += [(models.deep_gps.dspp, gpytorch.models.deep_gps.dspp), (models.gplvm, gpytorch.models.gplvm)]
PACKAGES += [(variational, gpytorch.variational)]
PEERS = {
    kind: getattr(theirs, name, object)
    for ours, theirs in PACKAGES
    for name, kind in vars(ours).items()
    if inspect.isclass(kind) and issubclass(kind, covary.Module) and kind.__module__.startswith(ours.__name__)
}
SURFACE = (Path(__file__).parents[1] / "surface.txt").read_text()


def assigned_by(kind):
    """The attributes that the methods of a class and its bases set, or name in a string as buffers are."""
    codes = [f.__code__ for base in kind.__mro__ for f in vars(base).values() if inspect.isfunction(f)]
    stored = {step.argval for code in codes for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
    return stored | {value for code in codes for value in code.co_consts if isinstance(value, str)}


def unexplained(names, kind):
    """Those that are neither `covary.Module`'s, GPyTorch's, recorded as public, nor prefixed."""
    # GPyTorch defines the last two hooks on sibling classes, and covary on a shared base.
    known = {*dir(covary.Module()), "_abc_impl", "_cholesky_factor", "_log_likelihood_term"}
    for base in (base for base in kind.__mro__ if base in PEERS):
        known |= {*dir(PEERS[base]), *assigned_by(PEERS[base])}
        known |= {name for name in names if f".{base.__name__}.{name}" in SURFACE}
    return sorted(name for name in set(names) - known if not name.startswith(("_covary_", "__")))


@pytest.mark.parametrize("kind", PEERS, ids=lambda kind: kind.__name__)
def test_a_public_class_has_no_internal_name_without_the_prefix(kind):
    assert unexplained(dir(kind), kind) == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", families.EVERY)
def test_training_predicting_and_freezing_leave_no_internal_name_without_the_prefix(family):
    model, x, _, _ = families.EVERY[family]()
    inputs = model.train_inputs if x is None else [x]
    names = {name for part in model.modules() for name in (*vars(part), *part._modules)}
    model.train()(*inputs)
    model.eval()(*inputs)
    for part in (*model.modules(), *covary.freeze(model).modules()):
        if isinstance(part, tuple(PEERS)):
            # What was there from the start may be the test model's own, but never under a private name.
            own = {name for name in names if not name.startswith("_") and type(part) not in PEERS}
            assert unexplained({*vars(part), *part._modules} - own, type(part)) == [], type(part)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["sgpr", "plain", "unwhitened", "lmc", "dspp"])
def test_a_subclass_s_private_attributes_change_no_prediction(family):
    model, x, _, _ = families.EVERY[family]()
    x = model.train_inputs[0] + 0.1 if x is None else x
    expected = covary.freeze(model)(x)
    names = "_cache _condition _prior _prediction _observed _draws _solver _freeze _frozen _moments _initialize _start"
    for part in model.modules():
        if isinstance(part, tuple(PEERS)):
            vars(part).update(dict.fromkeys([*names.split(), "_samples", "_options", "frozen_posterior"], "my own"))
    close(covary.freeze(model)(x), expected)
    assert torch.isfinite(model.eval()(x).variance).all()
