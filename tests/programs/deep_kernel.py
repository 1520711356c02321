"""Deep kernel learning: a network finds the features in which a discontinuous function is smooth."""

import torch

import covary


class DeepKernel(covary.models.ExactGP):
    def __init__(self, x, y, likelihood):
        super().__init__(x, y, likelihood)
        self.network = torch.nn.Sequential(torch.nn.Linear(6, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
        self.scale = covary.utils.grid.ScaleToBounds(-1, 1)
        self.mean_module = covary.means.ConstantMean()
        self.covar_module = covary.kernels.ScaleKernel(covary.kernels.RBFKernel(ard_num_dims=2))

    def forward(self, x):
        features = self.scale(self.network(x))
        return covary.distributions.MultivariateNormal(self.mean_module(features), self.covar_module(features))


def sample(count):
    x = torch.randn(count, 6)
    return x, torch.sign(x[:, :3].sum(-1)) + 0.1 * torch.randn(count)


torch.manual_seed(0)
x, y = sample(300)
likelihood = covary.likelihoods.GaussianLikelihood()
model = DeepKernel(x, y, likelihood)

objective = covary.mlls.ExactMarginalLogLikelihood(likelihood, model)
optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
for _ in range(100):
    optimiser.zero_grad()
    loss = -objective(model(x), y)
    loss.backward()
    optimiser.step()

test_x, test_y = sample(500)
mean, _ = covary.freeze(model)(test_x)  # the network is part of the predictor
error = (mean - test_y).abs().mean()
print(f"Mean absolute error {error:.3f}, for a step from -1 to 1 under noise of 0.1")
assert error < 0.3
