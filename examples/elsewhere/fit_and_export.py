"""Fit a small GP, and write into the given folder what the other programs here run and compare with."""

import sys
from pathlib import Path

import numpy as np
import torch

import covary


class Model(covary.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood())
        self.mean_module = covary.means.ConstantMean()
        self.covar_module = covary.kernels.ScaleKernel(covary.kernels.MaternKernel(2.5))

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)

torch.manual_seed(0)
x = 8 * torch.rand(60, dtype=torch.float64)
x = x + 2 * (x > 4.5)  # a gap in the data, where the band widens
y = torch.sin(x) + 0.4 * torch.sin(2.7 * x) + 0.12 * torch.randn_like(x)
model = Model(x[:, None], y).double()
print(covary.fit(model))

for name, dtype in ("gp32.onnx", torch.float32), ("gp64.onnx", torch.float64), ("gp64.pt", torch.float64):
    print(covary.export(model, folder / name, likelihood=model.likelihood, dtype=dtype))
print(covary.export(model, folder / "gp.c", likelihood=model.likelihood))
print(covary.export(model, folder / "mean.onnx", variance=False, rows=1))  # for CasADi

test_x = torch.linspace(-1, 11, 101, dtype=torch.float64)
with torch.no_grad():
    prediction = model.likelihood(model(test_x[:, None]))
    np.savetxt(folder / "expected.txt", torch.stack([test_x, prediction.mean, prediction.variance], -1))
np.savetxt(folder / "data.txt", torch.stack([x, y], -1))
