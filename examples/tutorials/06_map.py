r"""
# A map

Given the height of the ground at some hundreds of places, what does the land between them look like? And where should
we measure next? Geologists call this *kriging*. It is GP regression with a place as the input.

The data is a grid of heights and sea depths around Vancouver Island, from Matplotlib's sample data. We pretend to have
surveyed 800 of its points, and none in one box.
"""

import matplotlib.pyplot as plt
import torch
from matplotlib import cbook, colors

import covary
from covary.kernels import MaternKernel, ScaleKernel, SphereKernel

torch.manual_seed(0)
data = cbook.get_sample_data("topobathy.npz")
latitude, longitude, height = (torch.tensor(data[name]).double() for name in ("latitude", "longitude", "topo"))
longitude = longitude - 360
places = torch.cartesian_prod(latitude, longitude)  # [n, 2], in degrees

in_box = ((places - torch.tensor([49.3, -125.0])).abs() < torch.tensor([0.25, 0.4])).all(-1)
surveyed = torch.multinomial((~in_box).double(), 800)
x, y = places[surveyed], height.flatten()[surveyed]

# %%
# ## Distance on the Earth
#
# Here a degree of longitude is only two thirds as long as a degree of latitude. `SphereKernel` takes (latitude,
# longitude), puts each place on the globe, and gives its base kernel the distance $r$ between them in kilometres.
#
# Land is rough at every scale, so we take the roughest Matérn kernel:
#
# $$k(x, x') = s^2 \exp(-r / \ell)$$


class Terrain(covary.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood())
        self.mean = covary.means.ConstantMean()
        self.kernel = ScaleKernel(SphereKernel(MaternKernel(nu=0.5)))

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


model = Terrain(x, y)
print(covary.fit(model))

# %%
# The lengthscale is in kilometres. The noise stands for relief that is too fine for the survey to resolve.
#
# ## The map and its error
#
# `covary.freeze` turns the model into a plain function from places to a mean and a variance. With `likelihood=`, the
# variance includes the noise.

mean, variance = covary.freeze(model, likelihood=model.likelihood)(places)
mean, deviation = mean.view_as(height), variance.sqrt().view_as(height)
error = (mean - height).abs()

relief = {"cmap": "BrBG_r", "norm": colors.TwoSlopeNorm(0, vmin=-500, vmax=2000)}
doubt = {"cmap": "magma", "vmin": 0, "vmax": 500}
panels = {
    "Truth": (height, relief),
    "Predicted mean": (mean, relief),
    "Size of the error": (error, doubt),
    "Predicted standard deviation": (deviation, doubt),
}
fig, axes = plt.subplots(2, 2, figsize=(8, 5), sharex=True, sharey=True, layout="constrained")
for ax, (title, (values, style)) in zip(axes.flat, panels.items(), strict=True):
    fig.colorbar(ax.pcolormesh(longitude, latitude, values, **style), label="Metres", shrink=0.8)
    ax.set(title=title, aspect=1.5)
axes[0, 1].plot(x[:, 1], x[:, 0], "k.", markersize=1)
plt.show()

# %%
# The mean has the island, the straits and the mountains, but not the narrow valleys that fall between the dots. The
# standard deviation is largest in the box, so that is where a new measurement would tell us most.
#
# ## Is the error bar right?
#
# Look at the bottom row again. The real errors are large in the mountains and small at sea, and the predicted ones are
# the same in both. That follows from the formula for the variance, in which the heights $y$ do not appear:
#
# $$v(x) = k(x, x) - k_x^\top (K + \sigma^2 I)^{-1} k_x$$

covered = error < 2 * deviation
for name, where in {"Everywhere": height.isfinite(), "At sea": height < 0, "Above 1,000 m": height > 1000}.items():
    print(f"{name}: the 95% band covers {covered[where].double().mean():.0%}")

# %%
# The band is not far off on average, but it is wider than most of the sea needs, and much too narrow in the mountains.
# One kernel has assumed one kind of terrain. [Noise that varies with the place](../../docs/warps.md) is one way to
# relax that, and [the next tutorial](07_large_data.py) takes a map with many more points.
