"""Memory that is kept between steps is never lent twice, and stays bounded."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.dense_models import TREES, Model, built, plain_step, shaken, step
from support.oracles import close
from support.sizes import changed_sizes

from covary import kernels, linalg
from covary._runtime import workspace
from covary.covariance.tiling import dense_with_adjoint

LIKE = torch.empty(0, dtype=torch.float64)


@pytest.fixture
def blocks(monkeypatch):
    monkeypatch.setattr(workspace, "_blocks", workspace._Blocks())
    return workspace._blocks


@pytest.mark.parametrize("hold", [lambda t: t[3:, 1], torch.Tensor.detach, torch.Tensor.numpy, torch.Tensor.storage])
@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_a_block_is_lent_again_only_when_its_last_view_is_gone(hold, blocks):
    first = workspace.pooled_empty(LIKE, (200, 200))
    address, view = first.data_ptr(), hold(first)
    del first
    second = workspace.pooled_empty(LIKE, (200, 200))
    assert second.data_ptr() != address
    del view
    assert workspace.pooled_empty(LIKE, (190, 200)).data_ptr() == address


@given(st.lists(st.tuples(st.integers(1, 3000), st.booleans()), max_size=40))
def test_loans_never_overlap_and_what_is_kept_is_bounded(requests):
    with pytest.MonkeyPatch.context() as patch, changed_sizes(POOL_MIN_BYTES=8, POOL_MAX_BYTES=64_000):
        patch.setattr(workspace, "_blocks", workspace._Blocks())
        held = {}
        for mark, (size, keep) in enumerate(requests):
            held[mark if keep else -1] = mark, workspace.pooled_empty(LIKE, (size,)).fill_(mark)
            assert sum(len(block.memory) for block in workspace._blocks.kept) <= 64_000
        assert all((tensor == mark).all() for mark, tensor in held.values())


def models(count):
    return [
        shaken(Model(torch.rand(150, 4), torch.randn(150), kernels.MaternKernel() + kernels.RBFKernel()))
        for _ in range(count)
    ]


def test_losses_that_wait_for_their_backward_pass_keep_their_own_memory():
    each = models(3)
    losses = [m.likelihood(m(*m.train_inputs)).log_prob(m.train_targets) / 150 for m in each]
    for model, loss in zip(each, losses, strict=True):
        for _ in range(2):
            found = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
            close([loss, *found], plain_step(model))


def test_threads_train_side_by_side():
    each = models(4)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda model: [step(model) for _ in range(5)], each))
    close(found, [[plain_step(model)] * 5 for model in each])


def test_a_result_in_kept_memory_is_an_ordinary_tensor():
    with torch.no_grad():
        kernel, x = kernels.MaternKernel(), torch.rand(200, 4)
        first = kernel(x).to_dense()
        copies = [first.clone(), copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
        kernel(2 * x).to_dense()
    close(copies, [first.share_memory_()] * 3)


@given(TREES, st.booleans())
def test_an_assembled_matrix_has_autograds_derivatives(tree, square):
    torch.manual_seed(0)
    kernel, x, z = shaken(built(tree, 4)), torch.rand(6, 4, requires_grad=True), torch.rand(5, 4)
    found, inputs = [], [x, *kernel.parameters()]
    for evaluate in dense_with_adjoint, lambda covariance: covariance.to_dense():
        total = evaluate(kernel(x).add_jitter(0.1) if square else kernel(x, z)).sin().sum()
        first, again = (torch.autograd.grad(total, inputs, retain_graph=True) for _ in range(2))
        recorded = torch.autograd.grad(total, inputs, create_graph=True)
        found.append([total, first, again, torch.autograd.grad(recorded[-1].sum(), inputs[-1])])
    close(*found)


@pytest.mark.parametrize("lapack_size", [0, 400, 1500])
@pytest.mark.parametrize("shape", [(0, 0), (0, 5, 5), (3, 1, 1), (3, 41, 41), (2, 2, 130, 130), (450, 450), (750, 750)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.preserve_format])
def test_inverses_agree_wherever_lapack_gives_way_to_panels(lapack_size, shape, layout, set_sizes):
    set_sizes(LAPACK_MAX_SIZE=lapack_size)
    root = torch.randn(shape) / 10
    matrix = root @ root.mT + torch.eye(shape[-1])
    factor = torch.linalg.cholesky(matrix)
    close(linalg.invert_lower_(factor.clone(memory_format=layout)), torch.linalg.inv(factor))
    close(linalg.inverse_from_factor_(factor.clone(memory_format=layout), whole=True), torch.linalg.inv(matrix))
