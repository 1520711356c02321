"""Surrogates, and BoTorch's own models at equal hyperparameters."""

import copy

import gpytorch
import torch
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.approximate_gp import ApproximateGPyTorchModel
from botorch.models.fully_bayesian import SaasFullyBayesianSingleTaskGP
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import FantasizeMixin
from botorch.models.transforms import Normalize, Standardize
from botorch.sampling import SobolQMCNormalSampler

import covary
from covary.botorch import SaasSurrogate, StandardSurrogate, as_model

D = 3


def data(outputs=1, n=12):
    x = torch.rand(n, D, generator=torch.Generator().manual_seed(1))
    return x, 3 + 2 * torch.stack([torch.sin(4 * x[:, i] + x[:, i + 1]) for i in range(outputs)], -1)


def shaken(model):
    for parameter in model.parameters():
        parameter.data *= 1 + torch.rand_like(parameter)
        parameter.data += 0.05 * torch.rand_like(parameter)
    return model


def standard(outputs=1, known=False, stretch=1, **transforms):
    x, y = data(outputs)
    given = stretch * x, y, 0.05 + 0.1 * torch.rand_like(y) if known else None
    theirs, ours = shaken(SingleTaskGP(*given, **copy.deepcopy(transforms))), StandardSurrogate(*given, **transforms)
    ours.model.load_state_dict({k: v for k, v in theirs.state_dict().items() if "_transform." not in k})
    return ours, theirs.eval()


def listed():
    (x, y), pairs = data(2), []
    transform = Standardize(2)
    for column, targets in zip(y.T, transform(y)[0].T, strict=True):
        theirs, ours = shaken(SingleTaskGP(x, column[:, None])), StandardSurrogate(x, targets[:, None], None, None)
        ours.model.load_state_dict({k: v for k, v in theirs.state_dict().items() if "_transform." not in k})
        pairs.append((ours.model, theirs))
    ours, theirs = zip(*pairs, strict=True)
    return as_model(covary.models.IndependentModelList(*ours), outcome_transform=transform), ModelListGP(*theirs)


def exact(gp, kind, *mixins):
    x, y = data(1 if kind == "sum" else 2)
    k, batch = gp.kernels, torch.Size([2] * (kind == "independent"))

    class Model(gp.models.ExactGP, *mixins):
        _num_outputs, _supports_cache_root = y.shape[-1], kind == "sum"

        def __init__(self):
            noise = gp.likelihoods.GaussianLikelihood if kind == "sum" else gp.likelihoods.MultitaskGaussianLikelihood
            super().__init__(x, y.squeeze(-1) - 3, noise() if kind == "sum" else noise(num_tasks=2))
            self.mean_module = gp.means.ConstantMean(batch_shape=batch)
            self.covar_module = k.ScaleKernel(k.MaternKernel(ard_num_dims=D, batch_shape=batch), batch_shape=batch)
            if kind == "sum":
                self.covar_module += k.LinearKernel()
            if kind == "multitask":
                self.mean_module = gp.means.MultitaskMean(self.mean_module, 2)
                self.covar_module = k.MultitaskKernel(self.covar_module, 2)

        def forward(self, x):
            normals, moments = gp.distributions, (self.mean_module(x), self.covar_module(x))
            if kind == "independent":
                return normals.MultitaskMultivariateNormal.from_batch_mvn(normals.MultivariateNormal(*moments))
            return (normals.MultivariateNormal if kind == "sum" else normals.MultitaskMultivariateNormal)(*moments)

    return Model()


def written(kind):
    ours, theirs = exact(covary, kind), shaken(exact(gpytorch, kind, GPyTorchModel, FantasizeMixin))
    ours.load_state_dict(theirs.state_dict())
    return as_model(ours), theirs.eval()


def variational():
    def build(gp):
        class Model(gp.models.ApproximateGP):
            def __init__(self):
                q = gp.variational.CholeskyVariationalDistribution(6)
                super().__init__(gp.variational.VariationalStrategy(self, data()[0][:6], q))
                self.mean_module, self.covar_module = gp.means.ConstantMean(), gp.kernels.MaternKernel()

            def forward(self, x):
                return gp.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

        return Model()

    ours, theirs = build(covary), build(gpytorch)
    theirs(data()[0])
    ours.load_state_dict(shaken(theirs).state_dict())
    return as_model(ours, likelihood=covary.likelihoods.GaussianLikelihood()), ApproximateGPyTorchModel(theirs).eval()


def sampled():
    x, y = data()
    theirs, ours = SaasFullyBayesianSingleTaskGP(x, y, outcome_transform=Standardize(1)), SaasSurrogate(x, y)
    draws = {"mean": torch.randn(4), "outputscale": 1 + torch.rand(4), "lengthscale": 0.3 + torch.rand(4, D)}
    theirs.load_mcmc_samples(draws | {"noise": 0.01 + 0.1 * torch.rand(4)})
    ours.model._covary_load_draws(
        {
            "mean_module.raw_constant": draws["mean"],
            "covar_module.raw_outputscale": draws["outputscale"].log(),
            "covar_module.base_kernel.log_tau2": torch.zeros(4, 1, 1),
            "covar_module.base_kernel.log_rho": -2 * draws["lengthscale"].log().unsqueeze(1),
            "likelihood.noise_covar.raw_noise": (theirs.likelihood.noise.detach() - 1e-4).log(),
        }
    )
    return ours, theirs.eval()


PAIRS = {
    "standard": standard,
    "known noise": lambda: standard(known=True),
    "normalised": lambda: standard(stretch=1.5, input_transform=Normalize(D)),
    "two outputs": lambda: standard(2),
    "two outputs, known noise": lambda: standard(2, known=True),
    "sum of kernels": lambda: written("sum"),
    "multitask": lambda: written("multitask"),
    "list": listed,
    "variational": variational,
    "sampled": sampled,
}


def sampler(count=16):
    return SobolQMCNormalSampler(torch.Size([count]), seed=3)


def value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    value = function(x)
    return value, torch.autograd.grad(value.sum(), x)[0]


def assert_same(ours, theirs, name=""):
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6, msg=lambda text: f"{name}: {text}")


def moments(posterior):
    return posterior.mean, posterior.variance, posterior.distribution.covariance_matrix
