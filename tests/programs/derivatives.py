"""Observing a function's gradient as well as its value, at only 25 points."""

import torch

import covary


class WithGradients(covary.models.ExactGP):
    def __init__(self, x, y, likelihood):
        super().__init__(x, y, likelihood)
        self.mean_module = covary.means.ConstantMeanGrad()
        self.covar_module = covary.kernels.ScaleKernel(covary.kernels.RBFKernelGrad(ard_num_dims=2))

    def forward(self, x):
        return covary.distributions.MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))


def truth(x):
    """[n, 3]: the value, then its two partial derivatives."""
    x = x.clone().requires_grad_()
    value = torch.sin(5 * x[:, 0]) * torch.exp(-2 * x[:, 1].square())
    (gradient,) = torch.autograd.grad(value.sum(), x)
    return torch.column_stack([value.detach(), gradient])


torch.manual_seed(0)
x = torch.rand(25, 2, dtype=torch.float64)
likelihood = covary.likelihoods.MultitaskGaussianLikelihood(num_tasks=3)
model = WithGradients(x, truth(x) + 0.05 * torch.randn(25, 3), likelihood)
print(covary.fit(model))

test_x = torch.rand(200, 2, dtype=torch.float64)
mean, _ = covary.freeze(model)(test_x)
rmse = (mean - truth(test_x)).square().mean(0).sqrt()
print(f"RMSE {rmse[0]:.3f} for the value, {rmse[1]:.3f} and {rmse[2]:.3f} for the derivatives")
assert rmse[0] < 0.03 and rmse[1:].max() < 0.2
