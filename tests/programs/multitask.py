"""Two correlated outputs, learned together by a Kronecker model."""

import torch

import covary


class Multitask(covary.models.ExactGP):
    def __init__(self, x, y, likelihood):
        super().__init__(x, y, likelihood)
        self.mean_module = covary.means.MultitaskMean(covary.means.ConstantMean(), num_tasks=2)
        self.covar_module = covary.kernels.MultitaskKernel(covary.kernels.RBFKernel(), num_tasks=2, rank=1)

    def forward(self, x):
        return covary.distributions.MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))


def truth(x):
    wave = torch.sin(8 * x)
    return torch.stack([wave, 3 - 2 * wave], -1)


torch.manual_seed(0)
x = torch.rand(80, dtype=torch.float64)
y = truth(x) + torch.tensor([0.05, 1.0]) * torch.randn(80, 2)  # the second output is very noisy

likelihood = covary.likelihoods.MultitaskGaussianLikelihood(num_tasks=2)
model = Multitask(x, y, likelihood)
print(covary.fit(model))

test_x = torch.linspace(0, 1, 100, dtype=torch.float64)
with torch.no_grad():
    rmse = (model(test_x).mean - truth(test_x)).square().mean(0).sqrt()
    tasks = model.covar_module.task_covar_module.covar_matrix.to_dense()
correlation = tasks[0, 1] / tasks.diagonal().prod().sqrt()
print(f"RMSE {rmse[0]:.3f} and {rmse[1]:.3f}; the outputs' correlation is {correlation:.2f}")
assert rmse[0] < 0.05 and rmse[1] < 0.3 and correlation < -0.9
