"""Exact GPs whose kernels have low rank, from covary or from GPyTorch."""

import torch

import covary
from covary import kernels
from support.builders import D, Exact, PeerExact, data, points, scrambled


class Laplace(kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **params):
        return torch.exp(-((x1.unsqueeze(-2) - x2.unsqueeze(-3)) / self.lengthscale).abs().sum(-1))


def sgpr(k, likelihood, **b):
    return k.InducingPointKernel(k.ScaleKernel(k.MaternKernel(ard_num_dims=D, **b), **b), points(6), likelihood)


KERNELS = {
    "sgpr": sgpr,
    "rff": lambda k, likelihood, **b: k.ScaleKernel(k.RFFKernel(5, D, ard_num_dims=D, **b), **b),
    "linear": lambda k, likelihood, **b: k.LinearKernel(ard_num_dims=D, **b),
    "sum": lambda k, likelihood, **b: k.ScaleKernel(sgpr(k, likelihood, **b), **b) + k.RFFKernel(2, D),
    "product": lambda k, likelihood, **b: sgpr(k, likelihood, **b) * k.LinearKernel(active_dims=[0, 1]),
    "own_points": lambda k, likelihood, **b: k.InducingPointKernel(
        k.RBFKernel(), torch.rand(*b["batch_shape"], 5, 2), likelihood, active_dims=(0, 2)
    ),
    "own_base": lambda k, likelihood, **b: k.InducingPointKernel(Laplace(), points(5), likelihood),
}


def build(name, n=30, batch=(), gp=covary, kind=None):
    torch.manual_seed(1)
    batch = torch.Size(batch)
    likelihood = gp.likelihoods.GaussianLikelihood(batch_shape=batch)
    kernel = KERNELS[name](gp.kernels, likelihood, batch_shape=batch)
    return scrambled((kind or (Exact if gp is covary else PeerExact))(*data(*batch, n), kernel, likelihood, batch))


def over_tasks(n=20, batch=(), rank=0, gp=covary):
    torch.manual_seed(1)
    batch = torch.Size(batch)
    likelihood = gp.likelihoods.MultitaskGaussianLikelihood(3, rank, batch)
    kernel = gp.kernels.MultitaskKernel(sgpr(gp.kernels, likelihood), 3, batch_shape=batch)

    class Tasks(Exact if gp is covary else PeerExact):
        def forward(self, x):
            return gp.distributions.MultitaskMultivariateNormal(x[..., :3] * 0, self.covar_module(x))

    return Tasks(points(n), torch.randn(n, 3), kernel, likelihood)
