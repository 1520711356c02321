"""Models that name GPyTorch in each of the ways that people do."""

import functools

import gpytorch
import gpytorch as gpt
import linear_operator
import torch
from gpytorch.distributions import MultivariateNormal as Normal
from gpytorch.kernels import Kernel, RBFKernel
from gpytorch.utils.memoize import cached
from linear_operator.operators import DiagLinearOperator

BUILT = []


def normal(mean, covariance, kind=Normal):
    return kind(mean, covariance)


class Warped(RBFKernel):
    def forward(self, x1, x2, **params):
        return super().forward(x1.tanh(), x2.tanh(), **params)


class Rate(Kernel):
    def __init__(self):
        super().__init__()
        self.register_parameter("raw_rate", torch.nn.Parameter(torch.zeros(1)))
        self.register_constraint("raw_rate", gpytorch.constraints.Interval(0.5, 2.0))
        self.register_prior("rate_prior", gpytorch.priors.NormalPrior(1.0, 0.3), "rate")

    @property
    def rate(self):
        return self.raw_rate_constraint.transform(self.raw_rate)

    def forward(self, x1, x2, diag=False, **params):
        matrix = torch.exp(-self.rate * self.covar_dist(x1, x2, diag=diag, square_dist=True))
        return matrix if diag else linear_operator.to_linear_operator(matrix)


class Slope(gpytorch.means.Mean):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.slope * x[..., 0]


class Counts(gpytorch.likelihoods._OneDimensionalLikelihood):
    def forward(self, function_samples, **kwargs):
        return gpytorch.distributions.base_distributions.Poisson(function_samples.exp())


class Plain(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel=None, likelihood=None):
        super().__init__(x, y, likelihood or gpytorch.likelihoods.GaussianLikelihood())
        BUILT.append(type(self).__name__)
        self.mean_module = Slope()
        self.covar_module = gpytorch.kernels.ScaleKernel(Warped()) + Rate() if kernel is None else kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


class Aliased(Plain):
    def forward(self, x):
        assert isinstance(self.covar_module.kernels[1], Rate) and isinstance(self.covar_module, Kernel)
        with gpt.settings.debug(False):
            return Normal(self.mean_module(x), self.covar_module(x) + DiagLinearOperator(0.1 + x[..., 0].square()))


class Local(Plain):
    def forward(self, x):
        import gpytorch.distributions
        from linear_operator.operators import RootLinearOperator

        from support.written_for_gpytorch import normal as helper

        prior = gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))
        return helper(prior.mean, prior.lazy_covariance_matrix + RootLinearOperator(x))


class Mixin:
    @property
    def kind(self):
        return Normal

    @staticmethod
    def build(*arguments):
        return next(normal(*each) for each in [arguments])

    @functools.cached_property
    def also(self):
        return Normal

    @cached(name="one")
    def one(self):
        return 1.0

    def never_called(self):
        return gpytorch.models.exact_prediction_strategies.DefaultPredictionStrategy


class Mixed(Mixin, Plain):
    @torch.enable_grad()
    def forward(self, x):
        prior = super(Mixed, self).forward(x)  # noqa: UP008
        assert isinstance(prior, self.kind) and self.also is self.kind
        return self.build(prior.mean * self.one(), prior.lazy_covariance_matrix)


def closed(x, y):
    kind, net = Normal, torch.nn.Linear(x.shape[-1], 2)

    class Closed(Plain):
        def __init__(self):
            super().__init__(x, y, RBFKernel())
            self.net, self.again = net, self.covar_module
            self.covariance = lambda z: self.covar_module(net(z))
            self.mean_module.slope = self.likelihood.raw_noise
            self.register_prior("squared", gpytorch.priors.GammaPrior(2.0, 1.0), lambda m: self.again.lengthscale**2)

        def forward(self, z):
            return kind(self.mean_module(z), self.covariance(z))

    return Closed()


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self, z, wrap=None, batch=()):
        batch = torch.Size(batch)
        q = gpytorch.variational.CholeskyVariationalDistribution(len(z), batch_shape=batch)
        strategy = gpytorch.variational.VariationalStrategy(self, z, q)
        super().__init__(strategy if wrap is None else wrap(strategy))
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), RBFKernel(batch_shape=batch)

    def forward(self, x):
        return Normal(self.mean_module(x), self.covar_module(x))


class Network(torch.nn.Module):
    """For images ``[n, 2, 2]``."""

    def __init__(self):
        super().__init__()
        self.features = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2), torch.nn.Dropout())
        self.bounds, self.gp = gpytorch.utils.grid.ScaleToBounds(-1, 1), Variational(torch.randn(5, 2))

    def forward(self, images):
        return self.gp(self.bounds(self.features(images)))
