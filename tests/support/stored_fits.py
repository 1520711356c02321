"""One small fit of each kind, whose checkpoints and state dict are kept in `stored/`.

They stand for users' files, so never write them again. Running this file adds those of a new version of the format.
The data is exact in binary, since a checkpoint knows its data by a digest.
"""

from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

import covary
from covary import kernels, likelihoods, variational
from support import deep_models
from support.resuming import interrupted_at_write

STORED = Path(__file__).parents[1] / "stored"
COUNT = 40


def data():
    steps = torch.arange(COUNT)
    x = torch.stack([steps * 27 % 64, steps * 11 % 64], -1) / 64
    return x, 16 * x[:, 0] * (1 - x[:, 0]) * (0.5 - x[:, 0]) + x[:, 1] + (steps * 7 % 16 - 8) / 64


class Exact(covary.models.ExactGP):
    def __init__(self, x, y, kernel=None, solver=None, likelihood=None):
        super().__init__(x, y, likelihood or likelihoods.GaussianLikelihood(), solver)
        self.mean = covary.means.ConstantMean()
        self.kernel = kernels.ScaleKernel(kernel or kernels.MaternKernel(ard_num_dims=2))

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


class Tasks(covary.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, torch.stack([y, x[:, 1] - y], -1), likelihoods.MultitaskGaussianLikelihood(2))
        self.mean = covary.means.MultitaskMean(covary.means.ConstantMean(), 2)
        self.kernel = kernels.MultitaskKernel(kernels.RBFKernel(), 2)

    def forward(self, x):
        return covary.distributions.MultitaskMultivariateNormal(self.mean(x), self.kernel(x))


class Pair(covary.models.IndependentModelList):
    def __init__(self, x, y):
        super().__init__(Exact(x[:20], y[:20]), Exact(x[20:], y[20:]))


class Variational(covary.models.ApproximateGP):
    def __init__(self, z, likelihood=None, q="Cholesky", strategy=variational.VariationalStrategy, **options):
        super().__init__(strategy(self, z, getattr(variational, f"{q}VariationalDistribution")(len(z)), **options))
        self.mean, self.kernel = covary.means.ConstantMean(), kernels.ScaleKernel(kernels.RBFKernel())
        self.likelihood = likelihood or likelihoods.GaussianLikelihood()

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


class Network(torch.nn.Module):
    def __init__(self, z):
        super().__init__()
        self.features = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        self.gp, self.likelihood = Variational(z), likelihoods.GaussianLikelihood()

    def forward(self, x):
        return self.gp(self.features(x))


def sgpr(x, y):
    model = Exact(x, y)
    model.kernel = kernels.InducingPointKernel(model.kernel, x[:6], model.likelihood)
    return model


def known_noise(x, y):
    return Exact(x, y, likelihood=likelihoods.FixedNoiseGaussianLikelihood(torch.ones_like(y) / 64, True))


def gplvm(x, y):
    model = deep_models.gplvm(start=x, outputs=3, inducing=4)
    model.likelihood = likelihoods.GaussianLikelihood()
    return model, None, torch.stack([y, x[:, 0], x[:, 1] - y], -1)


class Kind(NamedTuple):
    build: Callable
    """From x and y to the model, or to it and the data that `fit` takes."""
    options: dict
    stop: int
    """The writes of its checkpoint after which it is interrupted."""
    dtype: torch.dtype = torch.float64


