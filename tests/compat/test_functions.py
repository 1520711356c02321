"""The functions of a matrix, the operators and the utilities, against dense formulas."""

import itertools
import math

import gpytorch
import linear_operator
import pytest
import scipy.linalg
import scipy.spatial
import scipy.stats
import torch
from support.second_device import second_device
from torch.testing import assert_close

import covary
from covary import errors, operators


def matrix(*batch):
    x = torch.rand(*batch, 6, 2)
    return covary.kernels.ScaleKernel(covary.kernels.RBFKernel())(x).add_jitter(0.1)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("lazily", [True, False])
def test_the_functions_give_what_dense_algebra_gives(batch, lazily):
    lazy, right, left = matrix(*batch), torch.randn(6, 2), torch.randn(3, 6)
    dense = lazy.to_dense().detach()
    K, inverse = lazy if lazily else dense, torch.linalg.inv(dense)
    half = torch.stack([torch.tensor(scipy.linalg.sqrtm(m.numpy())) for m in inverse.view(-1, 6, 6)]).view_as(dense)
    quadratic = (right * (inverse @ right)).sum((-2, -1))
    spectrum, basis = covary.diagonalization(K)
    assert_close(basis.to_dense() * spectrum.unsqueeze(-2) @ basis.to_dense().mT, dense)
    assert_close(covary.solve(K, right, left), left @ inverse @ right)
    assert_close(covary.inv_matmul(K, right[:, 0]), inverse @ right[:, 0])
    assert_close(covary.matmul(K, right), dense @ right)
    assert_close(covary.inv_quad_logdet(K, right, logdet=True), (quadratic, dense.logdet()))
    assert_close((covary.inv_quad(K, right), covary.logdet(K)), (quadratic, dense.logdet()))
    assert_close(covary.root_decomposition(K).to_dense(), dense)
    assert_close(covary.root_inv_decomposition(K).to_dense(), inverse)
    assert_close(covary.sqrt_inv_matmul(K, right), half @ right)
    assert_close(covary.sqrt_inv_matmul(K, right, left), (left @ half @ right, (left @ inverse * left).sum(-1)))
    assert_close(covary.add_diagonal(K, torch.ones(6)).to_dense(), dense + torch.eye(6))
    assert_close(covary.add_jitter(K).to_dense(), dense + 1e-3 * torch.eye(6))
    assert isinstance(covary.add_jitter(K), torch.Tensor) != lazily
    assert_close(covary.pivoted_cholesky(K, 3, None, True), gpytorch.pivoted_cholesky(dense, 3, None, True))


def test_the_further_methods_give_what_dense_algebra_gives():
    K, tall = matrix(2), torch.randn(6, 2)
    dense = K.to_dense()
    U, S, V = K.svd()
    assert_close(U.to_dense() * S.unsqueeze(-2) @ V.to_dense().mT, dense)
    assert_close(K.eigvalsh(), S.flip(-1))
    assert_close(K.inverse().to_dense(), torch.linalg.inv(dense))
    assert_close(K.cholesky().inverse().to_dense(), torch.linalg.inv(torch.linalg.cholesky(dense)))
    assert_close(K.add_low_rank(tall).to_dense(), dense + tall @ tall.T)
    assert_close(K[..., :4, :4].cat_rows(dense[..., 4:, :4], K[..., 4:, 4:]).to_dense(), dense)
    draws = K.zero_mean_mvn_samples(20_000)
    assert_close(torch.einsum("sbi,sbj->bij", draws, draws) / len(draws), dense, atol=0.05, rtol=0)
    assert K.batch_dim == 1 and operators.DiagLinearOperator(torch.ones(2)).requires_grad_(True).requires_grad


def test_the_inverse_root_has_a_gradient_at_repeated_eigenvalues():
    for start in torch.zeros(3, 3), torch.randn(3, 3):
        assert torch.autograd.gradcheck(
            lambda a: covary.sqrt_inv_matmul((a + a.T) / 20 + torch.eye(3), torch.eye(3)), start.requires_grad_()
        )


