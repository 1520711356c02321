"""Problems with little noise, in either dtype."""

import torch

import covary
from covary import kernels, likelihoods, solvers, variational
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal

NOISE = 1e-5


def gaussian(noise=NOISE, tasks=None):
    options = {"noise_constraint": covary.constraints.GreaterThan(0.0)}
    if tasks is None:
        likelihood = likelihoods.GaussianLikelihood(**options)
    else:
        likelihood = likelihoods.MultitaskGaussianLikelihood(tasks, has_task_noise=False, **options)
    likelihood.noise = noise
    return likelihood


def smooth(kind=kernels.RBFKernel, lengthscale=0.15, **options):
    kernel = kernels.ScaleKernel(kind(**options), batch_shape=options.get("batch_shape", ()))
    kernel.base_kernel.lengthscale = lengthscale
    return kernel


def data(count, noise=NOISE):
    x = torch.rand(count, 1)
    return x, torch.sin(6 * x[:, 0]) + noise**0.5 * torch.randn(count)


class Exact(covary.models.ExactGP):
    def __init__(self, x, y, kernel, likelihood, solver=None):
        super().__init__(x, y, likelihood, solver)
        self.kernel = kernel

    def forward(self, x):
        covariance, zeros = self.kernel(x), torch.zeros_like(x[..., 0])
        if self.train_targets.dim() == 1:
            return MultivariateNormal(zeros, covariance)
        if covariance.dim() == 3:
            return MultitaskMultivariateNormal.from_batch_mvn(MultivariateNormal(zeros, covariance))
        return MultitaskMultivariateNormal(zeros.unsqueeze(-1), covariance)


class OwnKernel(kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, diag=False, **params):
        return torch.exp(-0.5 * ((x1 - x2.mT) / self.lengthscale) ** 2)


def sparse(likelihood, kernel=None):
    return kernels.InducingPointKernel(kernel or smooth(), torch.linspace(0, 1, 14), likelihood)


TWO = {"batch_shape": torch.Size([2])}
EXACT = {  # the kernel from the likelihood, and any tasks and solver
    "rbf": (lambda _: smooth(), {}),
    "sum": (lambda _: smooth(kernels.MaternKernel, 1.0) + smooth(kernels.RQKernel), {}),
    "own_kernel": (lambda _: smooth(OwnKernel), {}),
    "random_features": (lambda _: smooth(kernels.RFFKernel, num_samples=20, num_dims=1), {}),
    "sgpr": (sparse, {}),
    "scaled_sgpr": (lambda likelihood: kernels.ScaleKernel(sparse(likelihood)), {}),
    "sgpr_by_cholesky": (sparse, {"solver": solvers.Cholesky()}),
    "ski": (lambda _: kernels.GridInterpolationKernel(smooth(), 30, grid_bounds=[(-0.2, 1.2)]), {}),
    "vecchia": (lambda _: smooth(), {"solver": solvers.Vecchia(10)}),
    "conjugate_gradients": (lambda _: smooth(), {"solver": solvers.ConjugateGradients()}),
    "tasks": (lambda _: kernels.MultitaskKernel(smooth(), 2), {"tasks": 2}),
    "sgpr_tasks": (lambda likelihood: kernels.MultitaskKernel(sparse(likelihood), 2), {"tasks": 2}),
    "independent_tasks": (lambda _: smooth(**TWO), {"tasks": 2}),
    "state_space": (lambda _: smooth(kernels.MaternKernel, 1.0), {"solver": solvers.StateSpace()}),
}


def exact(name, count=400, noise=NOISE):
    kernel, options = EXACT[name]
    (x, y), likelihood = data(count, noise), gaussian(noise, options.get("tasks"))
    y = torch.stack([y, y + noise**0.5 * torch.randn(count)], -1) if "tasks" in options else y
    return Exact(x, y, kernel(likelihood), likelihood, options.get("solver"))


# Variational objectives.


class Variational(covary.models.ApproximateGP):
    def __init__(self, kind, likelihood, batch=(), wrap=lambda strategy: strategy):
        q = variational.CholeskyVariationalDistribution(16, torch.Size(batch))
        super().__init__(wrap(kind(self, torch.linspace(0, 1, 16), q, jitter_val=1e-6)))
        self.kernel, self.likelihood = smooth(), likelihood

    def forward(self, x):
        return MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))


class Rescaled(Variational):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs) * 0.999 + 1e-4


def independent(strategy):
    return variational.IndependentMultitaskVariationalStrategy(strategy, 2)


def mixed(strategy):
    wrapped = variational.LMCVariationalStrategy(strategy, 2, 2, jitter_val=1e-6)
    wrapped.lmc_coefficients.data.copy_(torch.tensor([[0.7, 0.4], [0.3, 0.6]]))
    return wrapped


def student():
    likelihood = likelihoods.StudentTLikelihood()
    likelihood.noise = NOISE
    return likelihood


WHITENED = variational.VariationalStrategy
VARIATIONAL = {
    "whitened": lambda: Variational(WHITENED, gaussian()),
    "unwhitened": lambda: Variational(variational.UnwhitenedVariationalStrategy, gaussian()),
    "decoupled": lambda: Variational(variational.BatchDecoupledVariationalStrategy, gaussian()),
    "independent": lambda: Variational(WHITENED, gaussian(tasks=2), [2], independent),
    "lmc": lambda: Variational(WHITENED, gaussian(tasks=2), [2], mixed),
    "student": lambda: Variational(WHITENED, student()),
    "rescaled": lambda: Rescaled(WHITENED, gaussian()),
}
