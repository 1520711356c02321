"""Products by structure, and the solver that needs nothing else."""

import copy

import pytest
import torch
from covary.operators import to_linear_operator
from support.builders import FAMILIES, Exact, Moments, family, gradients, loss, queries, scrambled
from support.grid_models import MODELS, everything, on_full_grid, sample
from support.second_device import DEVICE, second_device
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import covary
from covary.errors import ExportError, NotPSDError, NumericalWarning
from covary.models.exact_conditioning import training_covariance
from covary.solvers import ConjugateGradients
from covary.solvers.conditionals.sketch import Sketched
from covary.solvers.conjugate_gradients import iteration
from covary.solvers.products import tiled
from covary.testing import check_solver
from covary.testing.models import _LargestTensor


def iterative(model, **options):
    twin = copy.deepcopy(model)
    twin.solver = ConjugateGradients(**options)
    return twin


@pytest.mark.parametrize("name", [*MODELS, "full"])
def test_a_product_by_structure_is_the_dense_product(name):
    model = scrambled(on_full_grid() if name == "full" else MODELS[name](*sample(30, 2)))
    covariance = model.likelihood(model(*model.train_inputs)).lazy_covariance
    covariance = covariance * covary.operators.RootLinearOperator(torch.randn(covariance.shape[-1], 2)) + 0.3
    other = torch.randn(3, 1, covariance.shape[-1], 2)
    assert covariance.has_fast_matmul()
    with torch.no_grad():
        assert_close(covariance @ other, covariance.to_dense() @ other)


@pytest.mark.filterwarnings("error::covary.errors.NumericalWarning")
@pytest.mark.parametrize("name", ["batch", "opaque", "ski"])
def test_any_covariance_comes_close_to_the_exact_answer(name):
    model = MODELS["ard"](*sample(30, 2)) if name == "ski" else family(name)
    test = torch.rand(4, 2) if name == "ski" else queries(name, 4)[0]
    options = {"probes": 200, "preconditioner_rank": 4, "tolerance": 1e-6, "prediction_tolerance": 1e-9}
    found, expected = everything(iterative(model, **options), test), everything(model, test)
    estimated = 1 + len(list(model.parameters()))
    assert_close(found[:estimated], expected[:estimated], atol=0.02, rtol=0)
    assert_close(found[estimated:], expected[estimated:], atol=1e-6, rtol=1e-6)


