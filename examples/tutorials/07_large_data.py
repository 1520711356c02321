r"""
# Large data, and which solver to take

An exact GP factorises an $n \times n$ matrix. That takes time in proportion to $n^3$, and stops being practical at
about 20,000 points. What then? It depends on the shape of the data.

| Data | Take | Time of a step |
| --- | --- | --- |
| One input, such as time | `StateSpace` | $n$ |
| A map or a table, with fine detail | `Vecchia`, with $m$ neighbours | $n m^3$ |
| A smooth function under much noise | $m$ inducing points | $n m^2$ |

A *solver* changes how the model is computed, and leaves its kernel alone. So one class serves for this whole tutorial.
Both data sets are from Matplotlib's sample data.
"""

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib import cbook

import covary
from covary.kernels import InducingPointKernel, MaternKernel, ScaleKernel


class Model(covary.models.ExactGP):
    def __init__(self, x, y, solver=None):
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood(), solver=solver)
        self.mean = covary.means.ConstantMean()
        self.kernel = ScaleKernel(MaternKernel(nu=1.5))

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


# %%
# ## A long series: state space
#
# Along one input, a Matérn process has a short memory. Its value and a few derivatives form a state $z$, which is all
# that the future needs to know of the past:
#
# $$z_{i+1} = A_i z_i + \text{noise}$$
#
# A Kalman filter then gives the *exact* answer in one pass. covary chooses this solver by itself for a long series, and
# we name it only to show it. The data is a recording of the voltage across a cell's membrane.

voltage = torch.tensor(np.fromfile(cbook.get_sample_data("membrane.dat", asfileobj=False), np.float32)).double()
step = torch.arange(len(voltage), dtype=torch.float64)
model = Model(step, voltage, covary.solvers.StateSpace())
print(len(step), "points.", covary.fit(model))

# %%
# A prediction reads only the states on either side of its time, so it is quick however long the series.

close = torch.linspace(5000, 5200, 800, dtype=torch.float64)
with torch.no_grad():
    prediction = model(close)

fig, (left, right) = plt.subplots(1, 2, figsize=(8, 2.8), sharey=True, layout="constrained")
left.plot(step, voltage, "k", linewidth=0.3)
left.axvspan(5000, 5200, color="C0", alpha=0.4)
left.set(title="The whole recording", xlabel="Sample", ylabel="Voltage")
right.plot(close, prediction.mean)
right.plot(step[5000:5200], voltage[5000:5200], "k.", markersize=2)
right.set(title="The posterior mean in the shaded part", xlabel="Sample", xticks=[5000, 5100, 5200])
plt.show()

# %%
# ## A detailed map: three ways
#
# Now take 20,000 heights from an elevation grid of the Jacksboro fault, and 2,000 more for a test.

# mkdocs_gallery_thumbnail_number = 2
torch.manual_seed(0)
height = torch.tensor(cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"]).double()
cells = torch.cartesian_prod(*(torch.arange(size, dtype=torch.float64) for size in height.shape))
train, test = torch.randperm(len(cells))[:22_000].split(20_000)
x, y = cells[train], height.flatten()[train]

# %%
# **A subset** is the simplest way out: stay exact, and drop most of the data.

subset = Model(x[:1000], y[:1000])
covary.fit(subset)

# %%
# **Inducing points** summarise all the data by the function's values at $m$ places $Z$. The kernel becomes
#
# $$k(x, x') \approx k(x, Z) \, k(Z, Z)^{-1} k(Z, x')$$
#
# That changes the kernel and not the solver. We put them on a grid, and keep them there.

places = torch.cartesian_prod(torch.linspace(0, 343, 13), torch.linspace(0, 402, 15))
sparse = Model(x, y)
sparse.kernel = InducingPointKernel(sparse.kernel, places, sparse.likelihood)
sparse.kernel.inducing_points.requires_grad_(False)
covary.fit(sparse, tolerance=1e-4)

# %%
# **Vecchia's approximation** puts the points in order, and conditions each only on its $m$ nearest predecessors $c(i)$:
#
# $$p(y) = \prod_i p(y_i \mid y_1, \dots, y_{i-1}) \approx \prod_i p(y_i \mid y_{c(i)})$$

local = Model(x, y, covary.solvers.Vecchia(neighbors=10))
covary.fit(local)

# %%
# We score each on the test points, and draw one corner of its map.

models = {"Subset": subset, "Inducing points": sparse, "Vecchia": local}
corner = cells.view(*height.shape, 2)[:80, :80]
style = {"cmap": "terrain", "vmin": height[:80, :80].min(), "vmax": height[:80, :80].max()}

fig, axes = plt.subplots(2, 2, figsize=(6, 6), subplot_kw={"xticks": [], "yticks": []}, layout="constrained")
axes[0, 0].imshow(height[:80, :80], **style)
axes[0, 0].set_title("Truth")
for ax, (name, model) in zip(axes.flat[1:], models.items(), strict=True):
    with torch.no_grad():
        error = model(cells[test]).mean - height.flatten()[test]
        ax.imshow(model(corner.flatten(0, 1)).mean.view(80, 80), **style)
    ax.set_title(f"{name}: RMSE {error.square().mean().sqrt():.0f} m")
plt.show()

# %%
# The subset and the inducing points both blur the land. They cannot show anything finer than the distance between their
# points, however much data there is. Vecchia's approximation keeps the ridges, because near neighbours hold nearly all
# that there is to know about a rough surface.
#
# With a smooth function under heavy noise it is the other way about. A few neighbours cannot average the noise away,
# and a few inducing points are enough to hold the function.
#
# [Scaling](../../docs/scaling.md) has the whole table, with conjugate gradients, minibatches and several machines.
