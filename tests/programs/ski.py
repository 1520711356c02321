"""Structured kernel interpolation: 8,000 points in the plane, fitted exactly in the space of a 20 x 20 grid."""

import torch

import covary
from covary import kernels


class Interpolated(covary.models.ExactGP):
    def __init__(self, x, y, likelihood):
        super().__init__(x, y, likelihood)
        self.mean_module = covary.means.ConstantMean()
        grid = kernels.GridInterpolationKernel(kernels.RBFKernel(ard_num_dims=2), grid_size=20, num_dims=2)
        self.covar_module = kernels.ScaleKernel(grid)

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def truth(x):
    return torch.sin(7 * x[:, 0]) * torch.cos(3 * x[:, 1])


torch.manual_seed(0)
x, test = torch.rand(8000, 2), torch.rand(1000, 2)
model = Interpolated(x, truth(x) + 0.2 * torch.randn(len(x)), covary.likelihoods.GaussianLikelihood())
covary.fit(model, max_iterations=8)

mean, variance = covary.freeze(model)(test)
error = mean - truth(test)
rmse, covered = error.square().mean().sqrt(), (error.abs() < 2 * variance.sqrt()).float().mean()
print(f"RMSE {rmse:.3f} under noise of 0.2; {covered:.0%} of the true values are within two standard deviations.")
assert rmse < 0.02 and covered > 0.8
