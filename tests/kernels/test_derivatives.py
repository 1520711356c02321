"""Derivative observations, against autograd on the plain formulas."""

import gpytorch
import pytest
import torch
from support import builders, oracles
from support.oracles import close

import covary

KERNELS = {
    "RBFKernelGrad": ("RBFKernel", {"ard_num_dims": 2}, 1),
    "RBFKernelGradGrad": ("RBFKernel", {"ard_num_dims": 2}, 2),
    "Matern52KernelGrad": ("MaternKernel", {"ard_num_dims": 2}, 1),
    "PolynomialKernelGrad": ("PolynomialKernel", {"power": 3}, 1),
}


def outputs(value, x, order):
    def slope(of):
        return torch.autograd.grad(of, x, create_graph=True)[0]

    first = slope(value)
    return [value, *first, *(slope(first[i])[i] for i in range(2 * (order - 1)))]


@pytest.mark.parametrize("name", KERNELS)
def test_entries_are_derivatives_of_the_plain_kernel(name):
    plain_name, options, order = KERNELS[name]
    kernel, plain = (
        builders.scrambled(getattr(covary.kernels, name)(**options)),
        getattr(covary.kernels, plain_name)(**options),
    )
    plain.load_state_dict(kernel.state_dict())
    left, right = torch.rand(2, 2), torch.rand(3, 2)

    def block(a, b):
        a, b = a.clone().requires_grad_(), b.clone().requires_grad_()
        value = oracles.kernel_matrix(plain, a[None], b[None])[0, 0]
        return torch.tensor([[entry.item() for entry in outputs(row, b, order)] for row in outputs(value, a, order)])

    close(kernel(left, right).to_dense(), torch.cat([torch.cat([block(a, b) for b in right], 1) for a in left]))
    close(kernel(right, diag=True), kernel(right).to_dense().diagonal())
    close(kernel(right)[1:7].to_dense(), kernel(right).to_dense()[1:7])


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("mean", ["Constant", "Linear"])
@pytest.mark.sweep
def test_a_model_matches_gpytorch_and_exports(name, mean, small_blocks, tmp_path):
    _, options, order = KERNELS[name]
    x, y, query, models = torch.rand(7, 2), torch.randn(7, 1 + 2 * order), torch.rand(5, 2), []
    for gp, Base in ((covary, builders.Exact), (gpytorch, builders.PeerExact)):

        class Model(Base):
            def forward(self, x):
                return self.gp.distributions.MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))

        kernel = gp.kernels.ScaleKernel(getattr(gp.kernels, name)(**options))
        models.append(builders.scrambled(Model(x, y, kernel, gp.likelihoods.MultitaskGaussianLikelihood(y.shape[-1]))))
        models[-1].mean_module = getattr(gp.means, f"{mean}Mean{'Grad' * order}")(*[2] * (mean == "Linear"))
    ours, theirs = models
    ours.load_state_dict(theirs.state_dict())
    close(
        builders.gradients(builders.loss(ours), ours.parameters()),
        builders.gradients(builders.loss(theirs, gpytorch), theirs.parameters()),
        1e-7,
    )
    with gpytorch.settings.lazily_evaluate_kernels(False):  # its GradGrad kernel only builds square matrices
        close(builders.Moments(ours.eval())(query), builders.Moments(theirs.eval())(query), 1e-7)
    assert covary.export(ours, tmp_path / "gp.pt").max_error < 1e-9
