"""Kronecker and block covariances over tasks are the dense matrices that they stand for."""

import pytest
import torch
from support import builders, oracles
from support.builders import points
from support.oracles import close

import covary
from covary import kernels
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal


@pytest.mark.parametrize("per_task", [False, True])
@pytest.mark.parametrize(
    "key",
    [(slice(3, 9), slice(6)), (slice(1, 8), slice(None, None, 2)), ([7, 0, 7], slice(2, None)), (4, slice(None))],
    ids=str,
)
def test_any_block_of_a_multitask_matrix_is_the_dense_one(per_task, key):
    x = points(4)
    if per_task:
        kernel = builders.kernel("rbf_ard", (2, 3))
        lazy = MultitaskMultivariateNormal.from_batch_mvn(
            MultivariateNormal(torch.zeros(4), kernel(x))
        ).lazy_covariance_matrix
        dense = torch.einsum("baij,ac->biajc", oracles.kernel_matrix(kernel, x, x), torch.eye(3))
    else:
        kernel = kernels.MultitaskKernel(builders.kernel("rbf_ard"), 3, batch_shape=(2,))
        tasks = torch.arange(3.0)[:, None]
        factors = (
            oracles.kernel_matrix(kernel.data_covar_module, x, x),
            oracles.kernel_matrix(kernel.task_covar_module, tasks, tasks),
        )
        lazy, dense = kernel(x), torch.einsum("ij,bac->biajc", *factors)
    close(lazy[(..., *key)].to_dense(), dense.reshape(2, 12, 12)[(..., *key)])


def test_kronecker_and_block_operators_match_torch():
    a, b, blocks = torch.randn(2, 3), torch.randn(2, 2), torch.randn(3, 2, 2)
    close(covary.operators.KroneckerProductLinearOperator(a, b, b).to_dense(), torch.kron(torch.kron(a, b), b))
    close(covary.operators.BlockDiagLinearOperator(blocks).to_dense(), torch.block_diag(*blocks))
