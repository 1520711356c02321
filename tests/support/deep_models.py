"""Deep GPs, DSPPs and GPLVMs as users write them. Each can be built from covary or from GPyTorch."""

import importlib

import torch

import covary


def deep(gp=covary, *, dspp=False, tasks=None, skip=False, width=3, inducing=6, hidden=(2,), q="Cholesky"):
    """A model with a ``likelihood``. With ``skip``, its last layer sees the inputs again."""
    module = importlib.import_module(f"{gp.__name__}.models.deep_gps.{'dspp' if dspp else 'deep_gp'}")
    sites = {"num_quad_sites": 4} if dspp else {}

    class Layer(module.DSPPLayer if dspp else module.DeepGPLayer):
        def __init__(self, input_dims, output_dims, linear):
            batch = torch.Size([] if output_dims is None else [output_dims])
            distribution = getattr(gp.variational, f"{q}VariationalDistribution")(inducing, batch_shape=batch)
            strategy = gp.variational.VariationalStrategy(self, torch.randn(*batch, inducing, input_dims), distribution)
            super().__init__(strategy, input_dims, output_dims, **sites)
            self.mean_module = gp.means.LinearMean(input_dims) if linear else gp.means.ConstantMean(batch_shape=batch)
            base = gp.kernels.RBFKernel(batch_shape=batch, ard_num_dims=input_dims)
            self.covar_module = gp.kernels.ScaleKernel(base, batch_shape=batch)

        def forward(self, x):
            return gp.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

        def __call__(self, x, *others, **kwargs):
            if not others:
                return super().__call__(x, **kwargs)
            count = gp.settings.num_likelihood_samples.value()
            x = torch.cat([x.rsample(), *(other.unsqueeze(0).expand(count, *other.shape) for other in others)], -1)
            return super().__call__(x, are_samples=True)

    class Model(module.DSPP if dspp else module.DeepGP):
        def __init__(self):
            sizes = (width, *hidden)
            layers = [Layer(a, b, linear=True) for a, b in zip(sizes, hidden, strict=False)]
            last = Layer(sizes[-1] + skip * width, tasks, linear=False)
            super().__init__(*sites.values())
            self.hidden, self.last = torch.nn.ModuleList(layers), last
            kinds = gp.likelihoods
            self.likelihood = kinds.GaussianLikelihood() if tasks is None else kinds.MultitaskGaussianLikelihood(tasks)

        def forward(self, inputs):
            features = inputs
            for layer in self.hidden:
                features = layer(features)
            return self.last(features, *[inputs] * skip)

    return Model()


def objective(model, count, gp=covary, likelihood=None):
    likelihood = likelihood or model.likelihood
    if hasattr(model, "quad_weights"):
        return gp.mlls.DeepPredictiveLogLikelihood(likelihood, model, count, beta=0.3)
    return gp.mlls.DeepApproximateMLL(gp.mlls.VariationalELBO(likelihood, model, count))


def gplvm(gp=covary, *, kind="Variational", start, outputs, inducing=6):
    module = importlib.import_module(f"{gp.__name__}.models.gplvm.latent_variable")
    count, width = start.shape

    class Model(gp.models.gplvm.BayesianGPLVM):
        def __init__(self):
            q = gp.variational.CholeskyVariationalDistribution(inducing, batch_shape=torch.Size([outputs]))
            strategy = gp.variational.VariationalStrategy(self, torch.randn(outputs, inducing, width), q)
            prior = gp.priors.NormalPrior(torch.zeros(count, width), torch.ones(count, width))
            first = torch.nn.Parameter(start.clone())
            if kind == "Variational":
                latent = module.VariationalLatentVariable(count, outputs, width, first, prior)
            else:
                latent = getattr(module, f"{kind}LatentVariable")(count, width, first, *[prior] * (kind == "MAP"))
            super().__init__(latent, strategy)
            self.mean_module = gp.means.ZeroMean(ard_num_dims=width)
            self.covar_module = gp.kernels.ScaleKernel(gp.kernels.RBFKernel(ard_num_dims=width))

        def forward(self, x):
            return gp.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    return Model()
