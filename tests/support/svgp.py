"""Variational GPs with inducing points, from covary or from GPyTorch."""

import torch

import covary


class Parts:
    def build(self, gp, z, family, strategy, batch, **options):
        shape = {"batch_shape": torch.Size(batch)}
        q = getattr(gp.variational, f"{family}VariationalDistribution")(z.shape[-2], **shape)
        super().__init__(getattr(gp.variational, f"{strategy}VariationalStrategy")(self, z, q, **options))
        self.mean = gp.means.ConstantMean(**shape)
        self.kernel = gp.kernels.ScaleKernel(gp.kernels.MaternKernel(ard_num_dims=z.shape[-1], **shape), **shape)


class Ours(Parts, covary.models.ApproximateGP):
    def __init__(self, z, family="Cholesky", strategy="", batch=(), **options):
        self.build(covary, z, family, strategy, batch, **options)

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


class Moments(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        out = self.model(x)
        return out.mean, out.variance


def data(n=30):
    x = 3 * torch.rand(n, 2)
    return x, torch.sin(2 * x[:, 0]) + 0.1 * torch.randn(n)


def stirred(*args, kind=Ours, **options):
    """A model with nothing at its starting value."""
    z = 3 * torch.rand(6, 2)
    model = kind(z, *args, **options)
    model(z)
    for name, parameter in model.named_parameters():
        step = 0.2 * torch.rand_like(parameter)
        parameter.data.add_(
            -step @ step.mT if name.endswith("natural_mat") else step.tril() if "tril" in name else step
        )
    return model


def gaussian(gp=covary):
    return gp.likelihoods.GaussianLikelihood()


class Coupled(Ours):
    def forward(self, x):
        return super().forward(x - x.mean(-2, keepdim=True) * x)


class Counts(covary.likelihoods.Likelihood):
    def forward(self, f):
        return torch.distributions.Poisson(f.exp())
