"""What a captured model predicts depends neither on how many points it holds nor on the example that captured it.

Users wrap their model and capture it under `trace_mode` and `fast_pred_var`. The sizes here lie on both sides of 512
and 800 points, where GPyTorch changes its algorithm.
"""

import copy
import io

import pytest
import torch
from support import builders, families, oracles
from support.builders import Moments, points
from support.exporters import by_dynamo_onnx, by_legacy_onnx, by_trace, in_runtime
from support.oracles import close

from covary import settings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KERNELS = ["rbf_ard", "matern_52", pytest.param("composite", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def as_users_capture():
    with torch.no_grad(), settings.trace_mode(), settings.fast_pred_var():
        yield


def wrapped(model, *example):
    model.eval()(*example)
    return Moments(model).eval()


def textbook(model, query):
    model = copy.deepcopy(model).double()
    return oracles.moments(model, *model.train_inputs, model.train_targets, query.double())


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("observed", "traced_at"), [(40, 10), (40, 520), (520, 10), (520, 520), (850, 10)])
@pytest.mark.sweep
def test_a_saved_trace_is_the_textbook_posterior_at_any_number_of_points(kernel, observed, traced_at):
    model, example = builders.Exact(*builders.data(observed), builders.kernel(kernel)), points(traced_at)
    trace = by_trace(wrapped(model, example), (example,))
    for count in sorted({1, traced_at, observed, 530}):
        close(trace(query := points(count)), textbook(model, query))


@pytest.mark.parametrize("name", builders.FAMILIES)
@pytest.mark.sweep
def test_every_exact_family_is_traced_when_training_and_test_points_together_are_many(name):
    example, query = builders.queries(name, 500), builders.queries(name, 9)
    wrapper = wrapped(builders.family(name), *example)
    close(by_trace(wrapper, example)(*query), wrapper(*query))


@pytest.mark.parametrize("name", [name for name in families.EVERY if name != "deep_gp"])  # which draws at each call
@pytest.mark.sweep
def test_a_trace_whose_example_is_the_training_data_does_not_assume_it(name):
    model, x, _, _ = families.EVERY[name]()
    example = tuple(own.clone() for own in (model.train_inputs if x is None else [x]))
    query = (example[0].flip(-2), *example[1:])
    model(*example)
    wrapper = wrapped(model, *example)
    close(by_trace(wrapper, example)(*query), wrapper(*query))


def by_onnx_of_fixed_size(module, example, dynamo):
    if dynamo:
        return in_runtime(torch.onnx.export(module, example, verbose=False).model_proto.SerializeToString())
    torch.onnx.export(module, example, blob := io.BytesIO(), dynamo=False)
    return in_runtime(blob.getvalue())


@pytest.mark.parametrize("observed", [pytest.param(40, marks=pytest.mark.slow), 520])
@pytest.mark.parametrize("fixed", [False, True], ids=["any size", "fixed size"])
@pytest.mark.parametrize("dynamo", [False, True], ids=["legacy", "dynamo"])
@pytest.mark.sweep
def test_either_onnx_exporter_writes_the_textbook_posterior_in_float32(dynamo, fixed, observed, float32):
    model, example = builders.Exact(*builders.data(observed)), (points(6),)
    wrapper = wrapped(model, *example)
    if fixed:
        session = by_onnx_of_fixed_size(wrapper, example, dynamo)
    else:
        session = (by_dynamo_onnx if dynamo else by_legacy_onnx)(wrapper, example)
    for count in [6] if fixed else [1, 6, 530]:
        close(session(query := points(count)), textbook(model, query), 1e-4)
