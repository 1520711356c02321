"""Reordering the batch dimensions of a kernel's result moves its hyperparameters together with its inputs."""

from itertools import combinations, permutations

import pytest
import torch
from support import builders, oracles
from support.builders import points
from support.oracles import close


@pytest.mark.parametrize("name", builders.KERNELS)
@pytest.mark.parametrize(
    ("of_kernel", "of_inputs"),
    [
        pytest.param((), (3, 2), id="inputs only"),
        pytest.param((3, 2), (), id="kernel only"),
        pytest.param((2,), (3, 2), id="kernel has fewer"),
        pytest.param((2,), (2, 2), id="equal sizes hide a mix-up"),
        pytest.param((2,), (1, 2), id="leading one"),
        pytest.param((2,), (3, 1), id="inputs broadcast"),
        pytest.param((3, 1, 2), (4, 1), id="both broadcast"),
    ],
)
def test_every_order_of_the_batch_gives_the_dense_matrix_in_that_order(name, of_kernel, of_inputs):
    kernel, rows, columns = builders.kernel(name, of_kernel), points(*of_inputs, 5), points(*of_inputs, 3)
    batch = torch.broadcast_shapes(of_kernel, of_inputs)
    dense, dims = oracles.kernel_matrix(kernel, rows, columns).expand(*batch, 5, 3), range(len(batch))
    reordered = [(kernel(rows, columns).transpose(*pair), dense.transpose(*pair)) for pair in combinations(dims, 2)]
    for order in permutations(dims):
        order = (*order, len(batch), len(batch) + 1)
        reordered.append((kernel(rows, columns).permute(*order), dense.permute(*order)))
    for lazy, expected in reordered:
        assert lazy.shape == expected.shape
        close(lazy.to_dense(), expected)
