"""The operators are classes with the entries of their dense formulas, and they solve by structure."""

import copy
import pickle

import linear_operator.operators as theirs
import pytest
import torch
from torch.testing import assert_close

from covary import kernels, likelihoods
from covary import operators as ops
from covary.covariance import Covariance
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal


def random(*shape):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def definite(*shape):
    root = random(*shape, shape[-1])
    return root @ root.mT + torch.eye(shape[-1])


A, B, BLOCKS, D = definite(4), definite(3), definite(2, 3), random(4) + 1
MASK, INDICES = torch.tensor([True, False, True, True]), torch.tensor([[0, 1], [3, 3], [2, 0]])
BUILDERS = {
    "Dense": lambda m: (A,),
    "Diag": lambda m: (D,),
    "ConstantDiag": lambda m: (D[:1], 4),
    "Identity": lambda m: (4, torch.Size([2]), torch.float64),
    "Triangular": lambda m: (A.tril(),),
    "Root": lambda m: (random(4, 2),),
    "Chol": lambda m: (m.TriangularLinearOperator(A.tril()),),
    "Toeplitz": lambda m: (D,),
    "KroneckerProduct": lambda m: (random(2, 3, 2), random(2, 2, 4), random(2, 3, 1)),
    "KroneckerProductDiag": lambda m: (m.DiagLinearOperator(D), m.DiagLinearOperator(D[:2])),
    "BlockDiag": lambda m: (m.DenseLinearOperator(BLOCKS),),
    "BlockInterleaved": lambda m: (m.DenseLinearOperator(BLOCKS),),
    "SumBatch": lambda m: (m.DenseLinearOperator(BLOCKS),),
    "BatchRepeat": lambda m: (m.DenseLinearOperator(BLOCKS), torch.Size([3, 2])),
    "Matmul": lambda m: (random(4, 2), random(2, 3)),
    "ConstantMul": lambda m: (m.DenseLinearOperator(BLOCKS), D[:2]),
    "Sum": lambda m: (m.DenseLinearOperator(A), m.DiagLinearOperator(D)),
    "Masked": lambda m: (m.DenseLinearOperator(A), MASK, ~MASK),
    "Interpolated": lambda m: (m.DenseLinearOperator(A), INDICES, random(3, 2), INDICES[:2], random(2, 2)),
}


def assert_behaves_as(matrix, dense):
    rhs = random(dense.shape[-1], 2)
    assert (matrix.shape, matrix.dtype) == (dense.shape, dense.dtype)
    uses = [
        lambda m: m,
        lambda m: m.mT,
        lambda m: m @ rhs,
        lambda m: (2 * m + m)[..., 1:, :1],
        lambda m: m.unsqueeze(0),
    ]
    for use in (*uses, lambda m: m.diagonal(0, -2, -1), lambda m: m.float(), lambda m: m.detach()):
        assert_close(use(matrix).to_dense(), use(dense))


@pytest.mark.parametrize("name", BUILDERS)
def test_an_operator_is_a_class_with_linear_operators_entries(name):
    kind, dense = getattr(ops, f"{name}LinearOperator"), getattr(theirs, f"{name}LinearOperator")
    dense = dense(*BUILDERS[name](theirs)).to_dense()

    class Doubled(kind):
        def _matmul(self, rhs):
            return 2 * super()._matmul(rhs)

    matrix, doubled = kind(*BUILDERS[name](ops)), Doubled(*BUILDERS[name](ops))
    assert type(matrix) is kind and isinstance(doubled, kind) and not isinstance(matrix, Doubled)
    for each in (matrix, copy.deepcopy(matrix), pickle.loads(pickle.dumps(matrix))):
        assert_behaves_as(each, dense)
    assert_behaves_as(doubled, 2 * dense)


def test_a_subclass_needs_only_its_size_and_its_product():
    class RankOneUpdate(ops.LinearOperator):
        def __init__(self, vector):
            super().__init__(vector)
            self.vector = vector

        def _size(self):
            return torch.Size([len(self.vector)] * 2)

        def _matmul(self, rhs):
            return rhs + self.vector @ (self.vector.mT @ rhs)

    vector = random(4, 1).requires_grad_()
    matrix, dense = RankOneUpdate(vector), torch.eye(4) + vector @ vector.T
    assert_behaves_as(matrix, dense)
    assert_close(matrix.solve(D), torch.linalg.solve(dense, D))
    densities = MultivariateNormal(0 * D, matrix), torch.distributions.MultivariateNormal(0 * D, dense)
    assert_close(*(torch.autograd.grad(normal.log_prob(D), vector) for normal in densities))


def test_a_result_is_an_instance_of_the_operators_whose_form_it_has():
    gram, normal = kernels.RBFKernel()(random(4, 2)), MultivariateNormal(0 * D, A)
    forms = {
        "": gram,
        "Sum": gram.add_jitter(),
        "Root": gram.root_decomposition(),
        "Diag Triangular": ops.DiagLinearOperator(D) * 2,
        "BlockDiag": MultitaskMultivariateNormal.from_independent_mvns([normal, normal]).lazy_covariance_matrix,
        "KroneckerProduct": kernels.MultitaskKernel(kernels.RBFKernel(), 2)(random(4, 2)),
    }
    names = " ".join(forms).split()
    for own, matrix in forms.items():
        assert isinstance(matrix, ops.LinearOperator)
        assert [name for name in names if isinstance(matrix, getattr(ops, f"{name}LinearOperator"))] == own.split()
    assert not isinstance(A, ops.LinearOperator)


