"""Kernels and models that the tests run over. Each can be built from covary or from GPyTorch."""

from contextlib import contextmanager

import gpytorch
import torch

import covary

D = 4  # the last feature is a task number

KERNELS = {
    "rbf": lambda k, **b: k.RBFKernel(**b),
    "rbf_ard": lambda k, **b: k.ScaleKernel(k.RBFKernel(ard_num_dims=D, **b), **b),
    "matern_12": lambda k, **b: k.MaternKernel(0.5, ard_num_dims=D, **b),
    "matern_32": lambda k, **b: k.ScaleKernel(k.MaternKernel(1.5, active_dims=[0, 2], **b), **b),
    "matern_52": lambda k, **b: k.ScaleKernel(k.MaternKernel(2.5, ard_num_dims=D, **b), **b),
    "rq": lambda k, **b: k.RQKernel(ard_num_dims=D, **b),
    "periodic": lambda k, **b: k.PeriodicKernel(ard_num_dims=D, **b),
    "periodic_shared": lambda k, **b: k.PeriodicKernel(active_dims=[0, 1], **b),
    "cosine": lambda k, **b: k.CosineKernel(active_dims=[1], **b),
    "linear": lambda k, **b: k.LinearKernel(ard_num_dims=D, **b),
    "polynomial": lambda k, **b: k.PolynomialKernel(3, active_dims=[0, 1], **b),
    "constant": lambda k, **b: k.ConstantKernel(**b),
    "spectral": lambda k, **b: k.SpectralMixtureKernel(3, 2, active_dims=[0, 1], **b),
    "index": lambda k, **b: k.IndexKernel(3, rank=2, active_dims=[3], **b),
    **{f"wendland_{q}": lambda k, q=q, **b: k.PiecewisePolynomialKernel(q, **b) for q in range(4)},
    "composite": lambda k, **b: (
        k.ScaleKernel(k.PeriodicKernel(active_dims=[0], **b) * k.RBFKernel(**b), **b)
        + k.ScaleKernel(k.MaternKernel(1.5, **b), **b) * k.LinearKernel(**b)
    ),
}


def points(*shape):
    return torch.cat([torch.rand(*shape, D - 1), torch.randint(3, (*shape, 1))], -1)


def data(*shape):
    x = points(*shape)
    return x, torch.sin(4 * x[..., 0]) + x[..., 1] + 0.1 * torch.randn(shape)


