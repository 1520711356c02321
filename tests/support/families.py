"""One small model of every family, as ``(model, x, y, likelihood)``. An exact GP holds the last three itself."""

from functools import partial

import torch

import covary
from covary import likelihoods
from support import builders, deep_models, low_rank_models, multitask_svgp, strategies, svgp


def exact(build, *args):
    return build(*args), None, None, None


def strategy(name):
    model = strategies.stirred(name)
    x = model.variational_strategy.inducing_points.detach().reshape(-1, 2)[:10] if "neighbours" in name else None
    return model, 3 * torch.rand(10, 2) if x is None else x, torch.randn(10), model.likelihood


def classifier(family):
    return (
        svgp.stirred(family),
        3 * torch.rand(9, 2),
        torch.rand(9).round(),
        likelihoods.BernoulliLikelihood(),
    )


def tasks(kind):
    model = builders.scrambled(multitask_svgp.build(kind))
    return model, torch.rand(8, 1), torch.randn(8, 3), likelihoods.MultitaskGaussianLikelihood(3)


def deep(**options):
    model = deep_models.deep(**options)
    return model, torch.randn(8, 3), torch.randn(8, *[options["tasks"]] if "tasks" in options else []), model.likelihood


def decoder():
    model = deep_models.gplvm(start=torch.randn(8, 2), outputs=4)
    return model, torch.randn(8, 2), torch.randn(4, 8), likelihoods.GaussianLikelihood()


def derivatives():
    class Slopes(builders.Exact):
        def forward(self, x):
            return covary.distributions.MultitaskMultivariateNormal(0 * x.repeat(1, 2), self.covar_module(x))

    noise = likelihoods.MultitaskGaussianLikelihood(2)
    return Slopes(torch.rand(8, 1), torch.randn(8, 2), covary.kernels.RBFKernelGrad(), noise)


def on_a_grid(count, kernel):
    return builders.Exact(torch.rand(count, 2), torch.randn(count), kernel(covary.kernels))


def ski(k):
    return k.ScaleKernel(k.GridInterpolationKernel(k.RBFKernel(), 7, grid_bounds=[(-0.2, 1.2)] * 2))


def additive_ski(k):
    return k.AdditiveStructureKernel(k.GridInterpolationKernel(k.MaternKernel(), 9, 1), 2)


def full_grid():
    axes = [torch.linspace(0, 1, 4), torch.linspace(0, 1, 5)]
    kernel = covary.kernels.GridKernel(covary.kernels.RBFKernel(), axes)
    return builders.Exact(covary.utils.grid.create_data_from_grid(axes), torch.randn(20), kernel)


def grid_strategy():
    def build(v, model, z):
        q = v.CholeskyVariationalDistribution(8)
        return v.GridInterpolationVariationalStrategy(model, 8, [(-0.2, 1.2)], q)

    model = strategies.Ours(None, build)
    return model, torch.rand(9, 1), torch.randn(9), model.likelihood


def heteroskedastic():
    noise = likelihoods.HeteroskedasticNoise(builders.Exact(*builders.data(6)))
    return builders.Exact(*builders.data(9), None, likelihoods._GaussianLikelihoodBase(noise))


EVERY = {
    **{name: partial(exact, builders.family, name, 12) for name in builders.FAMILIES},
    **{name: partial(exact, low_rank_models.build, name) for name in ("sgpr", "rff", "own_base")},
    "sgpr_tasks": partial(exact, low_rank_models.over_tasks),
    "ski": partial(exact, on_a_grid, 300, ski),
    "additive_ski": partial(exact, on_a_grid, 12, additive_ski),
    "full_grid": partial(exact, full_grid),
    "grid_strategy": grid_strategy,
    "derivatives": partial(exact, derivatives),
    "heteroskedastic": partial(exact, heteroskedastic),
    **{name: partial(strategy, name) for name in ("plain", "unwhitened", *strategies.KINDS)},
    **{family: partial(classifier, family) for family in ("MeanField", "Delta", "Natural")},
    **{kind: partial(tasks, kind) for kind in ("independent", "lmc")},
    "deep_gp": partial(deep, tasks=2),
    "dspp": partial(deep, dspp=True),
    "gplvm": decoder,
}


class _Objective(torch.nn.Module):
    def __init__(self, mll, model, inputs, for_noise=()):
        super().__init__()
        self.mll, self.model, self.inputs, self.for_noise = mll, model.train(), inputs, for_noise

    def forward(self, targets):
        return self.mll(self.model(*self.inputs), targets, *self.for_noise)


def objective(model, x, y, likelihood, device="cpu"):
    """A family's usual objective as a module that takes the targets, and those targets."""
    model.to(device)
    if x is None:
        evidence = covary.ExactMarginalLogLikelihood(model.likelihood, model)
        return _Objective(evidence, model, model.train_inputs, model.train_inputs), model.train_targets
    bound = covary.mlls.VariationalELBO(likelihood.to(device), model, num_data=len(x))
    if isinstance(model, covary.models.deep_gps.DeepGP):
        bound = covary.mlls.DeepApproximateMLL(bound)
    return _Objective(bound, model, (x.to(device),)), y.to(device)
