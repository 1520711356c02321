"""Sparse regression: 3,000 observations, summarised by 25 learned inducing points."""

import torch

import covary


class SGPR(covary.models.ExactGP):
    def __init__(self, x, y, likelihood):
        super().__init__(x, y, likelihood)
        self.mean_module = covary.means.ConstantMean()
        base = covary.kernels.ScaleKernel(covary.kernels.RBFKernel(ard_num_dims=2))
        self.covar_module = covary.kernels.InducingPointKernel(base, x[:25].clone(), likelihood)

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def sample(count):
    x = torch.rand(count, 2, dtype=torch.float64)
    return x, torch.sin(6 * x[:, 0]) * torch.cos(3 * x[:, 1]) + 0.1 * torch.randn(count)


torch.manual_seed(0)
likelihood = covary.likelihoods.GaussianLikelihood()
model = SGPR(*sample(3000), likelihood)
print(covary.fit(model, tolerance=1e-5))

test_x, test_y = sample(1000)
mean, variance = covary.freeze(model, likelihood=likelihood)(test_x)
rmse = (mean - test_y).square().mean().sqrt()
coverage = ((mean - test_y).abs() < 1.96 * variance.sqrt()).double().mean()
print(f"RMSE {rmse:.3f} under noise of 0.1; the 95% intervals cover {coverage:.1%}")
assert rmse < 0.115 and 0.92 < coverage < 0.98
