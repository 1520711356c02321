"""Exact GPs with kernels on grids, from covary or from GPyTorch."""

import torch
from covary.utils import grid as grids

import covary
from covary import kernels as K
from support.builders import Exact, PeerExact, gradients, loss

UNIT = [(0.0, 1.0)]
TWO = torch.Size([2])


def sample(*shape):
    x = torch.rand(shape)
    return x, torch.sin(5 * x).sum(-1) + 0.1 * torch.randn(shape[:-1])


def everything(model, test):
    """The objective, a prediction, and the gradients of both."""
    found = gradients(loss(model.train()), model.parameters())
    posterior, at = model.eval()(test), test.clone().requires_grad_()
    found += [posterior.mean, posterior.variance, posterior.covariance_matrix]
    found += gradients(posterior.mean.sum() + posterior.variance.sum(), model.parameters())
    return found + gradients(model(at).mean.sum() + model(at).variance.sum(), [at])


def ski(base=None, size=9, features=2, **options):
    return K.GridInterpolationKernel(base or K.RBFKernel(), size, grid_bounds=UNIT * features, **options)


class Deep(Exact):
    def __init__(self, x, y):
        super().__init__(x, y, K.ScaleKernel(K.GridInterpolationKernel(K.RBFKernel(), 12, grid_bounds=[(-1, 1)] * 2)))
        self.net, self.bounds = torch.nn.Linear(2, 2), grids.ScaleToBounds(-1, 1)

    def forward(self, x):
        return super().forward(self.bounds(self.net(x)))


class Tasks(Exact):
    def __init__(self, x, y, covar, rank=0):
        likelihood = covary.likelihoods.MultitaskGaussianLikelihood(2, rank)
        super().__init__(x, torch.stack([y, y * y], -1), covar, likelihood)

    def forward(self, x):
        covariance, normal = self.covar_module(x), covary.distributions.MultitaskMultivariateNormal
        if self.covar_module.batch_shape:
            return normal.from_batch_mvn(covary.distributions.MultivariateNormal(self.mean_module(x), covariance))
        return normal(self.mean_module(x).unsqueeze(-1).expand(-1, 2), covariance)


class Hadamard(Exact):
    def __init__(self, x, y, covar):
        super().__init__(x, y, covar)
        self.tasks = K.IndexKernel(2)

    def forward(self, x):
        covariance = self.covar_module(x) * self.tasks((x[..., :1] > 0.5).long())
        return covary.distributions.MultivariateNormal(self.mean_module(x), covariance)


def known_noise(y):
    return covary.likelihoods.FixedNoiseGaussianLikelihood(0.05 + torch.rand_like(y), True)


MODELS = {
    "ard": lambda x, y: Exact(x, y, K.ScaleKernel(ski(K.RBFKernel(ard_num_dims=2), [8, 13]))),
    "long_smooth": lambda x, y: Exact(x, y, ski(size=700, features=1, active_dims=[0])),
    "long_rough": lambda x, y: Exact(x, y, ski(K.MaternKernel(0.5), 170, 1, active_dims=[0])),
    "dynamic": lambda x, y: Exact(x, y, K.GridInterpolationKernel(K.MaternKernel(), 10, 2), known_noise(y)),
    "batch": lambda x, y: Exact(x, torch.stack([y, -y]), K.ScaleKernel(ski(K.RBFKernel(batch_shape=TWO))), batch=[2]),
    "sum": lambda x, y: Exact(x, y, ski(size=6) + K.LinearKernel() * ski(features=1, active_dims=[1])),
    "additive": lambda x, y: Exact(x, y, K.AdditiveStructureKernel(K.ScaleKernel(ski(features=1)), 2)),
    "product": lambda x, y: Exact(x, y, K.ScaleKernel(K.ProductStructureKernel(ski(features=1), 2))),
    "deep": Deep,
    "hadamard": lambda x, y: Hadamard(x, y, ski(size=6)),
    "kronecker": lambda x, y: Tasks(x, y, K.MultitaskKernel(ski(), 2), rank=1),
    "lcm": lambda x, y: Tasks(x, y, K.LCMKernel([ski(size=5), ski(K.MaternKernel(), 6)], 2)),
    "separate_tasks": lambda x, y: Tasks(x, y, ski(K.RBFKernel(batch_shape=TWO), 6)),
}


def on_full_grid(gp=covary, likelihood=None):
    axes = [torch.linspace(0, 1, 5), torch.linspace(0, 2, 4), torch.linspace(0, 1, 3)]
    x = grids.create_data_from_grid(axes)
    kernel = gp.kernels.ScaleKernel(gp.kernels.GridKernel(gp.kernels.RBFKernel(ard_num_dims=3), axes))
    return (Exact if gp is covary else PeerExact)(x, x.sum(-1).sin(), kernel, likelihood)
