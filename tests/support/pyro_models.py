"""Models for Pyro's inference, from covary or from GPyTorch."""

import torch

import covary


def data(count=6):
    x = torch.linspace(0.05, 0.9, count)[:, None]
    return x, torch.sin(5 * x[:, 0])


# Sampling hyperparameters.


def exact(library=covary, **given):
    class Model(library.models.ExactGP):
        def __init__(self):
            super().__init__(*data(), library.likelihoods.GaussianLikelihood())
            self.mean = library.means.ConstantMean()
            self.kernel = library.kernels.ScaleKernel(library.kernels.RBFKernel())

        def forward(self, x):
            return library.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    model, p = Model(), library.priors
    owners = {"constant": model.mean, "lengthscale": model.kernel.base_kernel, "noise": model.likelihood}
    usual = {
        "constant": p.NormalPrior(0.0, 1.0),
        "lengthscale": p.GammaPrior(2.0, 4.0),
        "noise": p.UniformPrior(0.01, 1),
    }
    for name, prior in (given or usual).items():
        owners[name].register_prior(f"{name}_prior", prior, name)
    return model