def scaled(kernel):
    return kernels.ScaleKernel(kernel).double()


STRUCTURED = {
    "interpolated": lambda s: (
        scaled(kernels.GridInterpolationKernel(kernels.RBFKernel(), 20, grid_bounds=[(0, 1)]))(random(600, 1)) * s
    ).add_jitter(0.1),
    "low rank": lambda s: ops.RootLinearOperator(s * random(2, 300, 3)) + ops.DiagLinearOperator(random(300) + s),
    "diagonal": lambda s: ops.DiagLinearOperator(random(300) + s),
    "kronecker": lambda s: ops.KroneckerProductLinearOperator(s * definite(2, 30), definite(10)),
    "blocks": lambda s: ops.BlockDiagLinearOperator(s * definite(3, 100)),
    "interleaved": lambda s: ops.BlockInterleavedLinearOperator(s * definite(3, 100)),
}


@pytest.mark.parametrize("name", STRUCTURED)
def test_solve_and_logdet_and_their_gradients_never_form_a_structured_matrix(name, monkeypatch):
    scale = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    dense = STRUCTURED[name](scale).to_dense()
    rhs, evaluate = random(dense.shape[-1], 2).requires_grad_(), Covariance.to_dense_checked

    def results(solved, logdet):
        return solved, logdet, *torch.autograd.grad(solved.square().sum() + logdet.sum(), (scale, rhs))

    def only_parts(matrix, *copies):
        assert matrix.matrix_shape != dense.shape[-2:]
        return evaluate(matrix, *copies)

    expected = results(torch.linalg.solve(dense, rhs), dense.logdet())
    monkeypatch.setattr(Covariance, "to_dense_checked", only_parts)
    matrix = STRUCTURED[name](scale)
    assert_close(results(matrix.solve(rhs), matrix.logdet()), expected, rtol=1e-6, atol=1e-7)
    with torch.inference_mode():
        assert_close(STRUCTURED[name](scale).solve(rhs), expected[0], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", ["interpolated", "low rank"])
def test_torchs_solve_and_logdet_use_the_structure_too(name, monkeypatch):
    matrix = STRUCTURED[name](torch.tensor(1.5, dtype=torch.float64))
    dense, rhs = matrix.to_dense(), random(matrix.shape[-1], 2)
    vectors = random(*dense.shape[:-1])
    assert_close(torch.linalg.solve(matrix, vectors), torch.linalg.solve(dense, vectors), rtol=1e-6, atol=1e-7)
    evaluated, evaluate = [], Covariance.to_dense_checked
    monkeypatch.setattr(Covariance, "to_dense_checked", lambda m, *c: evaluated.append(m.shape) or evaluate(m, *c))
    found = torch.linalg.solve(matrix, rhs), torch.logdet(matrix)
    assert_close(found, (torch.linalg.solve(dense, rhs), dense.logdet()), rtol=1e-6, atol=1e-7)
    assert dense.shape not in evaluated


def test_torchs_solve_takes_a_matrix_that_is_not_symmetric():
    x, z, rhs = random(3, 300, 1)
    interpolated = kernels.GridInterpolationKernel(kernels.RBFKernel(), 20, grid_bounds=[(0, 1)])
    for kernel in (interpolated, kernels.LinearKernel(), kernels.MaternKernel()):
        matrix = kernel.double()(x, z).add_jitter(20.0)
        assert_close(torch.linalg.solve(matrix, rhs), torch.linalg.solve(matrix.to_dense(), rhs))


@pytest.mark.parametrize("name", ["exp", "log", "sqrt"])
def test_a_function_of_a_diagonal_matrix_is_diagonal(name):
    matrix, expected = ops.DiagLinearOperator(D), getattr(D, name)().diag()
    assert_close([getattr(matrix, name)().to_dense(), getattr(torch, name)(matrix).to_dense()], [expected] * 2)


def test_a_zero_without_a_shape_adds_nothing():
    class Noiseless(likelihoods.noise_models.Noise):
        def forward(self, *inputs, shape=None):
            return ops.ZeroLinearOperator()

    matrix, zero = ops.DenseLinearOperator(BLOCKS), ops.ZeroLinearOperator()
    observed = likelihoods._GaussianLikelihoodBase(Noiseless())(MultivariateNormal(0 * D, A))
    assert_close([(matrix + zero).to_dense(), (zero + matrix).to_dense()], [BLOCKS, BLOCKS])
    assert_close(observed.covariance_matrix, A)


def test_the_real_linear_operators_matrices_mix_in_from_covarys_side():
    gram, other = kernels.RBFKernel().double()(random(4, 2)), theirs.DiagLinearOperator(D)
    for ours in (gram, ops.DenseLinearOperator(A)):
        dense = ours.to_dense()
        found = ours + other, ours - other, ours * other, ours @ other, ops.SumLinearOperator(other, ours)
        expected = dense + D.diag(), dense - D.diag(), dense * D.diag(), dense @ D.diag(), dense + D.diag()
        assert_close([matrix.to_dense() for matrix in found], list(expected))
    with pytest.raises(TypeError, match="LinearOperators or Tensors"):  # as the migration guide says
        theirs.DenseLinearOperator(A) + gram
