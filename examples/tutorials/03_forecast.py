r"""
# A forecast and its components

Carbon dioxide in the air rises from year to year, and swings with the seasons. Can we forecast it, and tell the rise
from the swing?

The data is the Mauna Loa record of Keeling and Whorf, which is in the public domain and ships with statsmodels. We take
monthly averages, and keep the last five years for a test.
"""

import matplotlib.pyplot as plt
import torch
from statsmodels.datasets import co2

import covary
from covary.kernels import MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel

monthly = co2.load().data["co2"].resample("MS").mean().dropna()
year = torch.tensor(monthly.index.year + (monthly.index.month - 0.5) / 12)
ppm = torch.tensor(monthly.to_numpy())
past = year < 1997

# %%
# ## One term for each cause
#
# We take the record to be a sum of three independent functions, so its kernel is the sum of theirs:
#
# $$f = f_\text{trend} + f_\text{season} + f_\text{weather}, \qquad
# k = k_\text{trend} + k_\text{season} + k_\text{weather}$$
#
# The trend is smooth over decades. The season repeats, but a second factor lets its shape change slowly. The weather is
# whatever else lasts for some months.
#
# `fit` chooses a start for each hyperparameter that we leave alone, and starts from our value for the others. We know
# the period exactly, so we also stop it from being learned.


class Model(covary.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood())
        yearly = PeriodicKernel().initialize(period_length=1.0)
        yearly.raw_period_length.requires_grad_(False)

        self.level = covary.means.ConstantMean()
        self.trend = ScaleKernel(RBFKernel().initialize(lengthscale=50.0))
        self.season = ScaleKernel(yearly * RBFKernel())
        self.weather = ScaleKernel(MaternKernel(nu=1.5).initialize(lengthscale=1.0))

    def forward(self, x):
        covariance = self.trend(x) + self.season(x) + self.weather(x)
        return covary.distributions.MultivariateNormal(self.level(x), covariance)


model = Model(year[past], ppm[past])
print(covary.fit(model))

# %%
# ## The forecast

grid = torch.linspace(1990, 2005, 600, dtype=torch.float64)
with torch.no_grad():
    forecast = model.likelihood(model(grid))
    lower, upper = forecast.confidence_region()

fig, ax = plt.subplots(figsize=(8, 3.8), layout="constrained")
ax.fill_between(grid, lower, upper, alpha=0.2, label="95% band")
ax.plot(grid, forecast.mean, linewidth=1, label="Mean")
ax.plot(year[past & (year > 1990)], ppm[past & (year > 1990)], "k.", markersize=4, label="Seen")
ax.plot(year[~past], ppm[~past], "C1x", markersize=4, label="Held out")
ax.set(xlabel="Year", ylabel="CO₂ (ppm)")
ax.legend()
plt.show()

# %%
# The forecast keeps the timing and the size of the seasons, and its band widens with the years. But from 1998 the
# record runs above it, and often outside the band. A band is only as good as the kernel's assumptions, and an RBF trend
# assumes that the rise cannot change pace quickly. Only held-out data shows such a thing, so always keep some.
#
# ## The components
#
# Each term has a posterior of its own. Its mean has the same weights as that of the whole, with only its own kernel in
# front:
#
# $$\mu_\text{season}(x) = k_\text{season}(x, X) (K + \sigma^2 I)^{-1} (y - m)$$
#
# `covary.components` returns them under the names that the model gave its kernels.

grid = torch.linspace(1958, 2005, 1500, dtype=torch.float64)
parts = covary.components(model, grid)

fig, axes = plt.subplots(3, figsize=(8, 5.6), sharex=True, layout="constrained")
for ax, name in zip(axes, ["trend", "season", "weather"], strict=True):
    ax.fill_between(grid, *parts[name].confidence_region(), alpha=0.2)
    ax.plot(grid, parts[name].mean, linewidth=1)
    ax.axvline(1997, color="grey", linestyle=":")
    ax.set(title=name.capitalize(), ylabel="ppm")
plt.show()

# %%
# The trend is drawn about the model's constant level. The season's swing has grown a little over the decades. The
# weather is known while there is data, and fades to zero after the dotted line, where its band opens.
#
# The means add up to the forecast, but the bands do not. The data cannot tell whether a constant belongs to the trend
# or to the season, so both have wide bands, although their sum is known closely.
#
# [Components and maps](../../docs/structure.md) says which models have components. The [command
# line](../../docs/command-line.md) finds the seasons and the kernel of such a table by itself.
