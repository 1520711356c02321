"""Variational GPs with several tasks, from covary or from GPyTorch."""

import torch

import covary


def build(kind, gp=covary):
    batch = torch.Size([3 if kind == "independent" else 2])

    class Model(gp.models.ApproximateGP):
        def __init__(self):
            q = gp.variational.CholeskyVariationalDistribution(6, batch_shape=batch)
            base = gp.variational.VariationalStrategy(self, torch.rand(*batch, 6, 1), q)
            if kind == "lmc":
                super().__init__(gp.variational.LMCVariationalStrategy(base, 3, num_latents=2))
            else:
                super().__init__(gp.variational.IndependentMultitaskVariationalStrategy(base, 3))
            self.mean_module = gp.means.ConstantMean(batch_shape=batch)
            self.covar_module = gp.kernels.ScaleKernel(gp.kernels.MaternKernel(batch_shape=batch), batch_shape=batch)

        def forward(self, x):
            return gp.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    model = Model()
    model(torch.rand(2, 1))
    return model
