"""A kernel composed by hand: forecast five years of Keeling and Whorf's carbon dioxide record."""

import torch
from statsmodels.datasets import co2

import covary
from covary.kernels import PeriodicKernel, RBFKernel, RQKernel, ScaleKernel


class CarbonDioxide(covary.models.ExactGP):
    """A smooth trend, a yearly cycle that slowly changes shape, and irregularities of all durations."""

    def __init__(self, years, ppm):
        super().__init__(years, ppm, covary.likelihoods.GaussianLikelihood())
        # Say what is known about time scales. covary.fit takes every other starting value from the data.
        trend = RBFKernel().initialize(lengthscale=50)
        season = PeriodicKernel().initialize(period_length=1) * RBFKernel().initialize(lengthscale=100)
        irregularities = RQKernel().initialize(lengthscale=1)
        self.mean_module = covary.means.ConstantMean()
        self.covar_module = ScaleKernel(trend) + ScaleKernel(season) + ScaleKernel(irregularities)

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


monthly = co2.load_pandas().data["co2"].resample("MS").mean().dropna()
years = torch.tensor((monthly.index.year + (monthly.index.month - 0.5) / 12).to_numpy())
ppm, seen = torch.tensor(monthly.to_numpy()), years < 1997
model = CarbonDioxide(years[seen], ppm[seen]).double()
print(covary.fit(model))

error = (model(years[~seen]).mean - ppm[~seen]).square().mean().sqrt()
print(f"The forecast of 1997 to 2001 has an RMSE of {error:.2f} ppm")
assert error < 2
