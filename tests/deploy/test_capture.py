"""A user's own wrapper goes through each of torch's exporters, and then runs at any size."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
from support import builders, oracles
from support.builders import FAMILIES, Exact, Moments, data, family, points, queries
from support.exporters import by_dynamo_onnx, by_export, by_legacy_onnx, by_trace
from support.oracles import close

import covary
from covary.errors import ExportError

ROUTES = [by_trace, by_export, by_dynamo_onnx, by_legacy_onnx]
every_route = pytest.mark.parametrize("route", ROUTES)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def cell(route, name):
    quick = route is not by_dynamo_onnx or name in ("rbf", "kronecker")
    return pytest.param(route, name, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("route", "name"), [cell(route, name) for route in ROUTES for name in FAMILIES])
@pytest.mark.sweep
def test_every_family_is_captured_in_float64_with_the_wrapper_in_training_mode(route, name):
    wrapper, example = Moments(family(name).eval()), queries(name, 5)
    wrapper(*example)
    captured = route(wrapper, example)
    for size in (1, 30, 70):
        query = queries(name, size)
        # That exporter rounds the Python numbers in a user's own code to float32.
        close(captured(*query), wrapper(*query), 1e-7 if (route, name) == (by_dynamo_onnx, "deep") else 1e-9)


@every_route
@pytest.mark.parametrize("ceremony", [False, True])
@pytest.mark.sweep
def test_flat_float32_inputs_and_a_likelihood_are_captured_past_512_points(route, ceremony, float32):
    class Observed(Moments):
        def forward(self, *inputs):
            out = self.model.likelihood(self.model(*inputs))
            return out.mean, out.variance

    x, query = torch.rand(600), torch.rand(600)
    model = Exact(x, x.sin()).eval()
    with (
        covary.settings.trace_mode(ceremony),
        covary.settings.fast_pred_var(ceremony),
        torch.no_grad() if ceremony else nullcontext(),
    ):
        model(query)
        captured = route(Observed(model), (x,))
    mean, variance = oracles.moments(
        copy.deepcopy(model).double(), x[:, None].double(), x.sin().double(), query[:, None].double()
    )
    close(captured(query), (mean, variance + model.likelihood.noise), 1e-4)
    assert all(output[0].isnan() for output in captured(torch.tensor([math.nan, 0.5])))


@pytest.mark.parametrize("route", [by_trace, by_legacy_onnx])
def test_tracing_needs_no_warm_up(route):
    (x, y), query = data(20), points(7)
    model = Exact(x, y).eval()
    close(route(Moments(model), (points(3),))(query), oracles.moments(model, x, y, query))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.train().eval(),
        lambda model: model.likelihood.raw_noise.data.add_(1),
        lambda model: setattr(model.mean_module, "raw_constant", torch.nn.Parameter(torch.tensor(1.0))),
    ],
)
def test_torch_export_says_what_to_do_instead_of_capturing_a_missing_or_stale_posterior(change):
    model, example = Exact(*data(20)).eval(), (points(3),)
    model(*example)
    change(model)
    with pytest.raises(ExportError, match="Call the model once"):
        by_export(Moments(model), example)
    expected = Moments(model)(*example)
    close(by_export(Moments(model), example)(*example), expected)


@pytest.mark.parametrize("route", [by_trace, by_export, by_legacy_onnx])
def test_a_masked_model_is_captured(route):
    (x, y), query = data(20), points(7)
    model = Exact(x, torch.cat([y[:15], torch.full((5,), math.nan)])).eval()
    with covary.settings.observation_nan_policy("mask"):
        model(query)
        captured = route(Moments(model), (points(3),))
    close(captured(query), oracles.moments(model, x[:15], y[:15], query))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.sweep
def test_a_trace_names_no_device(name):
    graph = torch.jit.trace(covary.freeze(family(name)), queries(name, 5)).inlined_graph
    used = [
        node.sourceRange() for node in graph.nodes() if any(str(value.type()) == "Device" for value in node.inputs())
    ]
    assert not [place for place in used if "new_" not in place and "_like" not in place]


@pytest.mark.parametrize("default", [torch.float32, torch.float64])
def test_a_traced_loss_trains_under_either_default_dtype(default):
    class Loss(Moments):
        def forward(self, targets):
            return covary.ExactMarginalLogLikelihood(self.model.likelihood, self.model)(self.model(x), targets)

    x, y = data(15)
    model = Exact(x, y, builders.kernel("composite"))
    torch.set_default_dtype(default)
    traced = torch.jit.trace(Loss(model), y)
    builders.scrambled(model)
    close(
        builders.gradients(traced(2 * y), model.parameters()),
        builders.gradients(oracles.objective(model, x, 2 * y), model.parameters()),
    )


@pytest.mark.parametrize("route", [by_trace, by_export])
def test_a_model_in_training_mode_is_not_captured_silently(route):
    model = Exact(*data(9))
    with pytest.raises(RuntimeError, match=r"model\.eval\(\)"):
        route(Moments(model), (points(3),))
    with pytest.warns(covary.errors.GPInputWarning, match="training mode"):
        torch.jit.trace(Moments(model), model.train_inputs)


def test_a_model_is_traced_with_priors_that_have_no_mean():
    kernel = covary.kernels.RBFKernel(lengthscale_prior=covary.priors.SmoothedBoxPrior(0.1, 2))
    model, test = Moments(Exact(*data(10), kernel).eval()), points(3)
    close(torch.jit.trace(model, test, check_trace=False)(test)[0], model(test)[0])
