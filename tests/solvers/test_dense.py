"""The dense solver's quick ways agree with autograd through a dense matrix, and wait for a GPU once."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dense_models import TREES, Model, built, plain_step, shaken, step
from support.oracles import close
from support.second_device import DEVICE, second_device
from support.sizes import changed_sizes, without_compiled_loops
from torch.utils._python_dispatch import TorchDispatchMode

import covary
from covary import kernels
from covary.errors import NanError
from covary.solvers.cholesky import solver as cholesky_solver


@settings(max_examples=60)
@given(TREES, st.sampled_from([1, 4]), st.sampled_from([5, 70]), st.booleans(), st.sampled_from([0, 2**15, 2**30]))
def test_tiles_give_autograds_gradient_for_any_tree(tree, d, n, deep, keep):
    torch.manual_seed(0)
    model = shaken(Model(torch.rand(n, d), torch.randn(n), built(tree, d), torch.nn.Linear(d, d) if deep else None))
    with without_compiled_loops(), changed_sizes(CPU_TILE_ENTRIES=1, KEPT_TILE_ENTRIES=keep):
        close(step(model), plain_step(model))


@pytest.mark.parametrize("kind", ["0.5", "1.5", "2.5", "RBFKernel"])
@pytest.mark.parametrize(
    ("d", "spread", "ard", "scaled"), [(1, 1, False, True), (4, 1, True, True), (4, 300, False, False)]
)
@pytest.mark.parametrize("deep", [False, True])
def test_a_small_model_gives_autograds_gradient(kind, d, spread, ard, scaled, deep, monkeypatch):
    monkeypatch.setattr(cholesky_solver, "log_density", None)  # so that the general way cannot be taken
    x, kernel = torch.rand(12, d) + spread * (torch.arange(12) % 2)[:, None], built((kind, ard, ()), d)
    network = torch.nn.Linear(d, d) if deep else None
    model = shaken(Model(x, torch.randn(12), kernels.ScaleKernel(kernel) if scaled else kernel, network))
    expected = plain_step(model)
    close(step(model), expected)
    torch.testing.assert_close(step(model.float()), [each.float() for each in expected], atol=2e-3, rtol=1e-3)


class Waits(TorchDispatchMode):
    """Counts what makes the host wait for a device."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        reads = name in (
            "_local_scalar_dense",
            "equal",
            "nonzero",
            "is_nonzero",
            "_linalg_check_errors",
            "masked_select",
        )
        to_host = name in ("_to_copy", "copy_") and result.is_cpu
        self.count += (reads or to_host) and any(getattr(arg, "device", None) == DEVICE for arg in args)
        return result


def usual(n=150, spread=1.0):
    x, each = spread * torch.rand(n, 4), {"ard_num_dims": 4}
    kernel = (
        kernels.ScaleKernel(kernels.MaternKernel(**each))
        + kernels.RBFKernel(active_dims=[0, 1, 2]) * kernels.RQKernel()
    )
    return shaken(Model(x, torch.randn(n), kernel, torch.nn.Linear(4, 4)))


@pytest.mark.parametrize("entries", [1, 2**18])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_step_waits_for_its_device_once(entries, dtype, set_sizes):
    set_sizes(CPU_TILE_ENTRIES=entries)
    model = usual().to(dtype)
    expected = step(model)
    with second_device():
        step(model.to(DEVICE))
        with Waits() as waits:
            found = step(model)
        torch.testing.assert_close([each.cpu() for each in found], expected)
    assert waits.count == 1


def test_points_too_far_apart_for_the_product_are_noticed_in_that_wait():
    model = usual(20, spread=1e7)
    model.train_inputs[0][10:] = model.train_inputs[0][:10] + 0.3
    expected = step(model)
    with second_device():
        close([each.cpu() for each in step(model.to(DEVICE))], expected)


@pytest.mark.parametrize("where", ["train_inputs", "train_targets", "raw_noise", "raw_constant", "raw_outputscale"])
def test_a_postponed_check_raises_the_same_error(where):
    model = usual(10)
    named = {name.rpartition(".")[2]: parameter for name, parameter in model.named_parameters()}
    (named | {"train_inputs": model.train_inputs[0], "train_targets": model.train_targets})[where].data.view(-1)[-1] = (
        math.nan
    )
    with pytest.raises(NanError, match=where) as here:
        step(model)
    with second_device(), pytest.raises(NanError) as there:
        step(model.to(DEVICE))
    assert str(there.value) == str(here.value)


@pytest.mark.parametrize("lowered", ["autocast", "precision"])
def test_lowered_matrix_products_reach_neither_a_step_nor_a_prediction(lowered, device):
    x = torch.rand(200, 4, dtype=torch.float32, device=device)
    model = Model(x, x.sum(-1), kernels.ScaleKernel(kernels.MaternKernel())).to(device, torch.float32)

    def results():
        trained, joint = step(model.train()), model.eval()(query)
        return [
            *trained,
            model.kernel(x).to_dense(),
            joint.mean,
            joint.variance,
            joint.covariance_matrix,
            *frozen(query),
        ]

    frozen, query = covary.freeze(model), x[:40] + 0.1
    expected = results()
    try:
        torch.set_float32_matmul_precision("medium" if lowered == "precision" else "highest")
        with torch.autocast(device, enabled=lowered == "autocast"):
            found = results()
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(found, expected)


def _summed_in_place(x):
    return torch.zeros_like(x).add_(x)


def _masked_in_place(x):
    shift = torch.ones_like(x)
    shift[:, 0][x[:, 0] > 2] = -2.0  # nowhere near the training inputs, which a recording is checked on
    return x + shift


@pytest.mark.parametrize("network", [_summed_in_place, _masked_in_place])
def test_a_frozen_model_carries_nothing_from_one_call_to_the_next(network):
    model = Model(torch.rand(20, 2), torch.randn(20), kernels.RBFKernel(), network).eval()
    predictor = covary.freeze(model)
    assert predictor._recording.graphs
    with torch.no_grad():
        for x in torch.rand(1, 2), torch.rand(1, 2) + 2, torch.rand(1, 2):
            close(predictor(x), (model(x).mean, model(x).variance))
