r"""
# A deep kernel

A handwritten 3 has been turned by some angle. Can we read the angle from the pixels?

A kernel compares inputs by their distance, and the distance between two images mixes the angle with the handwriting. A
*deep kernel* lets a network learn what to compare.

The digits are by Alpaydin and Kaynak, and ship with scikit-learn. We turn each 3 by a few random angles. The test
images come from other originals than the training images.
"""

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.ndimage import rotate
from sklearn.datasets import load_digits

import covary

torch.manual_seed(0)
digits = load_digits()
threes = digits.images[digits.target == 3] / 16


def turned(images):
    images = images.repeat(4, axis=0)
    angles = 180 * torch.rand(len(images)) - 90
    pixels = [rotate(image, angle, reshape=False) for image, angle in zip(images, angles.tolist(), strict=True)]
    return torch.tensor(np.array(pixels)).float().flatten(1), angles


(x, y), (test_x, test_y) = turned(threes[:120]), turned(threes[120:])

fig, axes = plt.subplots(1, 10, figsize=(8, 1.2), layout="constrained")
for ax, image, angle in zip(axes, x[::48], y[::48], strict=True):
    ax.imshow(image.view(8, 8), cmap="Greys")
    ax.set_title(f"{angle:.0f}°")
    ax.axis("off")
plt.show()

# %%
# ## A network in front of the kernel
#
# The network $g$ maps 64 pixels to two features, and an ordinary kernel compares those:
#
# $$k(x, x') = k_\text{RBF}(g(x), g(x'))$$
#
# That is a valid kernel whatever $g$ is. In code, it is one more line in `forward`.


class DeepKernel(covary.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood())
        self.network = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
        self.mean = covary.means.ConstantMean()
        self.kernel = covary.kernels.ScaleKernel(covary.kernels.RBFKernel())

    def forward(self, x):
        features = self.network(x)
        return covary.distributions.MultivariateNormal(self.mean(features), self.kernel(features))


# %%
# ## A training loop of your own
#
# The network's weights are hyperparameters like any others, and the evidence trains them all. The objective is a
# PyTorch loss, so any optimiser serves. Unlike `covary.fit`, a loop does not adapt its start to the data's units, so we
# divide the angles by 90.
#
# We note the test error along the way, to watch it. It decides nothing.

model = DeepKernel(x, y / 90)
objective = covary.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
optimiser = torch.optim.Adam(model.parameters(), lr=0.02)

history = []
for step in range(350):
    optimiser.zero_grad()
    loss = -objective(model(x), y / 90)
    loss.backward()
    optimiser.step()

    if step % 10 == 9:
        with torch.no_grad():
            prediction = model.likelihood(model.eval()(test_x))
            error = 90 * prediction.mean - test_y
            history.append((step + 1, error.square().mean().sqrt(), 90 * prediction.variance.mean().sqrt()))
        model.train()

# %%
# ## What the network learned

# mkdocs_gallery_thumbnail_number = 2
with torch.no_grad():
    features = model.network(test_x)
_, _, directions = torch.pca_lowrank(test_x)

fig, axes = plt.subplots(1, 2, figsize=(8, 3.5), subplot_kw={"xticks": [], "yticks": []}, layout="constrained")
views = {"Pixels: two principal components": test_x @ directions[:, :2], "The network's two features": features}
for ax, (title, points) in zip(axes, views.items(), strict=True):
    dots = ax.scatter(*points.T, c=test_y, cmap="Spectral", s=14)
    ax.set_title(title)
fig.colorbar(dots, label="Angle of a test image (degrees)")
plt.show()

# %%
# Among the pixels' main directions, the images curl round until the two extreme angles meet. The network has laid them
# along one path, in the order of their angles, and has dropped most of the handwriting. On such features the GP's job
# is easy.
#
# ## When to stop

steps, actual, predicted = zip(*history, strict=True)
fig, ax = plt.subplots(figsize=(8, 3), layout="constrained")
ax.plot(steps, actual, label="Real error on the test images")
ax.plot(steps, predicted, label="Error that the model predicts")
ax.set(xlabel="Step", ylabel="Degrees", ylim=(0, 30))
ax.legend()
plt.show()

# %%
# The real error soon levels off, but the predicted one keeps falling. The evidence guards against overfitting while
# there are few hyperparameters. With thousands, the network can arrange the training images to fit almost exactly, and
# the model comes to believe that there is hardly any noise. Stop a deep kernel by a validation set, as you would any
# network.
#
# `covary.freeze` and `covary.export` take the network along with the GP. For more rows than an exact GP can hold, put
# the network in front of a [variational model](../../docs/variational.md).
