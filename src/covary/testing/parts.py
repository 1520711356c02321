"""What kernels, likelihoods and solvers promise. Each must also keep a model's promises, inside a small one."""

import copy
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from covary import kernels, likelihoods, settings, variational
from covary._runtime.tensors import as_points
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.likelihoods.base import extra_arguments
from covary.models import ApproximateGP, ExactGP
from covary.solvers import Cholesky, Solver
from covary.testing.models import ModelPromises
from covary.testing.suite import (
    check,
    floats_as,
    require,
    require_close,
    require_instance,
    require_true_gradient,
    seeded,
    with_gradients,
)


@with_gradients()
def check_kernel(
    kernel: kernels.Kernel, x: Tensor, *, formats: Sequence[str] = (".pt",), skip: Collection[str] = ()
) -> None:
    """Check that a kernel is a covariance function, and that an exact GP with it passes `check_model`.

    Args:
        kernel: Any kernel.
        x: A dozen or so distinct points ``[n, d]`` that it is meant for.
        formats, skip: As for `check_model`.

    Raises:
        ConformanceError: Listing every promise that is broken.

    Examples:
        >>> check_kernel(kernels.RBFKernel(), torch.rand(12, 2), formats=(), skip=["leaks", "memory"])
    """
    require_instance(kernel, kernels.Kernel)
    copied, x = copy.deepcopy(kernel).double(), floats_as(as_points(x))
    check(kernel, [_KernelPromises(copied, x), ModelPromises(_Exact(copied, x), None, None, None, formats)], skip)


@with_gradients()
def check_likelihood(
    likelihood: likelihoods.Likelihood,
    y: Tensor,
    *,
    x: Tensor | None = None,
    latents: int | None = None,
    formats: Sequence[str] = (".pt",),
    skip: Collection[str] = (),
) -> None:
    """Check a likelihood's integrals against its own ``forward``, and that a GP with it passes `check_model`.

    Args:
        likelihood: Any likelihood that needs nothing but function values, and perhaps the points.
        y: A dozen or so valid targets, one row each.
        x: Their points ``[n, d]``, if its noise depends on them. By default they lie evenly between 0 and 1.
        latents: The number of function values behind each row, if it takes several.
        formats, skip: As for `check_model`.

    Raises:
        ConformanceError: Listing every promise that is broken.
    """
    require_instance(likelihood, likelihoods.Likelihood)
    x = torch.linspace(0.05, 0.95, len(y), dtype=torch.float64, device=y.device) if x is None else floats_as(x)
    x = as_points(x)
    model = _Variational(x[::3], latents).to(x)
    own = _LikelihoodPromises(likelihood, x, y, latents)
    check(likelihood, [own, ModelPromises(model, x, y, likelihood, formats)], skip)


@with_gradients()
def check_solver(
    solver: Solver,
    kernel: kernels.Kernel,
    x: Tensor,
    *,
    tolerance: float = 1e-7,
    formats: Sequence[str] = (".pt",),
    skip: Collection[str] = (),
) -> None:
    """Check a solver against the dense one, and that an exact GP with it passes `check_model`.

    Args:
        solver: Any solver.
        kernel, x: A kernel and points ``[n, d]`` that it is meant for.
        tolerance: How far it may be from the dense solver, relatively.
        formats, skip: As for `check_model`.

    Raises:
        ConformanceError: Listing every promise that is broken.
    """
    require_instance(solver, Solver)
    require_instance(kernel, kernels.Kernel)
    model = _Exact(copy.deepcopy(kernel), floats_as(as_points(x)), solver).double()
    check(solver, [_SolverPromises(model, tolerance), ModelPromises(model, None, None, None, formats)], skip)


