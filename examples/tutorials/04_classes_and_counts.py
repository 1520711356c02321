r"""
# Classes and counts

Is a tumour malignant? How often will a person see a doctor? Neither answer is a number with normal noise. A GP still
serves: it models a hidden, or *latent*, function $f$, and a likelihood says how an observation follows from it.

The posterior is then no longer normal. A `LaplaceGP` approximates it by a normal around its peak. It is written just
as an exact GP is, and takes the likelihood as an argument.
"""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_breast_cancer
from statsmodels.datasets import randhie

import covary
from covary.kernels import MaternKernel


class Model(covary.models.LaplaceGP):
    def __init__(self, x, y, likelihood, kernel):
        super().__init__(x, y, likelihood)
        self.mean = covary.means.ConstantMean()
        self.kernel = covary.kernels.ScaleKernel(kernel)

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


# %%
# ## Two classes
#
# The Wisconsin breast cancer data, by Wolberg, Street and Mangasarian, ships with scikit-learn. We take two
# measurements of the cell nuclei in each sample, so that we can draw them, and give each its own lengthscale. The
# likelihood squashes $f$ into a probability by the normal distribution function $\Phi$:
#
# $$p(y = 1 \mid f) = \Phi(f(x))$$

torch.manual_seed(0)
table = load_breast_cancer(as_frame=True).frame
x = torch.tensor(table[["mean radius", "mean texture"]].to_numpy())
malignant = torch.tensor(table["target"].to_numpy() == 0).double()
train, test = torch.randperm(len(x)).split(300)

model = Model(x[train], malignant[train], covary.likelihoods.BernoulliLikelihood(), MaternKernel(ard_num_dims=2))
covary.fit(model)

with torch.no_grad():
    probability = model.likelihood(model(x[test])).probs
print(f"Right on {((probability > 0.5) == malignant[test]).double().mean():.0%} of the held-out samples")

# %%
# A prediction averages over what $f$ might be. If its posterior has the mean $\mu$ and the variance $v$, that gives
#
# $$p(y = 1) = \Phi\left(\frac{\mu}{\sqrt{1 + v}}\right)$$
#
# So a probability can be near a half for two reasons: the classes overlap there, or the model has seen too little.

radius, texture = torch.meshgrid(torch.linspace(5, 30, 70), torch.linspace(8, 41, 70), indexing="xy")
with torch.no_grad():
    latent = model(torch.stack([radius, texture], -1).view(-1, 2).double())
    maps = {"Probability of malignancy": model.likelihood(latent).probs, "Standard deviation of f": latent.stddev}

fig, axes = plt.subplots(1, 2, figsize=(8, 3.6), sharey=True, layout="constrained")
for ax, (title, values), colors in zip(axes, maps.items(), ["coolwarm", "Greys"], strict=True):
    fig.colorbar(ax.contourf(radius, texture, values.view_as(radius), levels=10, cmap=colors, alpha=0.7))
    ax.scatter(*x[train].T, c=malignant[train], cmap="bwr", s=12, edgecolors="white", linewidths=0.4)
    ax.set(title=title, xlabel="Radius")
axes[0].set_ylabel("Texture")
plt.show()

# %%
# The malignant samples, in red, have larger and more uneven nuclei. The right panel tells the two reasons apart. The
# function is known best where the samples crowd, so the doubt along the boundary there is real. Towards the empty
# corners it is hardly known, and the probabilities fade towards a half.
#
# ## Counts
#
# The RAND Health Insurance Experiment counted each person's visits to a doctor in a year. Its data is in the public
# domain and ships with statsmodels. We relate the visits to an index of chronic disease.
#
# The expected count is $\lambda = \log(1 + e^f)$, which is always positive. Two likelihoods differ in how far a count
# strays from it:
#
# $$\text{Poisson: } \operatorname{Var}(y) = \lambda, \qquad
# \text{negative binomial: } \operatorname{Var}(y) = \frac{\lambda}{1 - p}$$
#
# The index takes few distinct values, and the data alone cannot say whether neighbouring values are related. We believe
# that they are, and say so with a lower bound on the lengthscale.

table = randhie.load().data.sample(400, random_state=0)
disease, visits = torch.tensor(table[["disea"]].to_numpy()), torch.tensor(table["mdvis"].to_numpy()).double()
grid = torch.linspace(0, disease.max(), 60, dtype=torch.float64).unsqueeze(-1)

likelihoods = {
    "Poisson": covary.likelihoods.PoissonLikelihood(),
    "Negative binomial": covary.likelihoods.NegativeBinomialLikelihood(),
}
fig, axes = plt.subplots(1, 2, figsize=(8, 3.6), sharey=True, layout="constrained")
for ax, (name, likelihood) in zip(axes, likelihoods.items(), strict=True):
    kernel = MaternKernel(lengthscale_constraint=covary.constraints.GreaterThan(20.0))
    model = Model(disease, visits, likelihood, kernel)
    report = covary.fit(model)
    expected, _ = covary.freeze(model, likelihood=likelihood)(grid)
    with torch.no_grad(), covary.settings.num_likelihood_samples(4000):
        counts = likelihood(model(grid)).sample()  # [4000, 60]: a count for each draw of f
    ax.fill_between(grid[:, 0], 0, counts.quantile(0.95, dim=0), alpha=0.2, label="95% of people")
    ax.plot(grid, expected, label="Expected")
    ax.plot(disease, visits, "k.", alpha=0.3)
    ax.set(title=f"{name}: log evidence {report.objective * len(visits):.0f}", xlabel="Index of chronic disease")
axes[0].set_ylabel("Visits in a year")
axes[1].legend()
plt.show()

# %%
# People differ far more than a Poisson count allows. Both models find that sicker people go more often, but the Poisson
# band leaves out many of them. The negative binomial learns the extra spread as $p$, and its evidence is much higher.
#
# [Labels, counts and outliers](../../docs/laplace.md) covers several classes and other likelihoods.
# [Variational models](../../docs/variational.md) take them all in minibatches.
