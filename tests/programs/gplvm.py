"""A Bayesian GPLVM finds the angle behind eight noisy measurements, and decodes them from it again."""

import torch

import covary
from covary.models.gplvm import BayesianGPLVM, VariationalLatentVariable


class Model(BayesianGPLVM):
    def __init__(self, start, outputs):
        count, width = start.shape
        prior = covary.priors.NormalPrior(torch.zeros(count, width), torch.ones(count, width))
        q = covary.variational.CholeskyVariationalDistribution(10, batch_shape=[outputs])
        strategy = covary.variational.VariationalStrategy(self, torch.linspace(-2, 2, 10), q)
        super().__init__(VariationalLatentVariable(count, outputs, width, start, prior), strategy)
        self.mean = covary.means.ZeroMean()
        self.kernel = covary.kernels.ScaleKernel(covary.kernels.RBFKernel())

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


torch.manual_seed(0)
angle = 3 * torch.rand(100, 1)
y = torch.sin(angle * torch.linspace(0.5, 2, 8) + torch.arange(8)) + 0.05 * torch.randn(100, 8)
left, sizes, right = torch.linalg.svd(y - y.mean(0), full_matrices=False)
linear_error = (y.mean(0) + sizes[0] * left[:, :1] * right[:1] - y).std()

model = Model(left[:, :1] / left[:, 0].std(), outputs=8)
print(covary.fit(model, y=y, likelihood=covary.likelihoods.GaussianLikelihood(), max_iterations=300))

latent = model.X.q_mu.detach()
error = (covary.freeze(model, variance=False)(latent).T - y).std()
agreement = torch.cat([latent, angle], 1).T.corrcoef()[0, 1].abs()
print(f"Correlation with the angle {agreement:.3f}. Error {error:.3f}, against {linear_error:.3f} by PCA.")
assert agreement > 0.95 and error < linear_error / 2
