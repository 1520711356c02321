"""Where all that a model's code reads can be compared, a prediction runs `forward` once, and is still never stale."""

import copy
import random
import types
from unittest import mock

import numpy as np
import pytest
import torch
from support import builders, oracles
from support.oracles import close

from covary.posterior.conditioning import Conditioning
from covary.posterior.probe import ForwardProbe
from covary.posterior.state import StateTable, state_of

# What `forward` multiplies its inputs by, which is 1, and a statement that makes it 2.
SOURCES = {
    "number": ("number", "number = 2.0"),
    "nested list": ("table['a'][0]", "table['a'][0] = 2.0"),
    "longer list": ("len(table['a'])", "table['a'].append(0)"),
    "namespace": ("config.scale", "config.scale = 2.0"),
    "namespace on the model": ("self.config.scale", "config.scale = 2.0"),
    "tensor's data": ("weight", "weight.data.mul_(2)"),
    "array": ("float(array[0])", "array.fill(2)"),
    "helper's global": ("helper()", "number = 2.0"),
    "helper's default": ("helper()", "helper.__defaults__ = (2.0,)"),
    "helper's attribute": ("helper.factor", "helper.factor = 2.0"),
    "helper's code": ("helper()", "helper.__code__ = (lambda by: 2.0).__code__"),
    "another helper": ("helper()", "helper = lambda: 2.0"),
    "shadowed builtin": ("abs(1.0)", "abs = lambda value: 2.0"),
    "rebound library": ("torch.ones(())", "torch = types.SimpleNamespace(ones=lambda shape: 2.0)"),
}
SCRIPT = """
number, table, config, weight, array = 1.0, {{"a": [1.0]}}, types.SimpleNamespace(scale=1.0), torch.ones(1), np.ones(1)
def helper(by=1.0):
    return by * number
helper.factor = 1.0
class Model(Exact):
    def forward(self, x):
        return super().forward(x * {})
"""


def script(expression):
    scope = {"__name__": "script", "Exact": builders.Exact, "types": types, "torch": torch, "np": np}
    exec(SCRIPT.format(expression), scope)
    model = scope["Model"](*builders.data(20)).eval()
    model.config = scope["config"] if "self" in expression else None
    return model, scope


@pytest.mark.parametrize("source", SOURCES)
def test_a_variable_is_compared_without_running_forward_again(source):
    (model, scope), query = script(SOURCES[source][0]), builders.points(3)
    model(query)
    with mock.patch.object(ForwardProbe, "holds_for", side_effect=AssertionError):
        model(query)
    exec(SOURCES[source][1], scope)
    expected = oracles.moments(model, 2 * model.train_inputs[0], model.train_targets, 2 * query)
    close(builders.Moments(model)(query), expected)


@pytest.mark.parametrize("change", ["weight.requires_grad_()", "weight = torch.ones(1, requires_grad=True)"])
def test_a_global_that_comes_to_need_a_gradient_gets_it(change):
    (model, scope), query = script("weight"), builders.points(3)
    model(query)
    exec(change, scope)
    weight = scope["weight"]
    expected = oracles.moments(model, weight * model.train_inputs[0], model.train_targets, weight * query)
    close(
        builders.gradients(sum(builders.Moments(model)(query)), [weight]), builders.gradients(sum(expected), [weight])
    )


class Described(Conditioning):
    condition = points = None


CHANGES = [
    lambda module: setattr(module, "note", random.random()),
    lambda module: vars(module).pop("note", None),
    lambda module: vars(module).setdefault("notes", [{"a": [0]}])[0]["a"].append(1),
    lambda module: module.register_buffer("table", torch.ones(1)),
    lambda module: module.register_parameter("extra", torch.nn.Parameter(torch.ones(1))),
    lambda module: module.add_module("child", torch.nn.Identity()),
    lambda module: module.register_forward_pre_hook(lambda *_: None),
    lambda module: setattr(module, "training", not module.training),
    lambda module: setattr(module, "__class__", type("Other", (type(module),), {"level": 1})),
    lambda module: type(module).__name__ == "Other" and setattr(type(module), "level", random.random()),
    lambda module: None,
]


def test_a_state_table_is_current_only_while_it_lists_what_a_new_walk_would():
    random.seed(0)
    described = Described(builders.Exact(*builders.data(5)), {})
    table, kept = StateTable(described.model, {}), 0
    for _ in range(300):
        random.choice(CHANGES)(random.choice([*described.model.modules()]))
        kept += (is_current := table.is_current(described.model))
        table = table if is_current else StateTable(described.model, {})
        found, expected = table.read(described)[0], state_of(described)
        assert found.keys() == expected.keys() and all(
            found[key] is expected[key] or found[key] == expected[key] for key in found
        )
    assert 20 < kept < 200


class Options(dict):
    pass


@pytest.mark.parametrize("make", [lambda: Options(depth=2), lambda: lambda: None], ids=["dict subclass", "function"])
def test_an_attribute_of_what_the_model_holds_is_never_stale(make):
    (model, _), query = script("self.config.scale"), builders.points(3)
    model.config = make()
    model.config.scale = 1.0
    model(query)
    model.config.scale = 2.0
    expected = oracles.moments(model, 2 * model.train_inputs[0], model.train_targets, 2 * query)
    close(builders.Moments(model)(query), expected)


def test_a_patch_on_a_built_in_class_counts_for_as_long_as_it_lasts():
    model, query, slope = builders.Exact(*builders.data(20)).eval(), builders.points(3), [1.0]
    before = model(query).mean
    with mock.patch.object(type(model.mean_module), "forward", lambda self, x: slope[0] * x[..., 0]):
        for slope[0] in 1.0, 2.0:
            close(model(query).mean, copy.deepcopy(model)(query).mean)
    close(model(query).mean, before)
