"""A hand-written loss gets the trace term of the model's whole covariance."""

import pytest
import torch
from support.oracles import close
from support.precision import Exact, data, gaussian

from covary import kernels


class Tripled(kernels.Kernel):
    def __init__(self, inner, dense):
        super().__init__()
        self.inner, self.dense = inner, dense

    def forward(self, x1, x2, diag=False, **params):
        found = self.inner(x1, x2, diag=diag)
        return 3 * (found.to_dense() if self.dense else found)


WRAPPERS = {
    "lazy": (lambda kernel: Tripled(kernel, False), 3),
    "dense": (lambda kernel: Tripled(kernel, True), 3),
    "nested": (lambda kernel: Tripled(Tripled(kernel, False), True), 9),
}


@pytest.mark.parametrize("terms_first", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_s_scale_counts_whenever_the_term_is_read(name, terms_first):
    (wrap, scale), (x, y), likelihood = WRAPPERS[name], data(20), gaussian(0.1)
    sparse = kernels.InducingPointKernel(kernels.RBFKernel(), torch.tensor([0.1, 0.5, 0.8]), likelihood)
    model, base = Exact(x, y, wrap(sparse), likelihood), sparse.base_kernel
    parameters = [base.raw_lengthscale, sparse.inducing_points, likelihood.raw_noise]

    def rbf(a, b):
        return torch.exp(-0.5 * ((a - b.mT) / base.lengthscale) ** 2)

    for lengthscale in (0.2, 0.3):
        base.lengthscale, z = lengthscale, sparse.inducing_points
        gap = 1 - (rbf(x, z) @ torch.linalg.solve(rbf(z, z), rbf(z, x))).diagonal()
        expected, output = -0.5 * scale * (gap / likelihood.noise).sum(), model(x)
        if not terms_first:
            likelihood(output).log_prob(y)
        for _ in range(2):
            found = sum(term.loss() for term in model.added_loss_terms())
        close(*[(side, *torch.autograd.grad(side, parameters)) for side in (found, expected)], 1e-5)
