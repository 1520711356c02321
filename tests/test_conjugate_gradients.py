"""Products by structure, and the solver that needs nothing else."""

import copy

import pytest
import torch
from test_grids import MODELS, everything, on_full_grid, sample
from torch.testing import assert_close
from zoo import Exact, Moments, family, loss, queries, scrambled

import covary
from covary.errors import ExportError, NotPSDError, NumericalWarning
from covary.operators import to_linear_operator
from covary.solvers import ConjugateGradients
from covary.testing.models import _LargestTensor


def iterative(model, **options):
    twin = copy.deepcopy(model)
    twin._solver = ConjugateGradients(**options)
    return twin


@pytest.mark.parametrize("name", [*MODELS, "full"])
def test_a_product_by_structure_is_the_dense_product(name):
    model = scrambled(on_full_grid() if name == "full" else MODELS[name](*sample(30, 2)))
    covariance = model.likelihood(model(*model.train_inputs))._covariance
    covariance = covariance * covary.operators.RootLinearOperator(torch.randn(covariance.shape[-1], 2)) + 0.3
    other = torch.randn(3, 1, covariance.shape[-1], 2)
    assert covariance._is_quick()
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


def test_it_never_stores_the_matrix():
    model = iterative(Exact(*sample(1100, 1)), preconditioner_rank=12)
    with _LargestTensor() as largest:
        loss(model).backward()
    assert largest.entries < 1100**2 / 2


def test_a_missed_solve_warns_and_variances_only_err_upwards():
    model, test = Exact(*sample(80, 2), covary.kernels.MaternKernel(0.5)).eval(), torch.rand(20, 2)
    exact = model(test).covariance_matrix
    with pytest.warns(NumericalWarning, match="did not converge"):
        rough = iterative(model, max_iterations=1, preconditioner_rank=0)(test).covariance_matrix
    excess = torch.linalg.eigvalsh(rough - exact)
    assert excess[0] > -1e-10 and excess[-1] > 1e-4


def test_fit_ends_near_the_exact_optimum():
    exact = Exact(*sample(60, 1))
    model = iterative(exact, preconditioner_rank=10)
    assert covary.fit(model).converged and covary.fit(exact).converged
    model._solver = None
    assert loss(model.train()) > loss(exact.train()) - 0.01


def test_a_variance_exports_only_at_a_low_rank(tmp_path):
    model, test = Exact(*sample(20, 1)).eval(), torch.rand(4)
    with pytest.raises(ExportError, match="rank="):
        covary.export(iterative(model), tmp_path / "gp.pt")
    covary.export(iterative(model), tmp_path / "gp.pt", rank=12)
    (mean, variance), exact = torch.jit.load(tmp_path / "gp.pt")(test[:, None]), Moments(model)(test)
    assert_close(mean, exact[0])
    assert (variance >= exact[1]).all() and (variance < 1.05 * exact[1]).all()


def test_bad_options_and_matrices_are_refused():
    with pytest.raises(ValueError, match="probes=0"):
        ConjugateGradients(probes=0)
    with pytest.raises(NotPSDError):
        indefinite = to_linear_operator(torch.tensor([[1.0, 2], [2, 1]]))
        ConjugateGradients(preconditioner_rank=0).log_density(indefinite, torch.tensor([1.0, -1]))
