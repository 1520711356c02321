r"""
# Choosing and combining kernels

A kernel says what kind of function you expect. The quickest way to understand one is to draw functions from it, before
it has seen any data. The quickest way to choose one is to fit several, and compare their evidence.
"""

import matplotlib.pyplot as plt
import torch
from statsmodels.datasets import sunspots

import covary
from covary.kernels import LinearKernel, MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel

torch.manual_seed(0)


def show_draws(kernels):
    x = torch.linspace(-3, 3, 300, dtype=torch.float64)
    _, axes = plt.subplots(2, 3, figsize=(8, 4.2), sharex=True, layout="constrained")
    for ax, (name, kernel) in zip(axes.flat, kernels.items(), strict=True):
        prior = covary.distributions.MultivariateNormal(torch.zeros_like(x), kernel.double()(x).add_jitter(1e-8))
        ax.plot(x, prior.sample(torch.Size([3])).T, linewidth=1)
        ax.set(title=name, yticks=[])
    plt.show()


# %%
# ## Six kernels
#
# Most kernels depend only on the distance $r = |x - x'|$. With a lengthscale $\ell$ and a period $p$:
#
# $$k_\text{RBF} = \exp\left(-\frac{r^2}{2 \ell^2}\right), \qquad
# k_\text{Matérn 1/2} = \exp\left(-\frac{r}{\ell}\right), \qquad
# k_\text{periodic} = \exp\left(-\frac{2 \sin^2(\pi r / p)}{\ell}\right)$$
#
# A hyperparameter is an attribute of the kernel, such as `kernel.lengthscale = 0.2`. The method `initialize` sets some,
# and returns the kernel.

show_draws(
    {
        "RBF": RBFKernel().initialize(lengthscale=1.0),
        "Matérn 5/2": MaternKernel(nu=2.5).initialize(lengthscale=1.0),
        "Matérn 1/2": MaternKernel(nu=0.5).initialize(lengthscale=1.0),
        "RBF, short lengthscale": RBFKernel().initialize(lengthscale=0.2),
        "Periodic": PeriodicKernel().initialize(period_length=2.0),
        "Linear": LinearKernel(),
    }
)

# %%
# The top row has one lengthscale, and grows rougher from left to right. The lengthscale sets how quickly a function
# wanders, and the kind of kernel sets how it looks from close by. Few measured things are as smooth as the RBF kernel
# assumes, so Matérn 5/2 is a good first choice.
#
# ## Sums and products
#
# A sum of kernels is the kernel of a sum of independent functions. In a product, two points are alike only if both
# factors say so.

cycle = PeriodicKernel().initialize(period_length=1.2, lengthscale=3.0)
slow = RBFKernel().initialize(lengthscale=2.0)
faint_and_rough = ScaleKernel(MaternKernel(nu=0.5)).initialize(outputscale=0.03)
line = LinearKernel()

show_draws(
    {
        "Linear + periodic: a tilted cycle": line + cycle,
        "RBF + Matérn: two scales": slow + faint_and_rough,
        "Linear + RBF: a bent line": line + slow,
        "Linear * periodic: a growing cycle": line * cycle,
        "RBF * periodic: a changing cycle": slow * cycle,
        "Linear * linear: a parabola": line * line,
    }
)

# %%
# ## Which kernel suits sunspots?
#
# The yearly sunspot number, from the National Geophysical Data Center, is in the public domain and ships with
# statsmodels. It rises and falls about every eleven years, and no two cycles are the same. We model its square root,
# whose peaks and troughs are more alike, and keep the years from 1985 for a test.

table = sunspots.load().data.query("YEAR >= 1850")
year, activity = torch.tensor(table["YEAR"].to_numpy()), torch.tensor(table["SUNACTIVITY"].to_numpy()).sqrt()
past = year < 1985


class Model(covary.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood())
        self.mean = covary.means.ConstantMean()
        self.kernel = ScaleKernel(kernel)

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


# %%
# The log evidence has two terms that pull against each other. With $C = K + \sigma^2 I$,
#
# $$\log p(y) = -\tfrac12 (y - m)^\top C^{-1} (y - m) - \tfrac12 \log \det (2 \pi C)$$
#
# The first rewards a kernel that explains the data. The second charges for all else that it could have explained. So
# the evidence compares kernels without a test set, as long as each has only a few hyperparameters. The report's
# `objective` is the log evidence for each point.

candidates = {
    "Matérn": MaternKernel(),
    "Periodic": PeriodicKernel(),
    "Matérn * periodic": MaternKernel(nu=1.5) * PeriodicKernel(),
}
grid = torch.linspace(1940, 2008, 400, dtype=torch.float64)

fig, axes = plt.subplots(3, figsize=(8, 5.6), sharex=True, sharey=True, layout="constrained")
for ax, (name, kernel) in zip(axes, candidates.items(), strict=True):
    model = Model(year[past], activity[past], kernel)
    report = covary.fit(model)
    with torch.no_grad():
        prediction = model.likelihood(model(grid))
        ax.fill_between(grid, *prediction.confidence_region(), alpha=0.2)
        ax.plot(grid, prediction.mean)
    ax.plot(year[past], activity[past], "k.")
    ax.plot(year[~past], activity[~past], "C1x")
    ax.set(xlim=(1940, 2009), title=f"{name}: log evidence {report.objective * past.sum():.0f}")
axes[1].set_ylabel("Square root of the sunspot number")
plt.show()

# %%
# The Matérn kernel follows the past, and has nothing to say a few years after it. The periodic kernel repeats one
# shape for ever, and must call every difference between cycles noise. Their product expects each cycle to be like its
# neighbours. It has the highest evidence, and its forecast follows the crosses, which it has not seen.
#
# With several inputs, `ard_num_dims=d` gives each its own lengthscale, and `active_dims=` gives a kernel only some
# columns. [The next tutorial](03_forecast.py) builds a sum of kernels, and takes it apart again.
