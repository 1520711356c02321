"""A leaf that writes only the six methods of the protocol is a whole covariance."""

import pytest
import torch
from torch.testing import assert_close

import covary
from covary.covariance import Leaf, NotPairable, anchors_of, pair


class Outer(Leaf):
    """``a b^T``."""

    def __init__(self, a, b):
        self.a, self.b = a, b

    def compute_shape(self):
        return self.a.shape + self.b.shape

    def compute_dense(self):
        return torch.outer(self.a, self.b)

    def compute_diagonal(self):
        return self.a * self.b

    def submatrix(self, rows, columns):
        return Outer(self.a[rows], self.b[columns])

    def tensors(self):
        return [self.a, self.b]

    def map_tensors(self, change):
        return Outer(change(self.a), change(self.b))


@pytest.mark.parametrize("count", [5, 150])
def test_a_minimal_leaf_trains_as_its_dense_matrix_does(count, set_sizes):
    set_sizes(CPU_TILE_ENTRIES=256)
    a, y = torch.randn(count, requires_grad=True), torch.randn(count)
    lazy, dense = (2 * Outer(a, a)).add_jitter(0.5), 2 * torch.outer(a, a) + 0.5 * torch.eye(count)
    assert_close(lazy.float()[1:4, :2].to_dense(), dense.float()[1:4, :2])
    found = covary.distributions.MultivariateNormal(0 * y, lazy).log_prob(y)
    expected = torch.distributions.MultivariateNormal(0 * y, dense).log_prob(y)
    assert_close((found, torch.autograd.grad(found, a)), (expected, torch.autograd.grad(expected, a)))


def test_pairing_gives_the_cross_covariance_or_refuses():
    kernel, train, test = covary.kernels.RBFKernel(), torch.rand(6, 2), torch.rand(3, 2)
    anchors = anchors_of((2 * kernel(train)).add_jitter(0.5))
    _, cross = pair((2 * kernel(test)).add_jitter(0.5), anchors)
    assert_close(cross.to_dense(), 2 * torch.exp(-0.5 * (torch.cdist(test, train) / kernel.lengthscale) ** 2))
    for other in kernel(test), (2 * Outer(test[:, 0], test[:, 0])).add_jitter(0.5):
        with pytest.raises(NotPairable):
            pair(other, anchors)
