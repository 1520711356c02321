r"""
# A first regression

Suppose that a thermometer in the Pacific worked in only half of the months of six years. How warm was the sea in the
others, and how sure can we be? A Gaussian process (GP) answers both questions at once.

The data is NOAA's monthly sea temperature off Ecuador and Peru, which is in the public domain and ships with
statsmodels. We hide half of the months, so that we can check the answer.
"""

import matplotlib.pyplot as plt
import torch
from statsmodels.datasets import elnino

import covary

torch.manual_seed(0)
table = elnino.load().data.set_index("YEAR").loc[1994:1999]
temperature = torch.tensor(table.to_numpy()).flatten()
year = 1994 + torch.arange(len(temperature), dtype=torch.float64) / 12

seen, hidden = torch.randperm(len(year)).chunk(2)
x, y = year[seen], temperature[seen]

# %%
# ## The model
#
# Each reading is an unknown function $f$ of time, plus noise:
#
# $$y = f(x) + \varepsilon, \qquad f \sim \operatorname{GP}(m, k), \qquad \varepsilon \sim N(0, \sigma^2)$$
#
# The *mean* $m$ is what we expect without data. The *kernel* $k(x, x')$ is the covariance of the function's values at
# two times. A Matérn kernel says that times much nearer than a *lengthscale* have nearly the same value, and that times
# much further apart are unrelated. `ScaleKernel` multiplies it by an *outputscale*, the variance of $f$.
#
# A model is a PyTorch module. The *likelihood* holds the noise, and `forward` gives the prior of $f$ at any points.


class Model(covary.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood())
        self.mean = covary.means.ConstantMean()
        self.kernel = covary.kernels.ScaleKernel(covary.kernels.MaternKernel(nu=2.5))

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


# %%
# ## Fitting
#
# That leaves four *hyperparameters*: the constant, the lengthscale, the outputscale and the noise. `covary.fit` finds
# those under which the readings are most probable. With $K$ for the kernel between all pairs of readings, it maximises
# the *evidence*, or marginal likelihood:
#
# $$p(y) = N(y \mid m, K + \sigma^2 I)$$
#
# It takes its starting values from the data, so nothing needs standardising.

model = Model(x, y)
print(covary.fit(model))

# %%
# The values are in the data's units. The lengthscale is in years, and comes to a few months. The outputscale and the
# noise are variances, in squared degrees. The noise has stopped at its lower bound: monthly averages are so smooth that
# the function can pass through every one.
#
# ## Predicting
#
# Given the readings, the function's value at a new time is normal. With $k_x$ for the kernel between that time and
# each reading, its *posterior* mean and variance are
#
# $$\mu(x) = m + k_x^\top (K + \sigma^2 I)^{-1} (y - m), \qquad v(x) = k(x, x) - k_x^\top (K + \sigma^2 I)^{-1} k_x$$
#
# Calling the fitted model gives that distribution. Passing it through the likelihood adds the noise, and so predicts a
# reading.

grid = torch.linspace(1994, 2001, 400, dtype=torch.float64)
with torch.no_grad():
    function = model(grid)
    lower, upper = model.likelihood(function).confidence_region()  # two standard deviations

fig, ax = plt.subplots(figsize=(8, 3.6), layout="constrained")
ax.fill_between(grid, lower, upper, alpha=0.2, label="95% band")
ax.plot(grid, function.mean, label="Mean")
ax.plot(x, y, "ko", markersize=4, label="Seen")
ax.plot(year[hidden], temperature[hidden], "C1x", label="Hidden")
ax.set(xlabel="Year", ylabel="Sea temperature (°C)")
fig.legend(loc="outside upper center", ncols=4)
plt.show()

# %%
# The band is narrow at a reading and wide in a gap, and it holds nearly all of the hidden months. The long warm spell
# is the El Niño of 1997 and 1998.
#
# After the last reading the mean goes back to the constant, and the band to its full width. The seasons are plain to
# us, but this kernel knows only that near times are alike. [The next tutorial](02_kernels.py) shows how to say more.
#
# ## Whole functions
#
# The band describes each time by itself, and the mean is smoother than the sea. For a question about a whole stretch,
# such as the average of a year, draw functions from the posterior and ask each of them.

with torch.no_grad():
    curves = function.sample(torch.Size([5]))  # [5, 400]
    months = model(year[year.floor() == 1998]).sample(torch.Size([1000]))  # [1000, 12]

fig, (left, right) = plt.subplots(1, 2, figsize=(8, 3), width_ratios=[2, 1], layout="constrained")
left.plot(grid, curves.T, linewidth=1)
left.plot(x, y, "ko", markersize=4)
left.set(xlim=(1997, 2000), xticks=range(1997, 2001), xlabel="Year", ylabel="°C", title="Five draws")
right.hist(months.mean(-1), bins=30, alpha=0.6)
right.axvline(table.loc[1998].mean(), color="C1", label="Truth")
right.set(xlabel="°C", yticks=[], title="Average of 1998")
right.legend()
plt.show()

# %%
# The draws agree at the readings and differ between them. Their spread is the uncertainty of the answer.
#
# [Fitting](../../docs/fitting.md) describes the search, the standard errors and missing data.
