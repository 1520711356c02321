"""Random kernel trees, batches, dtypes and sizes, against NumPy and autograd. STRESS=50 tries 50 times as many."""

import copy
import os
import tempfile
from contextlib import nullcontext
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dense_models import Model, built, shaken, step
from support.exporters import load
from support.oracles import kernel_matrix, log_density
from support.sizes import changed_sizes, without_compiled_loops

import covary
from covary import kernels

EFFORT = int(os.environ.get("STRESS", "1"))
SINGLE, DOUBLE = torch.float32, torch.float64
DTYPES = st.sampled_from([(DOUBLE, DOUBLE), (SINGLE, SINGLE), (SINGLE, DOUBLE), (DOUBLE, SINGLE)])  # parameters, data
BATCHES = st.sampled_from([(), (), (), (), (1,), (2,), (3, 1)])
KINDS = ["0.5", "1.5", "2.5", "RBFKernel", "RQKernel", "LinearKernel", "PeriodicKernel"]
LEAVES = st.tuples(st.sampled_from(KINDS), st.booleans(), BATCHES)
TREES = st.recursive(
    LEAVES,
    lambda tree: st.tuples(st.sampled_from("+*"), tree, tree) | st.tuples(st.just("scale"), tree, BATCHES),
    max_leaves=4,
)


@st.composite
def models(draw):
    tree, d, n = draw(TREES), draw(st.sampled_from([1, 2, 3, 9])), draw(st.sampled_from([1, 2, 3, 17, 70]))
    batch, (own, data) = draw(BATCHES), draw(DTYPES)
    torch.manual_seed(draw(st.integers(0, 999)))
    x = torch.rand(*batch, n, d, dtype=data)
    model = shaken(Model(x, torch.randn(*batch, n, dtype=data), built(tree, d)))
    for part in model.children():
        part.to(own)
    return model, 1e-9 if own == data == DOUBLE else 2e-4


def matrix(kernel, a, b):
    def value(name):
        return getattr(kernel, name).detach().double().numpy()

    if isinstance(kernel, kernels.ScaleKernel):
        return value("outputscale")[..., None, None] * matrix(kernel.base_kernel, a, b)
    if isinstance(kernel, kernels.AdditiveKernel | kernels.ProductKernel):
        parts = [matrix(part, a, b) for part in kernel.kernels]
        return reduce(np.add if isinstance(kernel, kernels.AdditiveKernel) else np.multiply, parts)
    if isinstance(kernel, kernels.LinearKernel):
        return (a * value("variance")) @ b.swapaxes(-1, -2)
    gap, scale = a[..., :, None, :] - b[..., None, :, :], value("lengthscale")[..., None, :]
    if isinstance(kernel, kernels.PeriodicKernel):
        return np.exp(-2 * (np.sin(np.pi * gap / value("period_length")[..., None, :]) ** 2 / scale).sum(-1))
    r2 = ((gap / scale) ** 2).sum(-1)
    if isinstance(kernel, kernels.RQKernel):
        return (1 + r2 / (2 * value("alpha")[..., None])) ** -value("alpha")[..., None]
    if isinstance(kernel, kernels.RBFKernel):
        return np.exp(-r2 / 2)
    s = np.sqrt(2 * kernel.nu * r2)
    return {0.5: 1, 1.5: 1 + s, 2.5: 1 + s + s**2 / 3}[kernel.nu] * np.exp(-s)


def check(predict, model, tolerance, sizes):
    """Half of the test points are training points, where distances and variances are at their smallest."""
    (train,), level = model.train_inputs, model.mean.constant.item()
    x, y = train.double().numpy(), model.train_targets.double().numpy()
    inverse = np.linalg.inv(matrix(model.kernel, x, x) + model.likelihood.noise.item() * np.eye(x.shape[-2]))
    for size in sizes:
        query, known = 1.4 * torch.rand(size, x.shape[-1], dtype=train.dtype) - 0.2, train.flatten(0, -2)[: size // 2]
        query[: len(known)] = known
        mean, variance = (each.detach().numpy() for each in predict(query))
        points = query.double().numpy()
        cross, prior = matrix(model.kernel, points, x), matrix(model.kernel, points, points).diagonal(0, -2, -1)
        weights, slack = cross @ inverse, tolerance * max(1, prior.max())
        expected = level + (weights * (y - level)[..., None, :]).sum(-1)
        assert mean.shape == variance.shape == expected.shape
        assert np.abs(mean - expected).max() < slack
        assert np.abs(variance - prior + (weights * cross).sum(-1)).max() < slack
        assert (variance > 0).all() and (variance <= prior * (1 + tolerance) + 1e-6).all()


@settings(max_examples=8 * EFFORT)
@given(models())
def test_eager_and_frozen_predictions_are_the_dense_formula_s(case):
    model, tolerance = case
    check(lambda x: (model(x).mean, model(x).variance), model.eval(), tolerance, [1, 3, 65])
    check(covary.freeze(model), model, tolerance, [1, 1, 2, 7, 64, 65, 1])


@pytest.mark.parametrize(
    ("suffix", "count"), [(".pt", 2), *[pytest.param(s, 10, marks=pytest.mark.slow) for s in (".pt2", ".onnx")]]
)
def test_exported_predictions_are_the_dense_formula_s(suffix, count):
    @settings(max_examples=count * EFFORT)
    @given(models())
    def run(case):
        model, tolerance = case
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model" + suffix)
            report = covary.export(model, path, example=model.train_inputs[0].flatten(0, -2))
            loaded = load(path)
        check(lambda x: loaded(x.to(report.dtype)), model, tolerance, [1, 2, 70])

    run()


@settings(max_examples=50 * EFFORT)
@given(models(), st.booleans())
def test_the_tuned_gradient_is_autograd_s_in_any_dtypes(case, tiled):
    model, tolerance = case
    wide = copy.deepcopy(model).double()
    (x,), y = wide.train_inputs, wide.train_targets
    gram = kernel_matrix(wide.kernel, x, x) + wide.likelihood.noise * torch.eye(x.shape[-2])
    value = log_density(gram, y - wide.mean.constant).sum() / y.shape[-1]
    expected = [value, *torch.autograd.grad(value, list(wide.parameters()))]
    with changed_sizes(CPU_TILE_ENTRIES=1), without_compiled_loops() if tiled else nullcontext():
        torch.testing.assert_close(step(model), expected, atol=tolerance, rtol=tolerance, check_dtype=False)
