"""The compiled loops give what autograd gives through a dense matrix, on any number of threads."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dense_models import TREES, Model, built, plain_step, shaken, step
from support.oracles import close
from support.sizes import changed_sizes, without_compiled_loops
from threadpoolctl import threadpool_info, threadpool_limits

import covary
from covary import kernels
from covary._runtime import threads as runtime_threads
from covary.covariance import Formula
from covary.errors import NanError, NumericalWarning
from covary.solvers.cholesky import solver as cholesky_solver
from covary.solvers.compiled.description import describe

TINY = {"COMPILED_TILE_RANGE": (3, 5), "COMPILED_WORK_ENTRIES": 1, "COMPILED_PARALLEL_ENTRIES": 0}
KERNELS = {
    "periodic": lambda: kernels.PeriodicKernel(ard_num_dims=3),
    "cosine": lambda: kernels.CosineKernel(active_dims=[1]),
    "polynomial": lambda: kernels.PolynomialKernel(3),
    "wendland": lambda: kernels.PiecewisePolynomialKernel(q=1),
    "level and trend": lambda: kernels.ConstantKernel() + kernels.LinearKernel(active_dims=[2, 0]),
    "nested": lambda: (
        kernels.ScaleKernel(kernels.RBFKernel(active_dims=[0, 2]) + kernels.PeriodicKernel()) * kernels.RQKernel()
    ),
}


def only_compiled():
    return mock.patch.object(cholesky_solver, "log_density", side_effect=AssertionError("not compiled"))


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def usual(n=40, batch=(), nu=2.5):
    kernel = kernels.ScaleKernel(kernels.MaternKernel(nu, ard_num_dims=3, batch_shape=batch))
    return shaken(Model(torch.rand(n, 3), torch.randn(n), kernel, torch.nn.Linear(3, 3)))


@settings(max_examples=40)
@given(TREES, st.sampled_from([1, 4]), st.integers(1, 40), st.booleans(), st.booleans())
def test_any_tree_has_autograds_gradient(tree, d, n, deep, tiled):
    torch.manual_seed(0)
    model = shaken(Model(torch.rand(n, d), torch.randn(n), built(tree, d), torch.nn.Linear(d, d) if deep else None))
    with only_compiled(), changed_sizes(**TINY if tiled else {"COMPILED_PARALLEL_ENTRIES": 0}):
        close(step(model), plain_step(model))


@pytest.mark.parametrize("name", KERNELS)
def test_each_kind_of_kernel_has_autograds_gradient_in_both_dtypes(name):
    model = shaken(Model(torch.rand(110, 3), torch.randn(110), KERNELS[name](), torch.nn.Linear(3, 3)))
    expected = plain_step(model)
    with only_compiled():
        close(step(model), expected)
        torch.testing.assert_close(step(model.float()), [each.float() for each in expected], atol=1e-4, rtol=1e-3)


def test_missing_targets_and_known_noise_equal_the_model_without_those_rows():
    full, kept = usual(), torch.arange(40) % 3 > 0
    part, noise = copy.deepcopy(full), torch.rand(40) + 0.1
    part.set_train_data(full.train_inputs[0][kept], full.train_targets[kept], strict=False)
    full.train_targets[~kept] = math.nan
    for model, known in (full, noise), (part, noise[kept]):
        model.likelihood = covary.likelihoods.FixedNoiseGaussianLikelihood(known, learn_additional_noise=True)
    with only_compiled(), covary.settings.observation_nan_policy("mask"):
        close(step(full), plain_step(part))


def test_each_member_of_a_batch_has_its_own_points_and_weight(set_sizes):
    x, y = torch.rand(3, 1, 20, 2, requires_grad=True), torch.randn(2, 20, requires_grad=True)
    kernel, weights = shaken(kernels.RQKernel(batch_shape=[2])), torch.randn(3, 2)
    leaves = [x, y, *kernel.parameters()]
    dense = torch.distributions.MultivariateNormal(torch.zeros(20), kernel(x).add_jitter(0.1).to_dense()).log_prob(y)
    expected = [dense, *torch.autograd.grad(dense, leaves, weights)]
    for entries in 1, 2**20:
        set_sizes(COMPILED_MEMBER_ENTRIES=entries)
        with only_compiled():
            value = covary.solvers.Cholesky().log_density(kernel(x).add_jitter(0.1), y)
        close([value, *torch.autograd.grad(value, leaves, weights)], expected)


@pytest.mark.parametrize("batch", [(), (3,), (16,)])
@pytest.mark.parametrize("has_openmp", [True, False])
def test_the_result_does_not_depend_on_the_threads_to_the_last_bit(batch, has_openmp, set_sizes, monkeypatch):
    set_sizes(**TINY, COMPILED_UNINTERRUPTED_OPERATIONS=1)
    monkeypatch.setattr(runtime_threads, "_has_forked", not has_openmp)
    model, results = usual(batch=batch), []
    for count in 1, 2, 3:
        with threads(count):
            results.append(step(model))
    torch.testing.assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)


def test_python_threads_step_at_once_and_leave_blas_as_it_was(set_sizes):
    set_sizes(**TINY)
    models = [usual(n) for n in (20, 30, 40, 40)]
    expected = [step(model) for model in models]
    with threads(2), threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        before = threadpool_info()
        for _ in range(3):
            torch.testing.assert_close(list(pool.map(step, models)), expected, atol=0, rtol=0)
        assert threadpool_info() == before


def test_an_interrupt_ends_a_step_on_every_thread(set_sizes):
    from covary.solvers.compiled import evidence

    set_sizes(**TINY, COMPILED_UNINTERRUPTED_OPERATIONS=1)
    model, run, calls = usual(), evidence.run_tasks, iter(range(10**6))

    def interrupted(*arguments):
        if next(calls) == 9:
            raise KeyboardInterrupt
        return run(*arguments)

    with threads(2):
        with mock.patch.object(evidence, "run_tasks", interrupted), pytest.raises(KeyboardInterrupt):
            step(model)
        close(step(model), plain_step(model))


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
@pytest.mark.parametrize("kind", ["duplicates", "far offset", "far row", "huge row"])
def test_awkward_inputs_give_what_torch_gives(kind, nu):
    model = usual(nu=nu)
    model.network, (x,) = torch.nn.Identity(), model.train_inputs
    if kind == "duplicates":
        x[20:] = x[:20]
    else:
        x[: 40 if kind == "far offset" else 1] += {"far offset": 1e12, "far row": 1e30, "huge row": 1e200}[kind]
    with only_compiled():
        found = step(model)
    with without_compiled_loops():
        close(found, step(model))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["periodic", "polynomial", "wendland", "nested"])
def test_features_that_are_not_finite_are_treated_as_torch_treats_them(name, bad):
    x = torch.rand(9, 3)
    x[4, 0] = bad
    with pytest.raises(NanError):
        covary.solvers.Cholesky().log_density(KERNELS[name]()(x).add_jitter(0.1), torch.randn(9))


def test_a_singular_matrix_gets_jitter_and_a_warning():
    x, y = torch.zeros(6, 1), torch.ones(6)
    with pytest.warns(NumericalWarning, match="jitter"):
        value = covary.solvers.Cholesky().log_density(kernels.RBFKernel()(x), y)
    close(value, torch.distributions.MultivariateNormal(0 * y, 1 + 1e-8 * torch.eye(6)).log_prob(y), 1e-6)


@pytest.mark.parametrize("side", [8, 48])
def test_an_ill_conditioned_gradient_is_as_accurate_as_autograds(side, set_sizes):
    set_sizes(COMPILED_TILE_RANGE=(side, side))
    x = torch.linspace(0, 5, 200).unsqueeze(-1)
    model = Model(x, x[:, 0].sin(), kernels.ScaleKernel(kernels.RBFKernel()))
    model.likelihood = covary.likelihoods.GaussianLikelihood(noise_constraint=covary.constraints.Positive())
    model.likelihood.noise = 1e-9
    with only_compiled():
        torch.testing.assert_close(step(model), plain_step(model), atol=1e-5, rtol=1e-4)


def test_second_derivatives_are_right_where_two_terms_share_their_points():
    def value(x, y):
        return covary.solvers.Cholesky().log_density(kernel(x).add_jitter(0.3), y)

    kernel = kernels.RBFKernel() + kernels.LinearKernel()
    assert torch.autograd.gradgradcheck(value, [torch.rand(4, 2).requires_grad_(), torch.randn(4).requires_grad_()])


def test_a_users_formula_is_called_at_every_step():
    def formula(pairs):
        return scales.pop() * pairs.inner()

    x, scales = torch.rand(5, 2), [1.0, 2.0]
    assert describe(Formula(formula, x).add_jitter(0.1)) is None
    assert len(scales) == 2


def test_very_many_features_go_to_torchs_matrix_product():
    x = torch.rand(100, 400)
    with only_compiled(), pytest.raises(AssertionError, match="not compiled"):
        step(Model(x, torch.randn(100), kernels.RBFKernel()))
    with only_compiled():
        step(Model(x, torch.randn(100), kernels.MaternKernel(0.5)))


def test_the_directions_and_the_information_are_the_dense_formulas(set_sizes):
    from covary.solvers.compiled.evidence import Evidence

    set_sizes(**TINY)
    x, y, kernel = torch.rand(23, 3), torch.randn(23), shaken(KERNELS["nested"]())
    covariance = kernel(x)
    found = describe(covariance)
    evidence = Evidence(found.expression, found.points())
    gradient = evidence.gradient(found.parameters(), 0.1, y.numpy(), directions=True)
    matrix = covariance.to_dense()
    inverse = torch.linalg.inv(matrix.detach() + 0.1 * torch.eye(23))
    rows = [torch.autograd.grad(entry, found.tensors, retain_graph=True) for entry in matrix @ (inverse @ y)]
    directions = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows]).T
    close(torch.tensor(gradient.directions), directions)
    close(torch.tensor(evidence.information(gradient.directions)), directions @ inverse @ directions.T / 2)
    assert evidence.value(found.parameters(), 0.1, y.numpy()) == gradient.value
    assert math.isnan(evidence.value(found.parameters(), -9.0, y.numpy()))


@pytest.mark.parametrize(
    ("name", "points", "absolute"),
    [
        ("exp", np.linspace(-700, 700, 2001) + 0.1, 0),
        ("log1p", np.r_[0, 10.0 ** np.linspace(-300, 300, 601), np.linspace(-0.99, 3, 999)], 0),
        ("sin", np.r_[np.linspace(-20, 20, 999), 10.0 ** np.linspace(-300, 5, 999)], 3e-16),
        ("cos", np.r_[np.linspace(-20, 20, 999), 10.0 ** np.linspace(-300, 5, 999)], 3e-16),
    ],
)
def test_an_elementary_function_is_right_to_rounding_and_keeps_nan(name, points, absolute):
    import numba

    from covary.solvers.compiled import elementary

    function = getattr(elementary, name)
    each, points = numba.njit(lambda x: function(x)), np.r_[points, math.nan]
    np.testing.assert_allclose([*map(each, points)], getattr(np, name)(points), rtol=5e-16, atol=absolute)


def test_blas_is_held_to_one_thread_from_any_python_thread():
    def counts():
        with runtime_threads.one_blas_thread():
            return {
                each["num_threads"]
                for each in threadpool_info()
                if each["user_api"] == "blas" and "scipy" in each["filepath"]
            }

    counts()
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        assert counts() == pool.submit(counts).result() <= {1}
