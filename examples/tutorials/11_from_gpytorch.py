r"""
# Moving a GPyTorch project

You have GPyTorch code that works. What does it take to run it on covary, and do the numbers stay the same? There are
three ways in, and none needs the model rewritten.

| You have | Do |
| --- | --- |
| A script of your own | Change its import |
| A trained model | `covary.from_gpytorch(model)` |
| Packages that import GPyTorch themselves | Run them under the switch |

Our project predicts how diabetes progresses from ten measurements. The data is from Efron, Hastie, Johnstone and
Tibshirani, and ships with scikit-learn.
"""

import gpytorch
import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_diabetes

import covary

x, y = map(torch.tensor, load_diabetes(return_X_y=True))
x, y = (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()
(x, test_x), (y, test_y) = x.split(350), y.split(350)

# %%
# ## The project
#
# It is an exact GP with a lengthscale for each measurement, and a loop that minimises
#
# $$\text{loss} = -\frac1n \log N(y \mid m, K + \sigma^2 I)$$
#
# To run it on both libraries side by side, we wrap it in a function that takes the library as an argument.


def project(gpytorch):
    class Model(gpytorch.models.ExactGP):
        def __init__(self, x, y, likelihood):
            super().__init__(x, y, likelihood)
            self.mean_module = gpytorch.means.ConstantMean()
            self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=10))

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    model = Model(x, y, gpytorch.likelihoods.GaussianLikelihood()).double()
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    losses = []
    for _ in range(60):
        optimiser.zero_grad()
        loss = -objective(model(x), y)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return model.eval(), losses


# %%
# ## Change the import
#
# In your own script, that is the line `import covary as gpytorch`.

theirs, their_losses = project(gpytorch)
ours, our_losses = project(covary)
with torch.no_grad():
    their_mean, our_mean = theirs(test_x).mean, ours(test_x).mean
print(f"The predictions differ by at most {(their_mean - our_mean).abs().max():.0e}")
assert torch.allclose(their_mean, our_mean)

fig, (left, right) = plt.subplots(1, 2, figsize=(8, 3.3), layout="constrained")
left.plot(their_losses, linewidth=5, alpha=0.4, label="GPyTorch")
left.plot(our_losses, "C1", label="covary")
left.set(xlabel="Step", ylabel="Loss")
left.legend()
right.plot(test_y, their_mean, "o", alpha=0.4, markersize=8)
right.plot(test_y, our_mean, "C1.", markersize=4)
right.set(xlabel="Progression of a held-out patient", ylabel="Predicted")
plt.show()

# %%
# The two agree at every step, and on every patient. Above 800 points they would part a little, because GPyTorch then
# approximates by default, and covary stays exact.
#
# The parameters have the same names, so a state dict loads in either direction.

print(ours.load_state_dict(theirs.state_dict()))

# %%
# ## Convert a trained model
#
# `covary.from_gpytorch` rebuilds your class over covary, with its data and parameters, and checks that the result
# predicts as the original does. From there, all of covary applies. Sixty steps of Adam had not reached the optimum, so
# we let `covary.fit` finish the job.

converted = covary.from_gpytorch(theirs)
report = covary.fit(converted)
print(f"The loss goes from {their_losses[-1]:.4f} to {-report.objective:.4f}")

# %%
# The lengthscales show what the rest of the fit changed.

fig, ax = plt.subplots(figsize=(8, 3), layout="constrained")
for shift, name, model in (-0.2, "After 60 steps", theirs), (0.2, "At the optimum", converted):
    relevance = 1 / model.covar_module.base_kernel.lengthscale.detach().flatten()
    ax.bar(torch.arange(10) + shift, relevance, width=0.4, label=name)
ax.set_xticks(range(10), load_diabetes().feature_names)
ax.set_ylabel("1 / lengthscale")
ax.legend()
plt.show()

# %%
# A tall bar is a measurement along which the prediction changes quickly. At the optimum the model has all but switched
# off several of the blood serum measurements, `s1` to `s6`. The short loop had not got that far.
#
# To ship a trained model, you need not convert it yourself: `covary.export(theirs, "model.onnx")` does.
#
# ## Use the switch
#
# A package such as BoTorch has its own `import gpytorch`, which you cannot edit. The switch makes that import give
# covary, for a whole program or its tests:
#
# ```sh
# python -m covary.run train.py
# python -m covary.run -m pytest
# ```
#
# [Bayesian optimisation](09_bayesian_optimisation.py) does the same from inside a script.
# [Migrating](../../docs/migrating.md) lists what has been run in this way, and every deliberate difference.