class _KernelPromises:
    def __init__(self, kernel: kernels.Kernel, x: Tensor) -> None:
        self._kernel, self._x = kernel, x

    def _matrix(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        return self._kernel(x1, x2).to_dense()

    def covariance(self) -> None:
        """The matrix is symmetric and positive semi-definite."""
        matrix = self._matrix(self._x).detach()
        require_close(matrix.mT, matrix)
        least = torch.linalg.eigvalsh(matrix).min()
        require(least > -1e-7 * matrix.abs().max(), f"It has the eigenvalue {least:.3g}.")

    def diagonal(self) -> None:
        """diag=True gives the matrix's diagonal."""
        require_close(self._kernel(self._x, diag=True), self._matrix(self._x).diagonal(dim1=-2, dim2=-1))

    def blocks(self) -> None:
        """The covariance between two sets of points is a block of the matrix over both."""
        whole = self._matrix(self._x)
        rows = whole.shape[-1] // len(self._x) * 2
        require_close(self._matrix(self._x[:2], self._x[2:]), whole[..., :rows, rows:])
        require_close(self._matrix(self._x[2:], self._x[:2]), whole[..., rows:, :rows])

    def batches(self) -> None:
        """A batch of inputs gives each member's own matrix."""
        members = [self._x, self._x.flip(0), self._x.roll(1, 0)]
        batch = torch.stack(members).view(3, *[1] * len(self._kernel.batch_shape), *self._x.shape)
        require_close(self._matrix(batch), torch.stack([self._matrix(x) for x in members]))

    def repeated_points(self) -> None:
        """Gradients are finite where two points coincide."""
        x = torch.cat([self._x, self._x[:1]]).requires_grad_(self._x.is_floating_point())
        total = self._matrix(x).sum()
        if total.requires_grad:
            tensors = [tensor for tensor in (x, *self._kernel.parameters()) if tensor.requires_grad]
            gradients = torch.autograd.grad(total, tensors, materialize_grads=True)
            require(all(g.isfinite().all() for g in gradients), "Keep square roots off zero, as covar_dist does.")


class _LikelihoodPromises:
    _DRAWS = 20_000

    def __init__(self, likelihood: likelihoods.Likelihood, x: Tensor, y: Tensor, latents: int | None) -> None:
        self._likelihood, self._y = copy.deepcopy(likelihood).double(), floats_as(y)
        self._extra = extra_arguments(likelihood, [x])
        self._mean = torch.linspace(-1, 1, len(y) * (latents or 1), dtype=torch.float64, device=y.device)
        self._mean = self._mean if latents is None else self._mean.view(-1, latents)

    def _latent(self, mean: Tensor) -> MultivariateNormal:
        kind = MultivariateNormal if mean.dim() == 1 else MultitaskMultivariateNormal
        return kind(mean, torch.diag_embed(torch.full_like(mean.flatten(), 0.25)))

    def _require_sampled(self, method: str, summary: Any) -> None:
        draws = self._mean + 0.5 * self._mean.new_empty(self._DRAWS, *self._mean.shape).normal_()
        with settings.num_likelihood_samples(self._DRAWS):
            found = getattr(self._likelihood, method)(self._y, self._latent(self._mean), *self._extra)
        require_close(found, summary(self._likelihood(draws, *self._extra).log_prob(self._y)), 0.05)

    def expected_log_prob(self) -> None:
        """expected_log_prob is the average of forward's log density."""
        self._require_sampled("expected_log_prob", lambda logs: logs.mean(0))

    def log_marginal(self) -> None:
        """log_marginal is the logarithm of the average of forward's density."""
        self._require_sampled("log_marginal", lambda logs: logs.logsumexp(0) - math.log(self._DRAWS))

    def latent_gradient(self) -> None:
        """The gradient with respect to the function matches finite differences."""
        mean = self._mean.clone().requires_grad_()
        expected = self._likelihood.expected_log_prob
        require_true_gradient(lambda: expected(self._y, self._latent(mean), *self._extra).sum(), [mean])


class _SolverPromises:
    def __init__(self, model: "_Exact", tolerance: float) -> None:
        self._tolerance, self._models = tolerance, [copy.deepcopy(model) for _ in range(2)]
        self._models[1].solver = Cholesky()

    def density(self) -> None:
        """The log density and its gradient are the dense solver's."""

        def of(model: Any) -> list[Tensor]:
            value = model.likelihood(model.train()(*model.train_inputs)).log_prob(model.train_targets).sum()
            return [value, *torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)]

        require_close(of(self._models[0]), of(self._models[1]), self._tolerance)

    def posterior(self) -> None:
        """The predicted mean and covariance are the dense solver's."""

        def of(model: Any) -> list[Tensor]:
            x = model.train_inputs[0]
            prediction = model.eval()((x + x.roll(-1, 0))[:5] / 2)
            return [prediction.mean, prediction.covariance_matrix]

        require_close(of(self._models[0]), of(self._models[1]), self._tolerance)


class _Exact(ExactGP):
    def __init__(self, kernel: kernels.Kernel, x: Tensor, solver: Solver | None = None) -> None:
        tasks = kernel.num_outputs_per_input(x, x)
        y = seeded(torch.randn, len(x), tasks).squeeze(-1).to(x.device)
        noise = likelihoods.GaussianLikelihood() if tasks == 1 else likelihoods.MultitaskGaussianLikelihood(tasks)
        super().__init__(x, y, noise.to(x.device), solver)
        self.kernel, self.tasks = kernel, tasks

    def forward(self, x: Tensor) -> MultivariateNormal:
        covariance = self.kernel(x)
        zero = torch.zeros_like(x[..., :1], dtype=covariance.dtype)
        if self.tasks == 1:
            return MultivariateNormal(zero.squeeze(-1), covariance)
        return MultitaskMultivariateNormal(torch.cat([zero] * self.tasks, -1), covariance)


class _Variational(ApproximateGP):
    def __init__(self, points: Tensor, latents: int | None) -> None:
        q = variational.CholeskyVariationalDistribution(len(points), () if latents is None else (latents,), 0.5)
        strategy: Any = variational.VariationalStrategy(self, points, q)
        if latents is not None:
            strategy = variational.IndependentMultitaskVariationalStrategy(strategy, latents)
        super().__init__(strategy)
        self.kernel = kernels.MaternKernel()

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))
