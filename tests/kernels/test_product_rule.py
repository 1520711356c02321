"""A product of kernels with derivatives is the covariance of the product's derivatives."""

import pytest
import torch
from support import oracles
from support.builders import gradients, scrambled
from support.oracles import close

import covary
from covary import kernels as K
from covary.errors import ShapeError

D = 2

PRODUCTS = {
    "rbf": (1, lambda **b: K.RBFKernelGrad(ard_num_dims=D, **b) * K.RBFKernelGrad()),
    "mixed": (1, lambda **b: K.ScaleKernel(K.Matern52KernelGrad(**b)) * K.PolynomialKernelGrad(2) * K.RBFKernelGrad()),
    "nested": (1, lambda **b: K.ScaleKernel((K.RBFKernelGrad(**b) + K.PolynomialKernelGrad(3)) * K.RBFKernelGrad())),
    "second": (2, lambda **b: K.RBFKernelGradGrad(ard_num_dims=D) * K.ScaleKernel(K.RBFKernelGradGrad(**b))),
}


def of_values(kernel, a, b):
    match kernel:
        case K.ScaleKernel():
            return kernel.outputscale[..., None, None] * of_values(kernel.base_kernel, a, b)
        case K.AdditiveKernel() | K.ProductKernel():
            parts = torch.stack(torch.broadcast_tensors(*[of_values(part, a, b) for part in kernel.kernels]))
            return parts.sum(0) if isinstance(kernel, K.AdditiveKernel) else parts.prod(0)
    name = type(kernel).__name__.replace("Grad", "").replace("52", "")
    own = {key: getattr(kernel, key, None) for key in ("active_dims", "lengthscale", "nu", "offset", "power")}
    return oracles.kernel_matrix(type(name, (), own)(), a, b)


def by_autograd(kernel, order, x1, x2):
    """The rows of one pair of points at a time."""

    def derivatives(value, point):
        (first,) = torch.autograd.grad(value, point, create_graph=True)
        second = [torch.autograd.grad(first[i], point, create_graph=True)[0][i] for i in range(D * (order - 1))]
        return [value, *first, *second]

    def block(a, b):
        a, b = a.clone().requires_grad_(), b.clone().requires_grad_()
        value = of_values(kernel, a[None], b[None]).sum()
        return torch.stack([torch.stack(derivatives(row, b)) for row in derivatives(value, a)])

    return torch.cat([torch.cat([block(a, b) for b in x2], 1) for a in x1])


@pytest.mark.parametrize("name", PRODUCTS)
def test_entries_and_gradients_are_the_derivatives_of_the_product(name):
    (order, build), x1, x2 = PRODUCTS[name], torch.rand(2, D), torch.rand(3, D)
    kernel = scrambled(build())
    sides = kernel(x1, x2).to_dense(), by_autograd(kernel, order, x1, x2)
    close(*[gradients(side, kernel.parameters()) for side in sides])


@pytest.mark.parametrize("points", [(), (3, 1)])
@pytest.mark.parametrize("name", PRODUCTS)
def test_batches_and_diagonals_agree_with_single_matrices(name, points):
    kernel, x = scrambled(PRODUCTS[name][1](batch_shape=torch.Size([2]))), torch.rand(*points, 4, D)
    whole = kernel(x).to_dense()
    close(kernel(x, diag=True), whole.diagonal(0, -2, -1))
    close(kernel[1](x).to_dense().reshape(whole[..., 1, :, :].shape), whole[..., 1, :, :])


class Model(covary.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, covary.likelihoods.MultitaskGaussianLikelihood(1 + D))
        self.mean, self.kernel = covary.means.ConstantMeanGrad(), kernel

    def forward(self, x):
        return covary.distributions.MultitaskMultivariateNormal(self.mean(x), self.kernel(x))


@pytest.mark.parametrize("suffix", [".pt", *(pytest.param(s, marks=pytest.mark.slow) for s in (".pt2", ".onnx"))])
def test_a_product_of_rbf_kernels_predicts_and_exports_as_the_narrower_one(suffix, tmp_path):
    x, y, query, single = torch.rand(6, D), torch.randn(6, 1 + D), torch.rand(4, D), K.RBFKernelGrad()
    single.lengthscale = single.lengthscale / 2**0.5
    model, expected = Model(x, y, K.RBFKernelGrad() * K.RBFKernelGrad()).eval(), Model(x, y, single).eval()(query)
    close((model(query).mean, model(query).covariance_matrix), (expected.mean, expected.covariance_matrix))
    close(covary.freeze(model)(query), (expected.mean, expected.variance))
    assert covary.export(model, tmp_path / f"model{suffix}").max_error < 1e-6


def test_factors_may_share_their_active_dims():
    x, factor = torch.rand(3, 3), K.RBFKernelGrad(active_dims=[2, 0])
    close(
        (factor * K.ScaleKernel(factor))(x, diag=True),
        (K.RBFKernelGrad() * K.ScaleKernel(K.RBFKernelGrad()))(x[:, [2, 0]], diag=True),
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: K.RBFKernelGrad() * K.RBFKernel(),
        lambda: K.RBFKernelGrad() * K.RBFKernelGradGrad(),
        lambda: K.RBFKernelGrad() * K.MultitaskKernel(K.RBFKernel(), 1 + D),
        lambda: K.MultitaskKernel(K.RBFKernelGrad(), 2) * K.MultitaskKernel(K.RBFKernelGrad(), 2),
        lambda: K.RBFKernelGrad(active_dims=[0]) * K.RBFKernelGrad(active_dims=[1]),
        lambda: K.RBFKernelGrad(active_dims=[0]) + K.ScaleKernel(K.RBFKernelGrad(active_dims=[1])),
    ],
)
def test_rows_that_mean_different_things_are_refused(build):
    with pytest.raises(ShapeError, match="derivatives"):
        build()(torch.rand(1, D))
