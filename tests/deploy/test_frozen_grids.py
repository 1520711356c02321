"""A frozen SKI model predicts from its nodes, and holds no training input."""

import pickle

import numpy as np
import pytest
import torch
from support.oracles import close
from support.precision import Exact, gaussian

import covary
from covary import kernels


def ski(dims, batch=(), **options):
    base = kernels.MaternKernel(1.5, batch_shape=torch.Size(batch)).initialize(lengthscale=3.0)
    return kernels.ScaleKernel(kernels.GridInterpolationKernel(base, 30 if dims == 1 else 8, dims, **options))


KERNELS = {  # with the number of features
    "fixed": (1, lambda: ski(1, grid_bounds=[(90, 110)])),
    "dynamic": (1, lambda: ski(1)),
    "plane": (2, lambda: ski(2)),
    "sum": (1, lambda: ski(1) + kernels.LinearKernel().initialize(variance=1e-4)),
    "tasks": (1, lambda: kernels.MultitaskKernel(ski(1), 2)),
    "batch": (1, lambda: ski(1, [2])),
    "missing": (1, lambda: ski(1)),
}


def built(name):
    dims, kernel = KERNELS[name]
    x, tasks = 100 + torch.rand(25, dims), 2 if name in ("tasks", "batch") else None
    y = torch.randn(25, 2) if tasks else torch.randn(25)
    if name == "missing":
        y[3] = torch.nan
    return Exact(x, y, kernel(), gaussian(0.05, tasks)).eval(), x


ORDERS = np.dtype("<f8"), np.dtype(">f8")  # pickle writes Python's floats big-endian


def holds_any(blob, x):
    return any(np.array(value, order).tobytes() in blob for value in x.flatten().tolist() for order in ORDERS)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.sweep
def test_a_pickle_holds_no_input_and_predicts_near_and_far(name):
    model, x = built(name)
    model.solver = covary.solvers.Cholesky()
    with covary.settings.observation_nan_policy("mask" if name == "missing" else "ignore"):
        points = [x[:4] + 0.1, x[:4] + torch.tensor([[-4.0], [0.0], [3.0], [6.0]])]
        expected = [model(each.requires_grad_()) for each in points]
        expected = [(each.mean, each.variance) for each in expected]
        expected = [(*e, *torch.autograd.grad(sum(e).sum(), at)) for e, at in zip(expected, points, strict=True)]
        model.solver = None
        blob = pickle.dumps(covary.freeze(model))
    assert not holds_any(blob, x)
    for at, wanted in zip(points, expected, strict=True):
        found = pickle.loads(blob)(at)
        close((*found, *torch.autograd.grad(sum(found).sum(), at)), wanted, 1e-6)


def test_a_predictor_of_the_mean_alone_reaches_far_too():
    model, x = built("dynamic")
    predictor = covary.freeze(model, variance=False)
    assert not holds_any(pickle.dumps(predictor), x)
    close(predictor(x + 5), model(x + 5).mean, 1e-6)


@pytest.mark.parametrize("name", ["fixed", pytest.param("dynamic", marks=pytest.mark.slow)])
def test_an_exported_file_holds_no_input(name, tmp_path):
    model, x = built(name)
    report = covary.export(model, tmp_path / "gp.pt")
    assert not report.training_data
    assert not holds_any(report.path.read_bytes(), x)
