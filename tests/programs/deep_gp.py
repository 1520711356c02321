"""A two-layer deep GP learns a step, which no stationary kernel can follow."""

import torch

import covary
from covary.models.deep_gps import DeepGP, DeepGPLayer


class Layer(DeepGPLayer):
    def __init__(self, output_dims, mean):
        batch = [] if output_dims is None else [output_dims]
        q = covary.variational.CholeskyVariationalDistribution(12, batch_shape=batch)
        super().__init__(covary.variational.VariationalStrategy(self, torch.linspace(-2, 2, 12), q), 1, output_dims)
        self.mean = mean
        self.kernel = covary.kernels.ScaleKernel(covary.kernels.RBFKernel(batch_shape=batch), batch_shape=batch)

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


class TwoLayers(DeepGP):
    def __init__(self):
        super().__init__()
        self.warp = Layer(1, covary.means.LinearMean(1))
        self.head = Layer(None, covary.means.ConstantMean())

    def forward(self, x):
        return self.head(self.warp(x))


torch.manual_seed(0)
x = torch.linspace(-2, 2, 80)
y = x.sign() + 0.05 * torch.randn(80)
model, likelihood = TwoLayers(), covary.likelihoods.GaussianLikelihood()
with covary.settings.num_likelihood_samples(4):
    print(covary.fit(model, x, y, likelihood=likelihood, max_iterations=200))

test = 4 * torch.rand(500) - 2
mean, variance = covary.freeze(model, likelihood=likelihood)(test)
error = (mean - test.sign()).abs().mean()
print(f"Mean absolute error {error:.3f}, typical standard deviation {variance.median().sqrt():.3f}.")
assert error < 0.06
