"""A lazy covariance behaves as the dense tensor that it stands for."""

import copy
import pickle
from operator import methodcaller

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import builders, oracles
from support.builders import points
from support.oracles import close

from covary import operators
from covary.errors import NanError, NotPSDError, NumericalWarning

BATCHES = [((), ()), ((), (2, 3)), ((4,), (1, 4)), ((3,), (3, 3)), ((3,), (2, 1)), ((2, 1, 3), (2, 1))]


def start(draw):
    own, inputs = draw(st.sampled_from(BATCHES))
    kernel = builders.kernel(draw(st.sampled_from(["rbf_ard", "matern_32", "composite", "index", "spectral"])), own)
    a, kind = points(*inputs, 4), draw(st.sampled_from(["square", "cross", "noisy", "posterior", "own"]))
    b = points(*inputs, 3) if kind == "cross" else a
    if kind == "posterior":
        x, y = builders.data(5)
        model = builders.Exact(x, y, kernel).eval()
        return model(a).lazy_covariance_matrix, oracles.posterior(model, x, y, a)[1]
    if kind == "own":
        kernel.forward = lambda x1, x2, **params: oracles.kernel_matrix(kernel, x1, x2, select=False)
    lazy, dense = kernel(a, b), oracles.kernel_matrix(kernel, a, b)
    noise = torch.rand(4)
    return (lazy.add_diagonal(noise), dense + noise.diag()) if kind == "noisy" else (lazy, dense)


def index_part(draw, size):
    position = st.integers(-size, size - 1)
    ends = st.none() | st.integers(-size - 1, size + 1)
    return draw(
        st.just(slice(None))
        | st.builds(slice, ends, ends, st.sampled_from([None, 2]))
        | position
        | st.lists(position, min_size=2, max_size=2)
        | st.lists(position, min_size=2, max_size=2).map(torch.tensor)
        | st.lists(st.booleans(), min_size=size, max_size=size).map(torch.tensor)
    )


def operation(draw, shape):
    rank, dim = len(shape), st.integers(-len(shape), len(shape) - 1)
    match draw(
        st.sampled_from(["index"] * 4 + ["permute", "batch", "transpose", "expand", "repeat", "reduce", "axis", "with"])
    ):
        case "index":
            key = [index_part(draw, size) for size in shape]
            cut = sorted(draw(st.tuples(st.integers(0, rank), st.integers(0, rank))))
            key = draw(st.sampled_from([key, key[: cut[1]], [*key[: cut[0]], ..., *key[cut[1] :]]]))
            if draw(st.booleans()) and draw(st.booleans()):
                key.insert(draw(st.integers(0, len(key))), None)
            return methodcaller("__getitem__", tuple(key))
        case "permute":
            return methodcaller("permute", *draw(st.permutations(range(rank))))
        case "batch":
            return methodcaller("permute", *draw(st.permutations(range(rank - 2))), -2, -1)
        case "transpose":
            return methodcaller("transpose", draw(dim), draw(dim))
        case "expand":
            return methodcaller("expand", 2, *[3 if size == 1 else draw(st.sampled_from([-1, size])) for size in shape])
        case "repeat":
            return methodcaller("repeat", *draw(st.lists(st.sampled_from([1, 1, 2]), min_size=rank, max_size=rank + 1)))
        case "reduce":
            return methodcaller(draw(st.sampled_from(["sum", "prod"])), draw(dim))
        case "axis":
            return methodcaller(draw(st.sampled_from(["squeeze", "unsqueeze"])), draw(dim))
    other = torch.rand([draw(st.sampled_from([1, size])) for size in shape[draw(st.integers(0, rank)) :]])
    return draw(
        st.sampled_from(
            [lambda m: m + other, lambda m: other * m, lambda m: other - m, lambda m: m / 2, lambda m: m * m]
        )
    )


