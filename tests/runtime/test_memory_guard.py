"""What cannot fit in memory is refused before it starts. No test here comes near the real limit."""

import math
import re
from types import SimpleNamespace

import psutil
import pytest
import torch
from support.builders import Exact, Moments, family, loss
from support.sizes import without_compiled_loops

import covary
from covary import settings
from covary._runtime import memory
from covary.errors import CovaryError, OutOfMemoryError
from covary.solvers import Cholesky, ConjugateGradients
from covary.testing.models import _LargestTensor

N = 2100  # just above the size at which checks begin
MATRIX = 8 * N**2


def model_of(n, kernel=None, solver=None, batch=(), features=2):
    model = Exact(torch.rand(*batch, n, features), torch.randn(*batch, n), kernel)
    model.solver = solver
    return model


def prior(model):
    return model(*model.train_inputs)


def leave_one_out(model):
    return covary.mlls.LeaveOneOutPseudoLikelihood(model.likelihood, model)(prior(model), model.train_targets)


def needed(work, *args):
    """The bytes that the refusal names, in matrices."""
    with settings.available_memory(0), pytest.raises(OutOfMemoryError) as caught:
        work(*args)
    amount, unit = re.search(r"about ([\d.]+) ([MG])B", str(caught.value)).groups()
    return float(amount) * {"M": 1e6, "G": 1e9}[unit] / MATRIX


WORK = {
    "training": loss,
    "fit": covary.fit,
    "prediction": lambda model: model.eval()(torch.rand(3, 2)),
    "leave-one-out": leave_one_out,
    "covariance_matrix": lambda model: prior(model).covariance_matrix,
    "sample": lambda model: prior(model).sample(),
    "to_dense": lambda model: model.covar_module(*model.train_inputs).to_dense(),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "prediction")) for n in WORK])
def test_a_million_points_are_refused_at_once_with_the_size_and_the_choices(name):
    model = model_of(10**6, solver=Cholesky() if name == "prediction" else None)
    with pytest.raises(MemoryError, match=r"1,000,000 x 1,000,000 .* TB .* is available") as caught:
        WORK[name](model)
    assert isinstance(caught.value, CovaryError)
    assert all(way in str(caught.value) for way in ("Vecchia", "StateSpace", "ConjugateGradients", "inducing points"))


@pytest.mark.parametrize("name", ["batch", "own_kernels", "kronecker", "lcm", "separate_tasks", "opaque"])
def test_every_family_is_refused_before_it_makes_a_matrix(name, tmp_path):
    model = family(name, N)
    for work in (loss, covary.fit, lambda model: covary.export(model, tmp_path / "gp.pt")):
        with settings.available_memory(MATRIX), _LargestTensor() as largest, pytest.raises(OutOfMemoryError):
            work(model)
        assert largest.entries < N**2 / 4


def test_batch_and_dtype_count():
    single = needed(loss, model_of(N))
    assert 1 < single < 1.2 and needed(loss, model_of(N, batch=(3,))) == single  # large members go in turn
    with without_compiled_loops():
        assert 3 * single < needed(loss, model_of(N, batch=(3,))) < 4 * single
    assert needed(loss, model_of(2 * N).float()) == pytest.approx(2 * single, 0.01)


def test_what_a_user_s_kernel_takes_is_measured():
    class Broadcasting(covary.kernels.Kernel):
        def forward(self, x1, x2, **params):
            return torch.exp(-(x1.unsqueeze(-2) - x2.unsqueeze(-3)).square().sum(-1))

    # The differences and their squares, and then the sum.
    assert needed(WORK["to_dense"], model_of(N, Broadcasting(), features=20)) == pytest.approx(40, abs=1.1)


def test_what_fits_runs_and_a_second_derivative_that_does_not_is_refused():
    model = model_of(N)
    with settings.available_memory(1.5 * MATRIX):
        value = loss(model)
        with pytest.raises(OutOfMemoryError):
            torch.autograd.grad(value, list(model.parameters()), create_graph=True)


def test_the_joint_covariance_of_many_test_points_is_refused_and_their_variances_are_not():
    model, test = model_of(20).eval(), torch.rand(N, 2)
    with settings.available_memory(0), torch.no_grad():
        assert Moments(model)(test)[1].shape == (N,)
        with pytest.raises(OutOfMemoryError):
            model(test).sample()


def test_conjugate_gradients_run_where_the_dense_solver_is_refused():
    with settings.available_memory(0):
        assert loss(model_of(N, solver=ConjugateGradients(preconditioner_rank=30))).isfinite()


def test_small_models_never_ask_the_system(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", None)
    loss(model_of(600)).backward()


SYSTEMS = {
    "free memory alone": ({}, 9000),
    "address space": (
        {
            "proc/self/limits": "Max data size  unlimited\nMax address space  5000  6000",
            "proc/self/status": "VmSize: 2",
        },
        5000 - 2048,
    ),
    "a parent in cgroup v2": (
        {
            "proc/self/cgroup": "0::/a/b",
            "sys/fs/cgroup/a/b/memory.max": "max",
            "sys/fs/cgroup/a/memory.max": "1000",
            "sys/fs/cgroup/a/memory.current": "900",
            "sys/fs/cgroup/a/memory.stat": "inactive_file 20\nactive_file 3",
        },
        123,
    ),
    "a container in cgroup v1": (
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/a",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "300",
        },
        700,
    ),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_tightest_of_linux_s_limits_counts(name, tmp_path, monkeypatch):
    files, expected = SYSTEMS[name]
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    assert memory.available_bytes(torch.device("cpu")) == expected


def test_a_system_that_tells_nothing_sets_no_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", (tmp_path / "meminfo").read_text)
    assert memory.available_bytes(torch.device("cpu")) == math.inf


def test_a_gpu_has_what_is_free_and_what_torch_has_cached(monkeypatch):
    for name, answer in {"mem_get_info": (100, 999), "memory_reserved": 50, "memory_allocated": 30}.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    assert memory.available_bytes(torch.device("cuda")) == 120
