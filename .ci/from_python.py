"""With no extras installed: fit, predict, freeze and export a model."""

import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import torch

import covary


class Model(covary.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood())
        self.mean = covary.means.ConstantMean()
        self.kernel = covary.kernels.ScaleKernel(covary.kernels.MaternKernel(ard_num_dims=2))

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def truth(x):
    return torch.sin(6 * x).sum(-1)


assert Path(covary.__file__).is_relative_to(sys.prefix) and files(covary).joinpath("py.typed").is_file()

torch.manual_seed(0)
x, new_x = torch.rand(320, 2, dtype=torch.float64).split([300, 20])
model = Model(x, truth(x) + 0.05 * torch.randn(300))
print(covary.fit(model))
prediction = model(new_x)
torch.testing.assert_close(prediction.mean, truth(new_x), atol=0.15, rtol=0)

print(covary.export(model, "gp.pt"), covary.export(model, "gp.pt2"), sep="\n")
for served in covary.freeze(model), torch.jit.load("gp.pt"), torch.export.load("gp.pt2").module():
    torch.testing.assert_close(tuple(served(new_x)), (prediction.mean, prediction.variance))

# The command is installed all the same, and must say which extra it needs.
command = subprocess.run([Path(sys.executable).with_name("covary"), "fit"], capture_output=True, text=True)
assert command.returncode and "cli extra" in command.stderr and "Traceback" not in command.stderr, command.stderr
