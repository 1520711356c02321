r"""
# Bayesian optimisation

Some functions are costly to try: an experiment, a simulation, the training of another model. How do we find the best
settings in few tries? Fit a GP to the tries so far, let it choose the next, and repeat.

[BoTorch](https://botorch.org) does the choosing. It is written for GPyTorch, and one call, *the switch*, runs it on
covary instead. The call must come before BoTorch is imported, and lasts as long as the process.
"""

import covary

covary.install()

import matplotlib.pyplot as plt
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from gpytorch.mlls import ExactMarginalLogLikelihood
from sklearn.datasets import load_diabetes
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVR

from covary.botorch import SaasSurrogate

print("SingleTaskGP is a covary model:", issubclass(SingleTaskGP, covary.models.ExactGP))

# %%
# ## The function
#
# We tune two settings of a support vector machine, on the diabetes data of Efron, Hastie, Johnstone and Tibshirani,
# which ships with scikit-learn. The score is the cross-validated $R^2$. BoTorch expects inputs between 0 and 1, so we
# map those to the settings on a logarithmic scale.

torch.manual_seed(0)
patients, progression = load_diabetes(return_X_y=True)


def score(points):
    machines = [SVR(C=10 ** (4 * a), gamma=10 ** (4 * b - 2)) for a, b in points.tolist()]
    return torch.tensor([[cross_val_score(each, patients, progression, cv=3).mean()] for each in machines])


# %%
# ## The loop
#
# A point is worth trying if its mean is high, or if it is so uncertain that it might be. The *expected improvement*
# over the best score so far, $y^*$, weighs the two:
#
# $$\operatorname{EI}(x) = E\left[\max(f(x) - y^*, 0)\right]$$
#
# We start with five random tries, and let it choose ten more. This is BoTorch's usual code.


def next_point(model, x, y):
    bounds = torch.stack([torch.zeros_like(x[0]), torch.ones_like(x[0])])
    improvement = LogExpectedImprovement(model, best_f=y.max())
    point, _ = optimize_acqf(improvement, bounds, q=1, num_restarts=4, raw_samples=128)
    return point


def fitted(x, y):
    model = SingleTaskGP(x, y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


x = torch.rand(5, 2, dtype=torch.float64)
y = score(x)
for _ in range(10):
    point = next_point(fitted(x, y), x, y)
    x, y = torch.cat([x, point]), torch.cat([y, score(point)])

side = torch.linspace(0, 1, 50, dtype=torch.float64)
mean, _ = covary.freeze(fitted(x, y))(torch.cartesian_prod(side, side))

fig, (left, right) = plt.subplots(1, 2, figsize=(8, 3.5), layout="constrained")
fig.colorbar(left.contourf(4 * side, 4 * side - 2, mean.view(50, 50).T, levels=14, cmap="Blues"))
left.set(title="The GP's mean after the last try", xlabel="log₁₀ C", ylabel="log₁₀ gamma")
right.step(range(1, 16), y.cummax(0).values, where="post", label="Best so far")
right.set(xlabel="Try", ylabel="R²", xticks=[1, 5, 10, 15])
for label, tries, style in ("Random", torch.arange(5), "ko"), ("Chosen", torch.arange(5, 15), "C1o"):
    left.plot(4 * x[tries, 0], 4 * x[tries, 1] - 2, style, clip_on=False)
    right.plot(tries + 1, y[tries], style, label=label)
right.legend()
plt.show()

# %%
# The good settings lie along a diagonal ridge. Most of the chosen tries are on it. A few go to the edges, where the
# model knew least, and none is spent on the poor corner that one random try had ruled out.
#
# ## Many inputs, of which few matter
#
# Thirty tries say little about the lengthscales of thirty settings. The SAAS prior
# (Eriksson and Jankowiak 2021) assumes that most inputs do nothing until the data shows otherwise:
#
# $$\frac{1}{\ell_i^2} = \tau^2 \rho_i, \qquad \tau^2 \sim \operatorname{HalfCauchy}(0.1), \qquad
# \rho_i \sim \operatorname{HalfCauchy}(1)$$
#
# The shared $\tau^2$ pulls all inverse lengthscales towards zero, and the heavy tail of $\rho_i$ lets a few escape.
# They are sampled by NUTS, because so little data leaves no single best value.
#
# To test it, we hide our two settings among 28 that are ignored. `SaasSurrogate` is covary's own, and works with or
# without the switch.

matter = [7, 19]
x = torch.quasirandom.SobolEngine(30, scramble=True, seed=0).draw(30, dtype=torch.float64)
y = score(x[:, matter])
for _ in range(4):
    saas = SaasSurrogate(x, y)
    saas.fit(warmup=256, samples=128)
    point = next_point(saas, x, y)
    x, y = torch.cat([x, point]), torch.cat([y, score(point[:, matter])])

relevance = 1 / saas.model.median_lengthscale.detach()
fig, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
left.bar(range(30), relevance, color=["C1" if i in matter else "C0" for i in range(30)])
left.set(xlabel="Input", ylabel="1 / lengthscale")
right.plot(range(1, 31), y[:30], "ko", label="Random")
right.plot(range(31, 35), y[30:], "C1o", label="Chosen")
right.set(xlabel="Try", ylabel="R²")
fig.legend(loc="outside upper right", ncols=2)
plt.show()

# %%
# The two inputs that matter, in orange, stand far above the rest, and the model was not told which they are. Its tries
# all land among the best, where the random ones often fail.
#
# [Bayesian optimisation](../../docs/bayesian-optimisation.md) covers Ax and models of your own, and
# [fully Bayesian models](../../docs/sampling.md) the sampler.
