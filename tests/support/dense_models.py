"""Exact GPs over trees of kernels, and one training step on them."""

import torch
from hypothesis import strategies as st

import covary
from covary import kernels


class Model(covary.models.ExactGP):
    def __init__(self, x, y, kernel, network=None):
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood())
        self.mean, self.kernel, self.network = covary.means.ConstantMean(), kernel, network or torch.nn.Identity()

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(self.network(x)))


def step(model):
    objective = covary.ExactMarginalLogLikelihood(model.likelihood, model)
    value = objective(model(*model.train_inputs), model.train_targets).sum()
    return [value, *torch.autograd.grad(value, list(model.parameters()))]


def plain_step(model):
    prior, y = model.likelihood(model(*model.train_inputs)), model.train_targets
    value = torch.distributions.MultivariateNormal(prior.mean, prior.covariance_matrix).log_prob(y).sum() / y.shape[-1]
    return [value, *torch.autograd.grad(value, list(model.parameters()))]


def shaken(model):
    for parameter in model.parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    return model


def built(tree, d):
    kind, *parts = tree
    if kind in "+*":
        return (kernels.AdditiveKernel if kind == "+" else kernels.ProductKernel)(*[built(part, d) for part in parts])
    batch = {"batch_shape": parts[-1]}
    if kind == "scale":
        return kernels.ScaleKernel(built(parts[0], d), **batch)
    options = batch | {"ard_num_dims": d if parts[0] else None}
    return kernels.MaternKernel(float(kind), **options) if kind[0].isdigit() else getattr(kernels, kind)(**options)


BATCHES = st.sampled_from([(), (), (2,), (3, 1)])
LEAVES = st.tuples(
    st.sampled_from(["0.5", "1.5", "2.5", "RBFKernel", "RQKernel", "LinearKernel"]), st.booleans(), BATCHES
)
TREES = st.recursive(
    LEAVES,
    lambda tree: st.tuples(st.sampled_from("+*"), tree, tree) | st.tuples(st.just("scale"), tree, BATCHES),
    max_leaves=4,
)
