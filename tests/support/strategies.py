"""A model with each variational strategy, from covary or from GPyTorch."""

import gpytorch
import torch

import covary
from support.svgp import gaussian


def inducing(name, family="Cholesky", batch=(), **options):
    def build(v, model, z):
        q = getattr(v, f"{family}VariationalDistribution")(z.shape[-2], batch_shape=torch.Size(batch))
        return getattr(v, f"{name}VariationalStrategy")(model, z.expand(*batch, -1, -1).clone(), q, **options)

    return build


def orthogonal(v, model, z):
    base = inducing("")(v, model, z[:4])
    return v.OrthogonallyDecoupledVariationalStrategy(base, z[4:], v.DeltaVariationalDistribution(len(z) - 4))


# Each with the batch shape of its kernel.
STRATEGIES = {
    "plain": (inducing(""), ()),
    "unwhitened": (inducing("Unwhitened"), ()),
    "large batch": (inducing("LargeBatch"), ()),
    "ciq": (inducing("Ciq"), ()),
    "ciq natural": (inducing("Ciq", "Natural"), ()),
    "orthogonal": (orthogonal, ()),
    "decoupled": (inducing("BatchDecoupled"), ()),
    "decoupled kernels": (inducing("BatchDecoupled", batch=(3,), mean_var_batch_dim=-1), (3, 2)),
    "neighbours": (inducing("NN", "MeanField", k=3, training_batch_size=4), ()),
    "neighbours batch": (inducing("NN", "MeanField", (2,), k=3, compute_full_kl=True), (2,)),
}
KINDS = ["ciq", "orthogonal", "decoupled kernels", "neighbours"]


class Parts:
    def __init__(self, z, strategy, batch=()):
        gp, shape = self.library, {"batch_shape": torch.Size(batch)}
        super().__init__(strategy(gp.variational, self, z))
        self.mean_module, self.likelihood = gp.means.ConstantMean(**shape), gaussian(gp)
        self.covar_module = gp.kernels.ScaleKernel(gp.kernels.MaternKernel(**shape), **shape)

    def forward(self, x):
        return self.library.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


class Ours(Parts, covary.models.ApproximateGP):
    library = covary


class Theirs(Parts, gpytorch.models.ApproximateGP):
    library = gpytorch


def stirred(name, count=10):
    z = 3 * torch.rand(count, 2)
    model = Ours(z, *STRATEGIES[name])
    model(z)
    for key, parameter in model.named_parameters():
        step = 0.2 * torch.rand_like(parameter)
        parameter.data.add_(-step @ step.mT if key.endswith("natural_mat") else step / count**0.5)
    return model
