r"""
# From training to ONNX, the browser and C

A fitted model is of use only where it can run. Here we take one to three places that have no PyTorch: ONNX
Runtime, a web page and a C program.

The model predicts what a household spends on food, from its income. The data is Ernst Engel's, from Belgium in 1857. It
is in the public domain and ships with statsmodels.
"""

import subprocess
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from statsmodels.datasets import engel

import covary

table = engel.load().data
income, food = torch.tensor(table[["income"]].to_numpy()), torch.tensor(table["foodexp"].to_numpy())

# %%
# ## The model
#
# Richer households differ more from each other, so we model logarithms:
#
# $$\log y = f(\log x) + \varepsilon$$
#
# Both logarithms go *inside* the model: the input's in `forward`, and the target's as the likelihood's warp. The
# exported file then takes francs and gives francs, and whoever uses it has no step to forget.


class Model(covary.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood(warp=covary.warps.Log()))
        self.mean = covary.means.ConstantMean()
        self.kernel = covary.kernels.ScaleKernel(covary.kernels.MaternKernel())

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x.log()))


model = Model(income, food)
covary.fit(model)

# %%
# ## ONNX
#
# `covary.export` does the costly part once, and writes a graph of what is left for each new point. It then loads the
# file in the real runtime, and compares it with the model. If they differ, it raises an error and writes nothing.
#
# With `likelihood=`, the file predicts a household and not the latent function. We also ask for three quantiles.

folder = tempfile.TemporaryDirectory()
onnx_file = Path(folder.name, "food.onnx")
print(covary.export(model, onnx_file, likelihood=model.likelihood, quantiles=[0.05, 0.5, 0.95]))

# %%
# Read the report before you publish a file: an exact GP carries its training data with it.
#
# To run the file you need only NumPy and ONNX Runtime. Where you serve it, set
# `ORT_DISABLE_TELEMETRY=1`, or ONNX Runtime sends usage data to Microsoft. Here `export` has done so.

import onnxruntime

incomes = np.linspace(350, 3000, 200).reshape(-1, 1)
mean, variance, quantiles = onnxruntime.InferenceSession(onnx_file).run(None, {"x": incomes})

fig, ax = plt.subplots(figsize=(8, 3.8), layout="constrained")
ax.fill_between(incomes[:, 0], quantiles[:, 0], quantiles[:, 2], alpha=0.2, label="90% of households")
ax.plot(incomes, quantiles[:, 1], label="Median")
ax.plot(income, food, "k.", markersize=4)
ax.set(xlim=(300, 3000), xlabel="Income (francs)", ylabel="Spent on food (francs)", title="Computed by ONNX Runtime")
ax.legend()
plt.show()

# %%
# The band widens with income, as the logarithm implies. Spending on food grows more slowly than income does, which is
# now called Engel's law.
#
# ## The browser
#
# The same file runs in a web page, with the `onnxruntime-web` package and no server behind it:
#
# ```js
# import * as ort from "onnxruntime-web";
#
# const session = await ort.InferenceSession.create("food.onnx");
# const x = new ort.Tensor("float64", [500, 1000, 2000], [3, 1]);
# const { mean, quantiles } = await session.run({ x });
# console.log(mean.data);
# ```
#
# `make elsewhere-browser` builds a whole page of this kind, and checks its numbers in Chromium.
#
# ## C
#
# For a controller or a simulator, change the ending to `.c`. That gives a source file and a header with one function,
# which allocates nothing and needs only the maths library. We compile it into a small program.

covary.export(model, Path(folder.name, "food.c"), likelihood=model.likelihood)
Path(folder.name, "main.c").write_text(r"""
#include <stdio.h>
#include "food.h"

int main(void) {
    double income, mean, variance;
    while (scanf("%lf", &income) == 1) {
        food(&income, &mean, &variance);
        printf("%.17g\n", mean);
    }
}
""")
subprocess.run(["cc", "-O2", "main.c", "food.c", "-lm", "-o", "food"], cwd=folder.name, check=True)

typed = " ".join(map(str, incomes[:, 0]))
printed = subprocess.check_output([Path(folder.name, "food")], input=typed, text=True)
folder.cleanup()

# %%
# ## Do they agree?

with torch.no_grad():
    expected = model.likelihood(model(torch.tensor(incomes))).mean.numpy()

for name, found in {"ONNX Runtime": mean, "C": np.array(printed.split(), dtype=float)}.items():
    print(f"{name} differs from PyTorch by at most {abs(found - expected).max():.0e} francs")
    assert np.allclose(found, expected)

# %%
# [Deploying](../../docs/deploying.md) covers gradients, smaller files and float32, and
# [C and fixed shapes](../../docs/embedding.md) the compiler's flags.