_SEARCH, _DESCENT = {"max_iterations": 6}, {"max_iterations": 24, "batch_size": 20}
KINDS = {
    "restarts": Kind(Exact, _SEARCH | {"restarts": 1}, 3),
    "float32": Kind(Exact, _SEARCH, 1, torch.float32),
    "float64_data": Kind(lambda x, y: Exact(x.double(), y.double()), _SEARCH, 1, torch.float32),
    "active_dims": Kind(lambda x, y: Exact(x, y, kernels.RBFKernel(active_dims=[0])), _SEARCH, 1),
    "known_noise": Kind(known_noise, _SEARCH, 1),
    "tasks": Kind(Tasks, _SEARCH, 1),
    "sgpr": Kind(sgpr, _SEARCH, 1),
    "ski": Kind(lambda x, y: Exact(x, y, kernels.GridInterpolationKernel(kernels.RBFKernel(), 8, 2)), _SEARCH, 1),
    "random_features": Kind(lambda x, y: Exact(x, y, kernels.RFFKernel(8)), _SEARCH, 1),
    "vecchia": Kind(lambda x, y: Exact(x, y, solver=covary.solvers.Vecchia(5)), _SEARCH, 2),
    "list": Kind(Pair, _SEARCH, 1),
    "variational": Kind(lambda x, y: (Variational(x[:6]), x, y), _DESCENT, 10),
    "variational_float64_data": Kind(
        lambda x, y: (Variational(x[:6]), x.double(), y.double()), _DESCENT, 10, torch.float32
    ),
    "small_targets": Kind(lambda x, y: (Variational(x[:6]), x, y / 32), _DESCENT, 10, torch.float32),
    "classifier": Kind(
        lambda x, y: (Variational(x[:6], likelihoods.BernoulliLikelihood(), "Natural"), x, (y > 0.5).to(y)),
        _DESCENT,
        22,
    ),
    "network": Kind(lambda x, y: (Network(x[:6]), x, y), _DESCENT, 10),
    "deep_gp": Kind(lambda x, y: (deep_models.deep(width=2, inducing=4), x, y), _DESCENT, 10),
    "gplvm": Kind(gplvm, _DESCENT, 10),
}


def tiny_noise(y):
    return likelihoods.FixedNoiseGaussianLikelihood(torch.ones_like(y) / 2**24, learn_additional_noise=True)


def scaled_sgpr(x, y):
    model = Exact(x, y)
    model.kernel.base_kernel = kernels.InducingPointKernel(kernels.RBFKernel(), x[:6], model.likelihood)
    return model


def sgpr_tasks(x, y):
    model = Tasks(x, y)
    model.kernel = kernels.MultitaskKernel(kernels.InducingPointKernel(kernels.RBFKernel(), x[:6], model.likelihood), 2)
    return model


def several_outputs(likelihood):
    def strategy(model, z, _):
        q = variational.CholeskyVariationalDistribution(len(z), torch.Size([2]))
        return variational.IndependentMultitaskVariationalStrategy(variational.VariationalStrategy(model, z, q), 2)

    return lambda x, y: (Variational(x[:6], likelihood(), strategy=strategy), x, (x > 0.5).to(y))


def unwhitened(x, y):
    return Variational(x[:6], strategy=variational.UnwhitenedVariationalStrategy), x, y


CORRECTED = {  # their objectives were wrong when the checkpoints were written
    "tiny_noise": Kind(lambda x, y: Exact(x, y / 256, likelihood=tiny_noise(y)), _SEARCH, 1, torch.float32),
    "variational_tiny_noise": Kind(lambda x, y: (Variational(x[:6], tiny_noise(y)), x, y), _DESCENT, 22),
    "scaled_sgpr": Kind(scaled_sgpr, _SEARCH, 1),
    "sgpr_tasks": Kind(sgpr_tasks, _SEARCH, 1),
    "several_labels": Kind(several_outputs(likelihoods.BernoulliLikelihood), _DESCENT, 22),
    "several_counts": Kind(several_outputs(likelihoods.PoissonLikelihood), _DESCENT, 22),
    "unwhitened": Kind(unwhitened, _DESCENT, 22),
}
_EVERY = KINDS | CORRECTED


@contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def built(name):
    """The arguments of `fit`: a new model, and any data."""
    torch.manual_seed(0)
    with default_dtype(_EVERY[name].dtype):
        found = _EVERY[name].build(*data())
    return found if isinstance(found, tuple) else (found,)


def fit(name, arguments, **options):
    with default_dtype(_EVERY[name].dtype):
        return covary.fit(*arguments, **_EVERY[name].options | options)


def interrupt(name, arguments, path):
    with interrupted_at_write(_EVERY[name].stop, member=int(name == "list")):
        fit(name, arguments, checkpoint=path, checkpoint_every=0)


def prediction(name, model):
    """Means and variances at a few points."""
    torch.manual_seed(0)
    with default_dtype(_EVERY[name].dtype), torch.no_grad():
        x = data()[0][:4] + 1 / 128
        found = model.eval()(x, x)[1] if name == "list" else model.eval()(x.double() if "64" in name else x)
        return torch.stack([found.mean, found.variance]).double()


LATER_KINDS = "restarts", "float32", "sgpr", "vecchia", "list", "variational"
"""Those that are stored in the versions after the first."""

if __name__ == "__main__":
    for name in LATER_KINDS:
        path = STORED / f"version{covary.training.checkpoints._VERSION}_{name}.checkpoint"
        assert not path.exists()
        interrupt(name, built(name), path)