@settings(max_examples=400)
@given(st.data())
def test_any_sequence_of_operations_commutes_with_evaluating(data):
    torch.manual_seed(0)
    lazy, dense = start(data.draw)
    for _ in range(data.draw(st.integers(1, 5))):
        if isinstance(lazy, torch.Tensor) or not 0 < dense.numel() < 20_000:
            break
        apply = operation(data.draw, dense.shape)
        try:
            dense = apply(dense)
        except IndexError:
            with pytest.raises(IndexError):
                apply(lazy).to_dense()
            return
        lazy = apply(lazy)
        assert lazy.shape == dense.shape
    close(lazy.to_dense(), dense)
    if dense.dim() > 1:
        close(lazy.diagonal(dim1=-2, dim2=-1), dense.diagonal(dim1=-2, dim2=-1))


@pytest.fixture
def pair():
    kernel, x = builders.kernel("composite", (2,)), points(6)
    return kernel(x).add_jitter(0.1), oracles.kernel_matrix(kernel, x, x) + 0.1 * torch.eye(6)


def test_linear_algebra_matches_dense(pair, small_blocks):
    (lazy, dense), b, v = pair, torch.randn(6, 3), torch.randn(6)
    close([lazy @ b, lazy @ v, b.T @ lazy, v @ lazy], [dense @ b, dense @ v, b.T @ dense, v @ dense])
    close([(lazy @ lazy).to_dense(), torch.exp(lazy), torch.logdet(lazy)], [dense @ dense, dense.exp(), dense.logdet()])
    close([lazy.solve(b), lazy.solve(v, b.T)], [dense.inverse() @ b, b.T @ dense.inverse() @ v])
    close(lazy.inv_quad_logdet(b, logdet=True), ((b * (dense.inverse() @ b)).sum((-2, -1)), dense.logdet()))
    factor = torch.linalg.cholesky(dense)
    close([lazy.cholesky().to_dense(), lazy.cholesky(upper=True).solve(b)], [factor, factor.mT.inverse() @ b])
    close([lazy.cholesky()[1].solve(b), lazy.cholesky()[1].logdet()], [factor[1].inverse() @ b, factor[1].logdet()])
    close([lazy.sqrt(), lazy.sum((-1, -2)), 2 / lazy], [dense.sqrt(), dense.sum((-1, -2)), 2 / dense])
    close([lazy.root_decomposition().to_dense(), lazy.root_inv_decomposition().to_dense()], [dense, dense.inverse()])
    close(lazy.unsqueeze(0)._permute_batch(1, 0).reshape(2, 6, 6).evaluate(), dense)


def test_conversions_and_copies_keep_the_values(pair):
    lazy, dense = pair
    assert lazy.requires_grad and not lazy.detach().to_dense().requires_grad
    assert lazy.float().to_dense().dtype == lazy.float().dtype == torch.float32
    for other in (lazy.float(), pickle.loads(pickle.dumps(lazy)), copy.deepcopy(lazy.detach()), lazy.clone()):
        close(other.to_dense(), dense, 1e-5)


def test_operators_build_covariances_by_hand():
    root, diagonal, matrix = torch.randn(4, 2), torch.rand(4), torch.randn(4, 4)
    total = (
        operators.RootLinearOperator(root)
        + operators.DiagLinearOperator(diagonal)
        + operators.to_linear_operator(matrix)
    )
    close(operators.to_dense(total), root @ root.T + diagonal.diag() + matrix)


def test_jitter_is_reported_and_added_only_where_needed():
    matrices = torch.stack([torch.eye(3), torch.ones(3, 3)])
    with pytest.warns(NumericalWarning, match="1e-08"):
        factor = operators.to_linear_operator(matrices).cholesky().to_dense()
    assert torch.equal(factor[0], torch.eye(3))
    close(factor[1] @ factor[1].T, matrices[1] + 1e-8 * torch.eye(3), 1e-12)


def test_a_failed_factorisation_says_why(device):
    with pytest.raises(NotPSDError, match=r"not positive definite.*row 1"):
        operators.to_linear_operator(torch.tensor([[1.0, 2.0], [2.0, 1.0]], device=device)).logdet()
    with pytest.raises(NanError, match=r"covariance matrix holds 1 NaN value of 4, the first at index \(1, 0\)"):
        operators.to_linear_operator(torch.tensor([[1.0, 0.0], [torch.nan, 1.0]], device=device)).logdet()
