"""Every family gives the same numbers and the same errors wherever it is, and a file runs wherever it is loaded."""

import math

import pytest
import torch
from support.device_uses import (
    MODELS,
    PLACES,
    USES,
    differentiate_twice,
    export_a_program,
    fantasize,
    freeze,
    moved,
    objective,
    outcome,
    place,
    predict,
    prepared,
    step,
)
from support.families import EVERY
from support.oracles import close
from support.second_device import DEVICE, second_device

import covary
from covary.errors import NanError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::covary.errors.NumericalWarning")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
REFUSED = {
    fantasize: {"deep_gp", "dspp", "grid_strategy", "neighbours", "MeanField", "Delta", "Natural"},
    differentiate_twice: {"Natural"},
}


def cases():
    """Every combination. The quick ones are a step and one other use of each model, in places that take turns."""
    for i, name in enumerate(MODELS):
        quick = {(step, PLACES[i % 4]), (USES[1 + i % (len(USES) - 1)], PLACES[(i + 1) % 4])}
        for use in USES:
            for where in () if name in REFUSED.get(use, ()) else PLACES:
                yield pytest.param(name, use, where, marks=() if (use, where) in quick else pytest.mark.slow)
    for name in ("rbf", "sgpr", "plain"):
        yield from (pytest.param(name, export_a_program, where, marks=pytest.mark.slow) for where in PLACES)


@pytest.mark.parametrize(("name", "use", "where"), list(cases()))
@pytest.mark.sweep
def test_neither_the_model_s_device_nor_the_default_one_changes_a_number(name, use, where, tmp_path):
    torch.set_default_dtype(torch.float32 if where == "apple" else torch.float64)
    parts = prepared(name)
    expected = outcome(use, parts, "cpu", tmp_path)
    with place(where) as device:
        close(outcome(use, parts, device, tmp_path), expected, 2e-3 if where == "apple" else 1e-7)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.sweep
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


# One family for each kind of posterior. The others are slow tests.
SEARCHED = (
    "rbf",
    "hadamard",
    "kronecker",
    "opaque",
    "sgpr",
    "ski",
    "full_grid",
    "plain",
    "neighbours",
    "lmc",
    "deep_gp",
)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in SEARCHED)) for name in EVERY]
)
@pytest.mark.sweep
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
@pytest.mark.parametrize("use", [step, predict, freeze])
@pytest.mark.parametrize("name", [name for name in MODELS if name != "deep_gp"])  # a GPU draws other samples
def test_cuda_gives_the_cpu_s_numbers(name, use, tmp_path):
    parts = prepared(name)
    close(outcome(use, parts, "cuda:0", tmp_path), outcome(use, parts, "cpu", tmp_path), 1e-7)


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