def test_it_is_seeded_and_leaves_torch_s_generator_alone():
    model = family("rbf")
    state = torch.get_rng_state()
    first, again, other = (loss(iterative(model, preconditioner_rank=0, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other and torch.equal(state, torch.get_rng_state())


class Own(covary.kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **params):
        smooth = torch.exp(-((x1.unsqueeze(-2) - x2.unsqueeze(-3)) / self.lengthscale).square().sum(-1))
        return smooth + 0.1 * torch.eye(x1.shape[-2]) if torch.equal(x1, x2) else smooth


class Unsplittable(Own):
    def forward(self, x1, x2, **params):
        return super().forward(x1 / x1.std(), x2 / x2.std())


@pytest.mark.parametrize("name", [*FAMILIES, "white noise", "unsplittable"])
def test_a_tiled_product_and_its_gradient_are_the_dense_ones(name, small_blocks):
    own = {"white noise": Own, "unsplittable": Unsplittable}
    model = Exact(*sample(70, 2), own[name]()) if name in own else family(name, 70)
    covariance = model.likelihood(model(*model.train_inputs)).lazy_covariance
    other, weights = torch.randn(2, 3, 1, covariance.shape[-1], 2)
    wanted = [other.requires_grad_(), *model.parameters()]

    def outcome(matrix):
        product = matrix @ other
        return product, torch.autograd.grad((product * weights).sum(), wanted, None, True, materialize_grads=True)

    assert_close(outcome(tiled(covariance)), outcome(covariance.to_dense()))


@pytest.mark.parametrize("kernel", [covary.kernels.RBFKernel, Own])
def test_it_never_stores_the_matrix(kernel, set_sizes):
    set_sizes(CPU_TILE_ENTRIES=160**2, SOLVE_BLOCK_ENTRIES=160**2, DIAGONAL_BLOCK_POINTS=160)
    model = iterative(Exact(*sample(400, 1), kernel()), preconditioner_rank=12, prediction_tolerance=1e-3)
    with _LargestTensor() as largest:
        loss(model).backward()
        model.eval()(torch.rand(400, 1))
        model(torch.rand(5, 1)).variance.sum().backward()
        with torch.no_grad():
            Sketched(model.prediction_strategy.conditional, training_covariance(model), 8)
    assert largest.entries < 400**2 / 2


def test_another_device_gives_the_same_numbers_and_is_waited_for_once_an_iteration(small_blocks):
    model, test = iterative(Exact(*sample(70, 2)), preconditioner_rank=3), torch.rand(3, 2)

    def outcome(model, test):
        found = *gradients(loss(model), model.parameters()), *Moments(model.eval())(test)
        return [tensor.detach().cpu() for tensor in found]

    expected = outcome(copy.deepcopy(model), test)
    with second_device():
        assert_close(outcome(copy.deepcopy(model).to(DEVICE), test.to(DEVICE)), expected)

    def waits(iterations):
        with _Waits() as counter, pytest.warns(NumericalWarning):
            loss(iterative(model, preconditioner_rank=0, tolerance=1e-12, max_iterations=iterations))
        return counter.count

    assert waits(5) - waits(2) == 3


class _Waits(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket.__name__ in ("_local_scalar_dense", "equal", "nonzero")
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
def test_it_keeps_a_solver_s_promises():
    check_solver(ConjugateGradients(), covary.kernels.MaternKernel(), torch.rand(12, 2), tolerance=1e-5)


def test_a_long_solve_shows_progress_on_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr(iteration, "_QUIET_SECONDS", 0)
    model = iterative(family("rbf"), preconditioner_rank=0)
    loss(model)
    assert not capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    loss(model)
    assert "Solving" in capsys.readouterr().err


def test_a_missed_solve_warns_and_variances_only_err_upwards():
    model, test = Exact(*sample(80, 2), covary.kernels.MaternKernel(0.5)).eval(), torch.rand(20, 2)
    exact = model(test).covariance_matrix
    with pytest.warns(NumericalWarning, match="did not converge"):
        rough = iterative(model, max_iterations=1, preconditioner_rank=0)(test).covariance_matrix
    excess = torch.linalg.eigvalsh(rough - exact)
    assert excess[0] > -1e-10 and excess[-1] > 1e-4


def test_fit_ends_near_the_exact_optimum(set_sizes):
    set_sizes(CG_SUBSET_POINTS=40)
    exact = Exact(*sample(150, 2), covary.kernels.ScaleKernel(covary.kernels.MaternKernel(1.5)))
    model = iterative(exact, preconditioner_rank=15)
    assert covary.fit(model).converged and covary.fit(exact).converged
    model.solver = None
    assert loss(model.train()) > loss(exact.train()) - 1e-3


@pytest.mark.parametrize("suffix", [".pt", *(pytest.param(s, marks=pytest.mark.slow) for s in (".pt2", ".onnx"))])
def test_export_needs_no_option_and_reports_what_the_low_rank_costs(suffix, tmp_path, set_sizes):
    set_sizes(CG_FACTOR_ENTRIES=0)
    model = Exact(*sample(130, 2), covary.kernels.MaternKernel(0.5))
    report = covary.export(iterative(model), tmp_path / f"gp{suffix}")
    assert 0 < report.rank_error < 0.1 and report.errors["mean"] < 1e-9


@pytest.mark.parametrize("rank", [None, 5])
def test_a_frozen_mean_is_exact_and_its_covariance_never_too_small(rank):
    model, test = Exact(*sample(40, 2), covary.kernels.MaternKernel(0.5)).eval(), torch.rand(6, 2)
    predictor, exact = covary.freeze(iterative(model), covariance=True, rank=rank), model(test)
    mean, _, covariance = predictor(test)
    assert_close(mean, exact.mean)
    excess = torch.linalg.eigvalsh(covariance - exact.covariance_matrix)
    assert excess[0] > -1e-10 and (excess[-1] > 1e-3) == (predictor.rank_error > 1e-3) == (rank is not None)


def test_the_model_itself_cannot_be_traced_and_says_what_can():
    model, test = iterative(Exact(*sample(20, 1)).eval()), torch.rand(4, 1)
    model(test)
    with pytest.raises(ExportError, match="freeze"):
        torch.jit.trace(Moments(model), test)


def test_bad_options_and_matrices_are_refused():
    with pytest.raises(ValueError, match="probes=0"):
        ConjugateGradients(probes=0)
    with pytest.raises(NotPSDError):
        indefinite = to_linear_operator(torch.tensor([[1.0, 2], [2, 1]]))
        ConjugateGradients(preconditioner_rank=0).log_density(indefinite, torch.tensor([1.0, -1]))
