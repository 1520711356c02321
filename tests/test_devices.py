"""Every family gives the same numbers and the same errors wherever it is, and a file runs wherever it is loaded."""

import copy
import math

import pytest
import torch
from families import EVERY
from oracles import close
from second_device import DEVICE, second_device

import covary
from covary.errors import NanError
from covary.training.families import default_objective

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def prepared(name):
    """The parts after a first call, which may draw starting values."""
    model, x, y, likelihood = EVERY[name]()
    if x is None:
        return model, model.train_inputs, model.train_targets, model.likelihood
    model(x)
    return model, [x], y, likelihood


def moved(parts, device):
    model, inputs, y, likelihood = copy.deepcopy(parts)
    return model.to(device), [x.to(device) for x in inputs], y.to(device), likelihood.to(device)


def objective(model, inputs, y, likelihood):
    if isinstance(model, covary.models.ExactGP):
        params = [inputs] if likelihood._needs_inputs else []
        return covary.ExactMarginalLogLikelihood(likelihood, model)(model(*inputs), y, *params).sum()
    for strategy in model._strategies():
        strategy._announce(torch.arange(inputs[0].shape[-2], device=y.device))
    return default_objective(model, likelihood, 10)(model(*inputs), y).sum()


def results(model, inputs, y, likelihood):
    torch.manual_seed(0)
    value, queries = objective(model, inputs, y, likelihood), [x[..., :3, :].flip(-2) for x in inputs]
    gradients = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
    prediction = model.eval()(*queries)
    found = value, *gradients, prediction.mean, prediction.covariance_matrix
    return [tensor.detach().cpu() for tensor in found]


@pytest.mark.parametrize("name", EVERY)
def test_neither_the_model_s_device_nor_the_default_one_changes_a_number(name):
    parts = prepared(name)
    expected, here = results(*moved(parts, "cpu")), moved(parts, "cpu")
    with second_device():
        close(results(*moved(parts, DEVICE)), expected)
        torch.set_default_dtype(torch.float32)
        with torch.device(DEVICE):
            close(results(*here), expected)


@pytest.mark.parametrize("name", EVERY)
def test_autocast_changes_no_number(name, device, float32):
    def found(lowered):
        model, inputs, y, likelihood = moved(parts, device)
        queries = [x[..., :3, :].flip(-2) for x in inputs]
        torch.manual_seed(0)
        with torch.autocast(device, enabled=lowered):
            value, prediction = objective(model, inputs, y, likelihood), model.eval()(*queries)
            moments = prediction.mean, prediction.variance, prediction.covariance_matrix, prediction.sample()
            frozen = covary.freeze(model)(*queries)
        return value, moments, frozen, torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)

    parts = prepared(name)
    torch.testing.assert_close(found(True), found(False))


@pytest.mark.parametrize("name", EVERY)
def test_an_exported_file_is_free_of_leaks(name, tmp_path):
    covary.export(prepared(name)[0], tmp_path / "gp.pt")
    assert covary.inspect(torch.jit.load(tmp_path / "gp.pt")).leaks == []


@pytest.mark.parametrize("name", ["hadamard", "sgpr"])
def test_an_exported_program_runs_on_another_device(name, tmp_path):
    model, inputs, _, _ = prepared(name)
    expected = covary.freeze(model)(*inputs)
    covary.export(model, tmp_path / "gp.pt2", dtype=torch.float32)
    program = torch.export.load(tmp_path / "gp.pt2")
    assert covary.inspect(program).leaks == []
    module = program.module()
    with second_device():
        found = module.to(DEVICE)(*[(x.float() if x.is_floating_point() else x).to(DEVICE) for x in inputs])
        close([moment.cpu() for moment in found], expected, 1e-4)


@needs_gpu
@pytest.mark.parametrize("name", [name for name in EVERY if name != "deep_gp"])  # a GPU draws other samples
def test_cuda_gives_the_cpu_s_numbers(name):
    parts = prepared(name)
    close(results(*moved(parts, "cuda")), results(*moved(parts, "cpu")), 1e-7)


@needs_gpu
@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("where", ["targets", "inputs", "parameters"])
def test_cuda_raises_on_nan_as_the_cpu_does(name, where):
    model, inputs, y, likelihood = moved(prepared(name), "cuda")
    inputs = getattr(model, "train_inputs", inputs)
    {"targets": y, "inputs": inputs[0], "parameters": list(model.parameters())[-1]}[where].data.fill_(math.nan)
    with pytest.raises(NanError):
        objective(model, inputs, y, likelihood)


@needs_gpu
@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_a_file_from_a_gpu_runs_on_either(suffix, tmp_path):
    model, (x,), _, _ = moved(prepared("deep"), "cuda")
    path, expected = tmp_path / f"gp{suffix}", covary.freeze(model)(x)
    covary.export(model, path)
    module = torch.jit.load(path) if suffix == ".pt" else torch.export.load(path).module()
    close(module(x.cpu()), expected)
    close(module.to("cuda")(x), expected)
