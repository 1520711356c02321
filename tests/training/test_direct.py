"""A model of built-in parts is searched without its modules, and no other is mistaken for one."""

import math

import numpy as np
import pytest
import torch
from support import builders, oracles
from support.builders import D, Exact, data, loss
from support.oracles import close

import covary
from covary import constraints, kernels, likelihoods, priors
from covary.training.objectives.coordinates import Coordinates
from covary.training.objectives.direct import direct_objective
from covary.training.objectives.general import GeneralObjective


class Composed(Exact):
    """It counts its calls, and does all that a ``forward`` may do."""

    calls = 0

    def __init__(self, x, y):
        super().__init__(x, y)
        self.other = kernels.MaternKernel(1.5)

    def forward(self, x):
        self.calls += 1
        covariance = self.covar_module(x.tanh()) * self.other(x[:, :1] ** 2) + 0.3 * self.other(x)
        return covary.distributions.MultivariateNormal(2 * self.mean_module(x) + x[:, 0], covariance.add_jitter(0.01))


def with_mean(mean):
    model = Exact(*data(12))
    model.mean_module = mean
    return model


def with_prior(prior, batch=()):
    covar = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=D, lengthscale_prior=prior, batch_shape=batch))
    covar.register_prior("shared", priors.GammaPrior(2.0, 1.0), "outputscale")
    return Exact(*data(*batch, 12), covar, batch=batch)


def tied_and_frozen():
    first, second = kernels.RBFKernel(lengthscale_constraint=constraints.Interval(0.1, 3)), kernels.RQKernel()
    second.raw_lengthscale = first.raw_lengthscale
    second.raw_alpha.requires_grad_(False)
    second.raw_lengthscale_constraint = first.raw_lengthscale_constraint
    return Exact(*data(12), first + second)


def with_gaps(batch):
    x, y = data(*batch, 12)
    y.view(-1)[[1, 4, 5]] = math.nan
    return Exact(x, y, kernels.RBFKernel(lengthscale_prior=priors.GammaPrior(2.0, 2.0)), batch=batch)


PRIORS = [
    priors.NormalPrior(1.0, 0.5),
    priors.NormalPrior(0.0, 2.0, transform=torch.log),
    priors.LogNormalPrior(torch.arange(4.0) / 4, 0.7),
    priors.HalfNormalPrior(2.0),
    priors.HalfCauchyPrior(0.5),
    priors.UniformPrior(0.1, 5.0),
    priors.SmoothedBoxPrior(0.6, 0.8, 0.3),
    priors.HorseshoePrior(0.4),
]
MODELS = {
    **{name: lambda name=name: Exact(*data(12), builders.kernel(name)) for name in builders.KERNELS if name != "index"},
    **{f"prior {i}": lambda prior=prior: with_prior(prior.double()) for i, prior in enumerate(PRIORS)},
    "composed": lambda: Composed(*data(12)),
    "linear mean": lambda: with_mean(covary.means.LinearMean(D)),
    "zero mean": lambda: with_mean(covary.means.ZeroMean()),
    "known noise": lambda: Exact(*data(12), None, likelihoods.FixedNoiseGaussianLikelihood(torch.rand(12), True)),
    "tied and frozen": tied_and_frozen,
    "batch": lambda: with_prior(priors.GammaPrior(3.0, 4.0), (2, 3)),
    "batch of targets": lambda: Exact(builders.points(12), torch.randn(3, 12)),
    "gaps": lambda: with_gaps(()),
    "gaps in a batch": lambda: with_gaps((2,)),
    "wide saas": lambda: covary.models.SaasGP(torch.rand(12, 50) / 3, torch.randn(12)),
    "wide": lambda: Exact(torch.rand(12, 50) / 5, torch.randn(12), kernels.RBFKernel(ard_num_dims=50)),
    "saas": lambda: covary.models.SaasGP(torch.rand(12, 3), torch.randn(12)),
}


def objectives(model):
    objective = covary.ExactMarginalLogLikelihood(model.likelihood, model)
    space = Coordinates(objective)
    return direct_objective(model, objective, model.train_targets, space), GeneralObjective(model, objective, space)


@pytest.mark.parametrize("name", MODELS)
def test_it_has_the_model_s_own_value_and_gradient_away_from_where_it_was_traced(name):
    with covary.settings.observation_nan_policy("mask" if "gaps" in name else "ignore"):
        direct, general = objectives(builders.scrambled(MODELS[name]()))
        space = general.space
        for offset in np.random.default_rng(0).normal(0, 0.7, (2, len(space.start))):
            vector = np.clip(space.start + offset, *space.bounds)
            expected = general(vector)
            close(direct(vector, 0).value, expected.value)
            for order in 1, 2:
                found = direct(vector, order)
                close(
                    torch.tensor([found.value, *found.gradient]),
                    torch.tensor([expected.value, *expected.gradient]),
                    1e-7,
                )


