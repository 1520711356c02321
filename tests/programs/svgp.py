"""Regression on many points with a stochastic variational GP, trained by minibatches in a loop of one's own."""

import torch

import covary


class SVGP(covary.models.ApproximateGP):
    def __init__(self, inducing_points):
        q = covary.variational.NaturalVariationalDistribution(len(inducing_points))
        super().__init__(covary.variational.VariationalStrategy(self, inducing_points, q))
        self.mean_module = covary.means.ConstantMean()
        self.covar_module = covary.kernels.ScaleKernel(covary.kernels.RBFKernel())

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def truth(x):
    return torch.sin(2 * x[:, 0]) * torch.cos(x[:, 1])


torch.manual_seed(0)
x, test_x = 3 * torch.rand(20_000, 2), 3 * torch.rand(1000, 2)
y, test_y = truth(x) + 0.2 * torch.randn(len(x)), truth(test_x) + 0.2 * torch.randn(len(test_x))

model, likelihood = SVGP(x[:40]), covary.likelihoods.GaussianLikelihood()
elbo = covary.mlls.VariationalELBO(likelihood, model, num_data=len(x))
optimisers = [
    covary.optim.NGD(model.variational_parameters(), num_data=len(x), lr=0.2),
    torch.optim.Adam([*model.hyperparameters(), *likelihood.parameters()], lr=0.05),
]
for _ in range(4):
    for rows in torch.randperm(len(x)).split(500):
        elbo.zero_grad()
        (-elbo(model(x[rows]), y[rows])).backward()
        for optimiser in optimisers:
            optimiser.step()

mean, variance = covary.freeze(model, likelihood=likelihood)(test_x)
error = (mean - truth(test_x)).square().mean().sqrt()
covered = ((test_y - mean).abs() < 2 * variance.sqrt()).float().mean()
print(f"RMSE against the true function {error:.3f}; {covered:.0%} of new observations within two standard deviations")
assert error < 0.07 and 0.92 < covered < 0.995
