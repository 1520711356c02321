"""A file works in blocks wherever its rows are independent, and nowhere else."""

import pytest
import torch
from support import oracles
from support.builders import Exact, Moments, data, family, points, queries
from support.exporters import load
from support.oracles import close
from torch.utils._python_dispatch import TorchDispatchMode

import covary
from covary._runtime import sizes

slow = pytest.mark.slow
SUFFIXES = [".pt", pytest.param(".pt2", marks=slow), pytest.param(".onnx", marks=slow)]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(sizes, "EXPORT_BLOCK_ENTRIES", 0)
    monkeypatch.setattr(sizes, "EXPORT_MIN_BLOCK_POINTS", 8)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_any_number_of_rows_and_batches_gives_the_dense_posterior(suffix, tmp_path):
    model = Exact(*data(9))
    file = load(covary.export(model, tmp_path / f"gp{suffix}", example=points(2, 3)).path)
    for shape in [(1, 1), (1, 7), (1, 8), (1, 9), (2, 16), (3, 41), (19, 1), (19, 3)]:
        query = points(*shape)
        close(file(query), oracles.moments(model, *model.train_inputs, model.train_targets, query), 1e-10)
    for shape in [(2, 0), (0, 5), (0, 0)]:
        assert [y.shape for y in file(points(*shape))] == [shape, shape]


@slow
@pytest.mark.parametrize("suffix", [".pt", ".pt2", ".onnx"])
@pytest.mark.parametrize("name", ["hadamard", "kronecker", "batch", "opaque"])
def test_gradients_tasks_and_further_inputs_come_in_blocks(name, suffix, tmp_path):
    model = family(name, 9)
    batch, frozen = model.train_inputs[0].shape[:-2], covary.freeze(model, gradients=True)
    file = load(covary.export(model, tmp_path / f"gp{suffix}", gradients=True).path)
    query = queries(name, *batch, 45)
    close(file(*query), frozen(*query), 1e-9)
    assert [y.numel() for y in file(*queries(name, *batch, 0))] == [0] * 4


class Largest(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.entries = max(self.entries, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("shape", [(1, 200), (200, 1)])
def test_no_tensor_has_an_entry_for_each_pair_of_points(shape, tmp_path):
    file, query = load(covary.export(Exact(*data(50)), tmp_path / "gp.pt", example=points(2, 3)).path), points(*shape)
    with torch.jit.optimized_execution(False), Largest() as largest:
        file(query)
    assert 50 <= largest.entries <= 50 * 50  # the stored factor


def test_rounding_is_not_taken_for_an_influence_between_rows(tmp_path):
    x = torch.rand(100, 1)
    likelihood = covary.likelihoods.GaussianLikelihood(noise_constraint=covary.constraints.Positive())
    model = Exact(x, x[:, 0].sin(), None, likelihood)
    model.initialize(**{"covar_module.outputscale": 1e3, "likelihood.noise": 1e-7})
    file = load(covary.export(model, tmp_path / "gp.pt", tolerance=1e-3).path)
    with torch.jit.optimized_execution(False), Largest() as largest:
        file(torch.rand(400, 1))
    assert largest.entries <= 100 * 100


COUPLINGS = {
    "centered": lambda x: x - x.mean(-2, keepdim=True),
    "only when far": lambda x: x / (x.abs().max() / 1e3).clamp_min(1),
    "by position": lambda x: x + 1e-3 * torch.ones_like(x).cumsum(-2),
}


@pytest.mark.parametrize("suffix", [".pt", pytest.param(".onnx", marks=slow)])
@pytest.mark.parametrize("name", COUPLINGS)
def test_rows_that_influence_each_other_stay_together(name, suffix, tmp_path):
    class Coupled(Exact):
        def __call__(self, x):
            return super().__call__(COUPLINGS[name](x))

    model, query = Coupled(*data(9)).eval(), points(40)
    query[-1] = 5e3
    close(load(covary.export(model, tmp_path / f"gp{suffix}").path)(query), Moments(model)(query), 1e-10)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_joint_covariance_is_whole_and_may_be_empty(suffix, tmp_path):
    model, query = family("kronecker", 9).eval(), points(20)
    file = load(covary.export(model, tmp_path / f"gp{suffix}", covariance=True).path)
    close(file(query)[2], model(query).covariance_matrix, 1e-10)
    assert [y.shape for y in file(points(0))] == [(0, 2), (0, 2), (0, 0)]