def scrambled(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(0.4 * torch.randn_like(parameter))
    return module


def kernel(name, batch=(), gp=covary):
    return scrambled(KERNELS[name](gp.kernels, batch_shape=torch.Size(batch)))


class _Parts:
    def __init__(self, x, y, covar=None, likelihood=None, batch=()):
        batch = torch.Size(batch)
        super().__init__(x, y, likelihood or self.gp.likelihoods.GaussianLikelihood(batch_shape=batch))
        self.mean_module = self.gp.means.ConstantMean(batch_shape=batch)
        self.covar_module = self.gp.kernels.ScaleKernel(self.gp.kernels.RBFKernel()) if covar is None else covar

    def forward(self, x):
        return self.gp.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


class Exact(_Parts, covary.models.ExactGP):
    gp = covary


class PeerExact(_Parts, gpytorch.models.ExactGP):
    gp = gpytorch


def loss(model, gp=covary):
    return gp.ExactMarginalLogLikelihood(model.likelihood, model)(model(*model.train_inputs), model.train_targets)


def gradients(value, tensors):
    found = torch.autograd.grad(value.sum(), list(tensors), allow_unused=True, materialize_grads=True)
    return [value.detach(), *found]


@contextmanager
def exactly():
    with gpytorch.settings.max_cholesky_size(10**6), gpytorch.settings.fast_computations(False, False, False):
        yield


class Moments(torch.nn.Module):
    """The wrapper that users write."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        out = self.model(*inputs)
        return out.mean, out.variance


def _families(gp, Base):
    """Whole models in the styles that people write them, as functions of the number of points."""
    K, Normal = gp.kernels, gp.distributions.MultivariateNormal

    class Sinc(K.Kernel):
        has_lengthscale = True

        def forward(self, x1, x2, **params):
            r = self.covar_dist(x1[..., :1] / self.lengthscale, x2[..., :1] / self.lengthscale, **params) + 1e-3
            return torch.sin(r) / r

    class DeafToDiag(K.Kernel):
        def __init__(self):
            super().__init__()
            self.register_parameter(name="raw_rate", parameter=torch.nn.Parameter(torch.zeros(1)))
            self.register_constraint("raw_rate", gp.constraints.Interval(0.5, 2.0))

        def forward(self, x1, x2, diag=False, **params):
            rate = self.raw_rate_constraint.transform(self.raw_rate)
            return torch.exp(-rate * (x1.unsqueeze(-2) - x2.unsqueeze(-3)).square().sum(-1))

    class Warped(K.RBFKernel):
        def forward(self, x1, x2, **params):
            return super().forward(x1.tanh(), x2.tanh(), **params)

    class Deep(Base):
        def __init__(self, *args):
            super().__init__(*args)
            self.net = torch.nn.Sequential(torch.nn.Linear(D, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
            self.bounds = gp.utils.grid.ScaleToBounds(-1, 1)

        def forward(self, x):
            return super().forward(self.bounds(self.net(x)))

    class Hadamard(Base):
        def __init__(self, x, y):
            super().__init__((x[:, :3], x[:, 3:].long()), y)
            self.tasks = K.IndexKernel(3, rank=1)

        def forward(self, x, task):
            return Normal(self.mean_module(x), self.covar_module(x).mul(self.tasks(task)))

    class Opaque(Base):
        def forward(self, x):
            scale = 1 + x[..., :1]
            return Normal(self.mean_module(x), scale * self.covar_module(x).to_dense() * scale.transpose(-1, -2))

    class Coupled(Base):
        def forward(self, x):
            return super().forward(x / x.max())

    class Jittered(Base):
        def forward(self, x):
            return Normal(self.mean_module(x), (self.covar_module(x) * 1.5).add_jitter(0.01))

    class SummedBatch(Base):
        def forward(self, x):
            return Normal(self.mean_module(x), self.covar_module(x.transpose(-1, -2).unsqueeze(-1)).sum(-3))

    Multitask = gp.distributions.MultitaskMultivariateNormal

    class Shared(Base):
        def __init__(self, n, covar, rank=0):
            x, y = data(n)
            super().__init__(
                x, torch.stack([y, x[:, 2] - y], -1), covar, gp.likelihoods.MultitaskGaussianLikelihood(2, rank)
            )
            self.mean_module = gp.means.MultitaskMean(self.mean_module, 2)

        def forward(self, x):
            return Multitask(self.mean_module(x), self.covar_module(x))

    class Separate(Shared):
        def __init__(self, n):
            super().__init__(n, kernel("matern_52", (2,), gp))
            self.mean_module = gp.means.ConstantMean(batch_shape=torch.Size([2]))

        def forward(self, x):
            return Multitask.from_batch_mvn(Normal(self.mean_module(x), self.covar_module(x)))

    def linear_mean(n):
        model = Base(*data(n), kernel("matern_52", gp=gp))
        model.mean_module = gp.means.LinearMean(D)
        return model

    return {
        "rbf": lambda n: Base(*data(n)),
        "linear_mean": linear_mean,
        "every_builtin": lambda n: Base(
            *data(n),
            K.AdditiveKernel(
                *[
                    kernel(k, gp=gp)
                    for k in KERNELS
                    if k not in ("index", "wendland_2", "composite", "rbf", "wendland_0", "periodic_shared")
                ]
            ),
        ),
        "batch": lambda n: Base(*data(2, n), kernel("matern_52", (2,), gp), batch=(2,)),
        "fixed_noise": lambda n: Base(
            *data(n), None, gp.likelihoods.FixedNoiseGaussianLikelihood(0.05 + torch.rand(n), True)
        ),
        "hadamard": lambda n: Hadamard(*data(n)),
        "deep": lambda n: Deep(*data(n)),
        "own_kernels": lambda n: Base(*data(n), K.ScaleKernel(Sinc()) + DeafToDiag() * Warped()),
        "kronecker": lambda n: Shared(n, K.MultitaskKernel(K.MaternKernel(), 2), rank=1),
        "lcm": lambda n: Shared(n, K.LCMKernel([K.RBFKernel(), K.LinearKernel()], 2)),
        "separate_tasks": Separate,
        "opaque": lambda n: Opaque(*data(n)),
        "coupled": lambda n: Coupled(*data(n)),
        "jittered": lambda n: Jittered(*data(n)),
        "summed_batch": lambda n: SummedBatch(*data(n), K.RBFKernel(batch_shape=torch.Size([D]))),
    }


_FAMILIES = {covary: _families(covary, Exact), gpytorch: _families(gpytorch, PeerExact)}
FAMILIES = list(_FAMILIES[covary])


def family(name, n=30, gp=covary):
    """The same model for the same name, from either library, after one pass in training mode."""
    torch.manual_seed(1)
    model = _FAMILIES[gp][name](n)
    generator = torch.Generator().manual_seed(2)
    with torch.no_grad():
        for _, parameter in sorted(model.named_parameters()):
            parameter.copy_(0.4 * torch.randn(parameter.shape, generator=generator))
        model(*model.train_inputs)
    return model


def queries(name, *shape):
    x = points(*shape)
    return (x[..., :3], x[..., 3:].long()) if name == "hadamard" else (x,)
