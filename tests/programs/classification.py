"""Two classes in rings, told apart by a variational GP with a Bernoulli likelihood."""

import torch

import covary


class Classifier(covary.models.ApproximateGP):
    def __init__(self, inducing_points):
        q = covary.variational.CholeskyVariationalDistribution(len(inducing_points))
        super().__init__(covary.variational.VariationalStrategy(self, inducing_points, q))
        self.mean_module = covary.means.ConstantMean()
        self.covar_module = covary.kernels.ScaleKernel(covary.kernels.RBFKernel())

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def rings(count):
    labels = torch.randint(2, (count,)).float()
    directions = torch.nn.functional.normalize(torch.randn(count, 2), dim=-1)
    return directions * (1 + labels + 0.25 * torch.randn(count)).unsqueeze(-1), labels


torch.manual_seed(0)
(x, y), (test_x, test_y) = rings(400), rings(1000)
model, likelihood = Classifier(x[:20]), covary.likelihoods.BernoulliLikelihood()
print(covary.fit(model, x, y, likelihood=likelihood, max_iterations=100))

probability = covary.freeze(model, likelihood=likelihood, variance=False)(test_x)
accuracy = ((probability > 0.5) == test_y).float().mean()
print(f"Test accuracy {accuracy:.1%}. The rings overlap, so the best possible is 97.7%.")
assert accuracy > 0.95