def test_a_pivoted_factor_stops_at_the_rank_of_each_member():
    roots = torch.randn(2, 5, 3) * torch.tensor([[[1.0, 0, 0]], [[1, 1, 1]]])
    factor = covary.pivoted_cholesky(roots @ roots.mT, 5)
    assert factor.shape == (2, 5, 3)
    assert_close(factor @ factor.mT, roots @ roots.mT)


@pytest.mark.parametrize(("left", "right"), [((), ()), ((), (2,)), ((2,), ()), ((2,), (3, 2)), ((3, 1), (2,))])
def test_a_sparse_product_broadcasts(left, right):
    a, b = torch.randn(*left, 4, 5).relu(), torch.randn(*right, 5, 2)
    assert_close(covary.dsmm(a.to_sparse(), b), a @ b)


def test_bad_matrices_are_named():
    with pytest.raises(errors.NotPSDError, match="eigenvalue"):
        covary.sqrt_inv_matmul(-torch.eye(2), torch.ones(2))
    with pytest.raises(errors.ShapeError, match="square"):
        covary.diagonalization(torch.ones(2, 3))
    with pytest.raises(errors.NanError):
        covary.pivoted_cholesky(torch.full((2, 2), math.nan), 1)


OPERATORS = {
    "identity": lambda o, a: o.IdentityLinearOperator(3, torch.Size([2]), a.dtype, a.device),
    "constant_diag": lambda o, a: o.ConstantDiagLinearOperator(a[..., 0, :1], 4),
    "zero": lambda o, a: o.ZeroLinearOperator(2, 3, 4, device=a.device),
    "matmul": lambda o, a: o.MatmulLinearOperator(a[..., :2], a[0, 0, :2]),
    "low_rank": lambda o, a: o.LowRankRootLinearOperator(a[..., :2]),
    "chol": lambda o, a: o.CholLinearOperator(o.TriangularLinearOperator(a.tril())),
    "toeplitz": lambda o, a: o.ToeplitzLinearOperator(a[..., 0]),
    "sum": lambda o, a: o.SumLinearOperator(o.RootLinearOperator(a), a[0]),
    "added_diag": lambda o, a: o.AddedDiagLinearOperator(o.RootLinearOperator(a), o.DiagLinearOperator(a[..., 0])),
    "mul": lambda o, a: o.MulLinearOperator(o.RootLinearOperator(a), o.RootLinearOperator(a + 1)),
    "constant_mul": lambda o, a: o.ConstantMulLinearOperator(o.to_linear_operator(a), a[..., 0, 0]),
    "interleaved": lambda o, a: o.BlockInterleavedLinearOperator(o.to_linear_operator(a)),
    "block_diag": lambda o, a: o.BlockDiagLinearOperator(o.to_linear_operator(a), 0),
    "sum_batch": lambda o, a: o.SumBatchLinearOperator(o.to_linear_operator(a), 0),
    "repeat": lambda o, a: o.BatchRepeatLinearOperator(o.to_linear_operator(a), torch.Size([2, 1])),
    "cat": lambda o, a: o.cat([o.to_linear_operator(a), o.RootLinearOperator(a)], -1),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_has_the_entries_of_its_namesake(name):
    a = torch.randn(2, 4, 3, 3)
    ours, theirs = (OPERATORS[name](library, a) for library in (operators, linear_operator.operators))
    assert_close(ours.to_dense(), theirs.to_dense())
    assert_close(ours.diagonal(), theirs.to_dense().diagonal(dim1=-2, dim2=-1))
    with second_device() as device:
        assert OPERATORS[name](operators, a.to(device)).to_dense().device == a.to(device).device


def test_a_lazy_kernel_tensor_is_any_matrix_that_is_still_to_be_computed_from_points():
    x, kernel = torch.rand(4, 2), covary.kernels.RBFKernel()
    assert isinstance(kernel(x), covary.lazy.LazyEvaluatedKernelTensor)
    assert not isinstance(operators.to_linear_operator(torch.eye(2)), covary.lazy.LazyEvaluatedKernelTensor)
    assert_close(covary.lazy.LazyEvaluatedKernelTensor(x, x[:2], kernel).to_dense(), kernel(x, x[:2]).to_dense())


def test_distances_and_the_normal_cdf_agree_with_scipy():
    a, b = torch.rand(4, 3), torch.rand(5, 3)
    expected = torch.tensor(scipy.spatial.distance.cdist(a, b))
    assert_close(covary.kernels.kernel.dist(a, b), expected)
    assert_close(covary.kernels.kernel.Distance(torch.neg)._sq_dist(a, b, postprocess=True), -expected.square())
    assert_close(covary.log_normal_cdf(-50 * a), torch.tensor(scipy.stats.norm.logcdf(-50 * a)))


@pytest.mark.parametrize("degree", [1, 2, None])
def test_interaction_terms_are_the_products_over_subsets(degree):
    each = torch.rand(4, 2, 3, 3)
    subsets = [s for size in range(1, (degree or 4) + 1) for s in itertools.combinations(each, size)]
    assert_close(covary.utils.sum_interaction_terms(each, degree, dim=-4), sum(map(math.prod, subsets)))


def test_neighbours_agree_with_a_tree(set_sizes):
    set_sizes(NEAREST_BLOCK_ENTRIES=200)
    x, queries, search = torch.rand(2, 20, 2), torch.rand(7, 2), covary.utils.NNUtil(3, 2, (2,))
    search.set_nn_idx(x)
    assert search.find_nn_idx(queries)[1].tolist() == scipy.spatial.KDTree(x[1]).query(queries, 3)[1].tolist()
    earlier = [scipy.spatial.KDTree(x[1, :i]).query(x[1, i], 3)[1].tolist() for i in range(3, 20)]
    assert search.build_sequential_nn_idx(x)[1].tolist() == earlier


def test_the_safe_factor_adds_the_jitter_that_it_is_given():
    with pytest.warns(errors.NumericalWarning):
        factor = covary.utils.cholesky.psd_safe_cholesky(torch.ones(3, 3), upper=True, jitter=0.5)
    assert_close(factor.T @ factor, 1 + 0.5 * torch.eye(3))


def test_a_cached_method_runs_once_until_it_is_cleared():
    memoize = covary.utils.memoize

    class Holder:
        @memoize.cached(name="draw")
        def draw(self, size):
            return torch.rand(size)

    holder = Holder()
    first = holder.draw(2)
    assert holder.draw(2) is first is memoize.get_from_cache(holder, "draw", 2) and len(holder.draw(3)) == 3
    memoize.clear_cache_hook(holder)
    with pytest.raises(errors.CachingError, match="draw"):
        memoize.pop_from_cache(holder, "draw", 2)
    assert holder.draw(2) is not first


def test_what_a_user_s_strategy_caches_lasts_for_one_training_step():
    class Strategy(covary.variational.UnwhitenedVariationalStrategy):
        @covary.utils.cached
        def scale(self):
            return self.model.kernel.lengthscale.item()

    class Model(covary.models.ApproximateGP):
        def __init__(self):
            super().__init__(Strategy(self, torch.rand(3), covary.variational.CholeskyVariationalDistribution(3)))
            self.kernel = covary.kernels.RBFKernel()

        def forward(self, x):
            return covary.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(x))

    model = Model()
    events = lambda: model(torch.rand(2)), model.eval, lambda: model.load_state_dict(model.state_dict()), model.train
    for value, event in enumerate(events, 1):
        model.variational_strategy.scale()
        model.kernel.lengthscale = value
        event()
        assert model.variational_strategy.scale() == pytest.approx(value)