def test_the_information_is_that_of_the_dense_formula():
    x, y = data(15)
    model = Exact(x, y, kernels.ScaleKernel(kernels.RBFKernel(lengthscale_prior=priors.LogNormalPrior(0.0, 0.5))))
    direct, general = objectives(model)
    names = [name.rpartition("raw_")[2] for name in general.space.sizes]

    def matrix(z):
        z = dict(zip(names, z, strict=True))
        return (z["outputscale"] - torch.cdist(x, x) ** 2 / (2 * z["lengthscale"]).exp() / 2).exp() + z[
            "noise"
        ].exp() * torch.eye(15)

    z = torch.tensor(general.space.start) - 0.4
    inverse, mean, lengthscale = matrix(z).inverse(), names.index("constant"), names.index("lengthscale")
    slopes = torch.stack([matrix(z + step) - matrix(z - step) for step in 1e-5 * torch.eye(4)]) / 2e-5
    directions = slopes @ inverse @ (y - z[mean])
    expected = directions @ inverse @ directions.T / 2
    expected[mean, mean] = inverse.sum()
    expected[lengthscale, lengthscale] += 1 / 0.5**2
    close(15 * torch.tensor(direct(z.numpy(), 2).information), expected, 1e-6)


def test_a_fit_calls_the_model_no_more_often_for_more_steps():
    x, y = data(30)
    short, long = Composed(x, y), Composed(x, y)
    reports = covary.fit(short, max_iterations=2), covary.fit(long, restarts=3)
    assert reports[1].evaluations > reports[0].evaluations + 20 and long.calls == short.calls
    close(loss(long.train()).item(), reports[1].objective)


class Kinked(Exact):
    """Its outputscale has another meaning for short lengthscales, which nothing shows near a long one."""

    def forward(self, x):
        factor = 1 + 20 * (0.3 - self.covar_module.base_kernel.lengthscale).clamp_min(0)
        return covary.distributions.MultivariateNormal(self.mean_module(x), factor * self.covar_module(x))


def test_a_forward_that_changes_along_the_way_is_fitted_as_itself():
    x = torch.linspace(0, 1, 40).unsqueeze(-1)
    y = torch.sin(9 * x[:, 0]) + 0.05 * torch.randn(40)
    start = {"covar_module.base_kernel.lengthscale": 0.31, "likelihood.noise": 0.01, "covar_module.outputscale": 1.0}
    kinked, plain = Kinked(x, y).initialize(**start), Exact(x, y).initialize(**start)
    assert objectives(Kinked(x, y).initialize(**start))[0] is not None
    report = covary.fit(kinked)
    close([report.objective, loss(kinked.train()).item()], [covary.fit(plain).objective] * 2, 1e-5)


class Warped(Exact):
    def forward(self, x):
        return super().forward(x * self.covar_module.outputscale.detach())


class Bent(Exact):
    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean_module(x).sin(), self.covar_module(x))


def hooked(register):
    model = Exact(*data(12))
    register(model)
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: Warped(*data(12)),
        lambda: Bent(*data(12)),
        lambda: hooked(lambda model: model.covar_module.register_forward_hook(lambda *_: None)),
        lambda: hooked(lambda model: model.covar_module.raw_outputscale.register_hook(torch.zeros_like)),
        lambda: with_prior(priors.MultivariateNormalPrior(torch.zeros(D), torch.eye(D))),
    ],
)
def test_it_steps_aside_for_what_it_cannot_follow(build):
    assert objectives(build())[0] is None


def test_it_reaches_the_optimum_of_l_bfgs_in_fewer_steps():
    x, y = data(60)
    direct, general = (Exact(x, y, builders.KERNELS["matern_52"](kernels)) for _ in range(2))
    for model in direct, general:
        model.initialize(**{"covar_module.base_kernel.lengthscale": 1.0, "likelihood.noise": 0.1})
    general.register_forward_hook(lambda *_: None)
    newton, lbfgs = covary.fit(direct), covary.fit(general)
    assert newton.objective > lbfgs.objective - 1e-7 and newton.iterations < 0.7 * lbfgs.iterations
    close(oracles.objective(direct, x, y).item(), newton.objective)


def test_a_row_of_a_linear_mean_that_hardly_moves_in_the_trace_stays_linear():
    """At such a row, a product of powers fits both of the trace's points just as well."""
    weights, x = [], torch.rand(12, 2)

    def traced(x):
        model = Exact(x, x.sum(-1), kernels.RBFKernel())
        model.mean_module = covary.means.LinearMean(2, bias=False).initialize(weights=torch.tensor([[3.0], [-1.0]]))
        forward = model.forward
        model.forward = lambda x: (weights.append(model.mean_module.weights.detach().clone()[:, 0]), forward(x))[1]
        objective = covary.ExactMarginalLogLikelihood(model.likelihood, model)
        space = Coordinates(objective)
        return direct_objective(model, objective, model.train_targets, space), GeneralObjective(model, objective, space)

    traced(x)
    x[0] = (weights[1] - weights[0]).flip(0) * torch.tensor([1.0, -1.0])
    direct, general = traced(x)
    far = general.space.start + np.arange(len(general.space.start))
    assert direct(far, 0).value == pytest.approx(general(far, 0).value, rel=1e-9)
