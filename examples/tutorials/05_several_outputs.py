r"""
# Several outputs

Neighbouring countries tend to change together. If twenty years of one country's records were lost, could the others
fill the gap?

The data is the World Bank's fertility rate, from its World Development Indicators, which ships with statsmodels. We
hide Latvia's from 1981 to 2000, by marking them as NaN.
"""

import matplotlib.pyplot as plt
import torch
from statsmodels.datasets import fertility

import covary
from covary import distributions, kernels, likelihoods, means

countries = ["Latvia", "Estonia", "Lithuania", "Belarus", "Poland"]
table = fertility.load().data.set_index("Country Name").loc[countries, "1960":"2011"]
year = torch.arange(1960, 2012, dtype=torch.float64)
truth = torch.tensor(table.to_numpy(dtype=float)).T  # [years, countries]

gap = (year >= 1981) & (year <= 2000)
births = truth.clone()
births[gap, 0] = torch.nan

# %%
# ## A kernel between outputs
#
# Each output is called a *task*. A multitask kernel multiplies a kernel over time by a matrix $B$, which says how the
# tasks $a$ and $b$ vary together:
#
# $$\operatorname{Cov}(f_a(x), f_b(x')) = B_{ab} \, k(x, x'), \qquad B = W W^\top + \operatorname{diag}(v)$$
#
# $W$ has `rank` columns, one for each pattern that the tasks share, and $v$ is what each does alone. Both are learned.
# The mean, the likelihood and the distribution each have a multitask form too.


class Together(covary.models.ExactGP):
    def __init__(self, x, y):
        tasks = y.shape[-1]
        super().__init__(x, y, likelihoods.MultitaskGaussianLikelihood(num_tasks=tasks))
        self.mean = means.MultitaskMean(means.ConstantMean(), num_tasks=tasks)
        self.kernel = kernels.MultitaskKernel(kernels.MaternKernel(nu=1.5), num_tasks=tasks, rank=1)

    def forward(self, x):
        return distributions.MultitaskMultivariateNormal(self.mean(x), self.kernel(x))


# %%
# To see what the neighbours add, we also fit Latvia alone, with the same kernel over time.


class Alone(covary.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, likelihoods.GaussianLikelihood())
        self.mean = means.ConstantMean()
        self.kernel = kernels.ScaleKernel(kernels.MaternKernel(nu=1.5))

    def forward(self, x):
        return distributions.MultivariateNormal(self.mean(x), self.kernel(x))


# %%
# A NaN target is an error unless you say that it means "missing".

grid = torch.linspace(1960, 2011, 200, dtype=torch.float64)
alone, together = Alone(year, births[:, 0]), Together(year, births)
with covary.settings.observation_nan_policy("mask"):
    covary.fit(alone)
    covary.fit(together)
    with torch.no_grad():
        predictions = {"Latvia alone": alone(grid), "With its neighbours": together(grid)[:, 0]}

fig, axes = plt.subplots(1, 2, figsize=(8, 3.6), sharey=True, layout="constrained")
for ax, (title, latvia) in zip(axes, predictions.items(), strict=True):
    ax.fill_between(grid, *latvia.confidence_region(), alpha=0.2)
    ax.plot(grid, latvia.mean)
    ax.plot(year, births[:, 0], "k.", label="Seen")
    ax.plot(year[gap], truth[gap, 0], "C1x", label="Hidden")
    ax.set(title=title, xlabel="Year")
axes[1].plot(year, births[:, 1:], color="grey", linewidth=0.6, zorder=0)
axes[0].set_ylabel("Births per woman")
axes[0].legend()
plt.show()

# %%
# Alone, the model can only glide from one end of the gap to the other. With the neighbours, in grey, it finds the
# sudden fall after 1990 and the trough that follows, and its band is narrower. It does not find all of the rise in the
# 1980s, which was larger in Latvia than in most of them.
#
# ## What the model learned
#
# Scaled to a diagonal of ones, $B$ is the correlation between the countries.

with torch.no_grad():
    between = together.kernel.task_covar_module.covar_matrix.to_dense()
scale = between.diagonal().sqrt()

fig, ax = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
fig.colorbar(ax.imshow(between / scale.outer(scale), vmin=0, vmax=1, cmap="Blues"), label="Correlation")
ax.set_xticks(range(len(countries)), countries, rotation=30, ha="right")
ax.set_yticks(range(len(countries)), countries)
plt.show()

# %%
# All the countries are correlated, but none perfectly. That is why the band in the gap narrowed and did not close. The
# matrix was learned from the years that Latvia shares with the others, and is assumed to hold in the gap too.
#
# [Several outputs](../../docs/multitask.md) covers independent tasks, a kernel for each pattern, and observations of
# derivatives.
