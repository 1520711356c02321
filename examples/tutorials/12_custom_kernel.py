r"""
# A kernel of your own

The Nile's yearly flow seems to have dropped around 1900. Did it drift down, or did it jump, and if so when? No built-in
kernel describes a jump, so we write one.

The data is the flow at Aswan from 1871 to 1970, as analysed by Cobb (1978). It is in the public domain and ships with
statsmodels.
"""

import matplotlib.pyplot as plt
import torch
from statsmodels.datasets import nile

import covary
from covary.constraints import Interval
from covary.kernels import MaternKernel, ScaleKernel

torch.manual_seed(0)
table = nile.load().data
year, flow = torch.tensor(table["year"].to_numpy()), torch.tensor(table["volume"].to_numpy())

# %%
# ## From a function to its kernel
#
# Let $s(x) = \tanh((x - c) / w)$ be a step from $-1$ to $1$, at the year $c$ and about $w$ years wide. Give it a random
# height $a \sim N(0, 1)$. The covariance of $f(x) = a \, s(x)$ at two times is then
#
# $$k(x, x') = E[a^2] \, s(x) \, s(x') = s(x) \, s(x')$$
#
# A kernel that is derived from a random function in this way is always valid.
#
# In code, `forward` takes points `[..., n, d]` and `[..., m, d]`, and gives `[..., n, m]`. A hyperparameter takes two
# lines: one declares it, and one gives its shape and its range.


class StepKernel(covary.kernels.Kernel):
    location = covary.Constrained()

    def __init__(self, earliest, latest, width=1.0, **kwargs):
        super().__init__(**kwargs)
        self.width = width
        years = Interval(earliest, latest)
        self.register_constrained_parameter("location", (*self.batch_shape, 1, 1), constraint=years)

    def forward(self, x1, x2, **params):
        step1, step2 = (torch.tanh((x - self.location) / self.width) for x in (x1, x2))
        return step1 @ step2.mT


# %%
# ## Check it
#
# A wrong kernel rarely raises an error. It just gives wrong answers. `check_kernel` tests that the matrix is symmetric
# and positive semidefinite, and that diagonals, blocks and batches agree with it. Then it puts the kernel into a small
# model, and checks gradients, copies and an export.

covary.testing.check_kernel(StepKernel(1871, 1970, width=20.0), year[::8].unsqueeze(-1))

# %%
# It is silent if all is well. Now try a plausible mistake: "two years are alike if they are less than twenty apart". No
# random function has that covariance, and the check finds a negative eigenvalue.


class Window(covary.kernels.Kernel):
    def forward(self, x1, x2, **params):
        return torch.sigmoid(20 - (x1 - x2.mT).abs())


try:
    covary.testing.check_kernel(Window(), year[::8].unsqueeze(-1))
except covary.testing.ConformanceError as error:
    print(error.failures["covariance"])

# %%
# ## Use it
#
# The new kernel adds, scales and fits like any other. We compare a smooth drift with a step.
#
# `fit` starts the built-in hyperparameters from the data, and ours in the middle of its range. That serves here. In a
# record with several possible steps, the evidence has a peak at each: then set a start, or pass `restarts=`.


class Model(covary.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood())
        self.mean = covary.means.ConstantMean()
        self.kernel = kernel

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


models = {
    "Drift": Model(year, flow, ScaleKernel(MaternKernel(nu=1.5))),
    "Step": Model(year, flow, ScaleKernel(StepKernel(1871, 1970))),
}
grid = torch.linspace(1871, 1970, 500, dtype=torch.float64)

fig, axes = plt.subplots(2, figsize=(8, 5), sharex=True, layout="constrained")
for ax, (name, model) in zip(axes, models.items(), strict=True):
    report = covary.fit(model)
    with torch.no_grad():
        level = model(grid)
        ax.fill_between(grid, *level.confidence_region(), alpha=0.2)
        ax.plot(grid, level.mean)
    ax.plot(year, flow, "k.")
    ax.set(title=f"{name}: log evidence {report.objective * len(year):.1f}", ylabel="Flow (10⁸ m³)")
plt.show()
print(report)

# %%
# The drift must be quick enough for the drop, and so it also chases every run of wet or dry years. The step explains
# the record with two levels, and has the higher evidence. The report gives its year with a standard error, as it does
# for a built-in hyperparameter.
#
# A kernel that depends only on distance is shorter still: it is one function of $r^2$.
# [Extending](../../docs/extending.md) shows that, and likelihoods and solvers of your own.
