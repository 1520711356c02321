"""The mode of ``log p(y | f) + log N(f | m, K)``, by Newton's method (Rasmussen and Williams 2006, 3.4).

With the likelihood's gradient g and weights W, a step is a regression on ``z = f + g / W`` with the noise ``1 / W``:

    alpha = (K + 1 / W)^-1 (z - m),    f' = m + K alpha = z - alpha / W

So any solver can take it, and K is never inverted or multiplied by. W is diagonal and positive. Where the likelihood's
negative Hessian H is not, as under softmax or Student-t, conjugate gradients correct the step to Newton's.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from covary import linalg
from covary._runtime.entry import keeps_settings
from covary._runtime.tensors import broadcast_shapes
from covary.covariance import Covariance
from covary.errors import NanError, NotPSDError
from covary.likelihoods.expansion import Expansion, LogLikelihood
from covary.solvers import Cholesky, Solver, Vecchia
from covary.solvers.choice import choose
from covary.solvers.implicit.inverse import DensityInverse, Inverse, StoredInverse, has_hidden_gradient, solve

_MAX_STEPS, _MAX_HALVINGS, _MAX_SOLVES = 300, 50, 100
_TOLERANCE = 1e-6  # for the last step, in posterior standard deviations. Newton's method leaves about its square.


class _Point(NamedTuple):
    f: Tensor
    alpha: Tensor
    """``K^-1 (f - m)``."""

    def toward(self, other: _Point, share: float) -> _Point:
        return _Point(self.f.lerp(other.f, share), self.alpha.lerp(other.alpha, share))


class _Regression(NamedTuple):
    """One step: the likelihood's expansion, the noise ``1 / W`` that stands for it, and ``(K + noise)^-1``."""

    expansion: Expansion
    noise: Tensor
    inverse: Inverse
    is_newton: bool
    """Whether W equals H, so that the regression alone is a Newton step."""


class ModeSearch:
    """Finds the most probable latent values, and their gradient in all that they depend on.

    Args:
        log_likelihood: ``log p(y | f)``.
        mean: m, ``[..., n]``, in the dtype to compute in.
        covariance: K, in that dtype.
        solver: The one that the model names, if any.
    """

    def __init__(
        self, log_likelihood: LogLikelihood, mean: Tensor, covariance: Covariance, solver: Solver | None
    ) -> None:
        self.log_likelihood, self.covariance = log_likelihood, covariance
        with torch.no_grad():
            shape = broadcast_shapes(mean.shape, log_likelihood(mean).shape, covariance.shape[:-1])
            self.variance = covariance.diagonal().mean(-1, keepdim=True).clamp_min(torch.finfo(mean.dtype).tiny ** 0.5)
            self.solver = choose(covariance.add_diagonal(self.variance.expand(shape)), solver)
        self.mean = mean.expand(shape)

    def noise(self, weights: Tensor, gradient: Tensor) -> Tensor:
        """``1 / W``. W has a tiny floor, so that an observation with no curvature still has a finite target z."""
        return 1 / weights.maximum(1e-10 / self.variance + 1e-6 * gradient.square())

    def run(self, start: Tensor | None = None) -> Tensor:
        """The mode, differentiable once. ``start`` is a guess at it, such as the mode at other hyperparameters."""
        with torch.no_grad():
            mode, last = self._climb(start)
        if not torch.is_grad_enabled():
            return mode
        if has_hidden_gradient(self.covariance):
            raise RuntimeError(
                "A kernel reads a tensor that requires a gradient, and that the mode cannot pass one to.\n"
                "Make it a parameter of the kernel, or detach it."
            )
        # The mode is a step's fixed point, so its gradient is the step's, times (I - J)^-1 for the step's Jacobian J
        # in f. For an exact Newton step, J is zero.
        stepped = self._step(mode, last, self.mean, self.covariance)
        if last.is_newton and not isinstance(self.solver, Vecchia):
            return _FixedPoint.apply(torch.clone, mode, stepped)
        f = mode.clone().requires_grad_()
        again = self._step(f, last, self.mean.detach(), self.covariance.detach())
        return _FixedPoint.apply(partial(_through_fixed_point, again, f), mode, stepped)

    def _step(self, f: Tensor, regression: _Regression, mean: Tensor, covariance: Covariance) -> Tensor:
        """A differentiable step from the mode. With an exact solver it returns the mode, whatever the noise is."""
        expansion, noise = self.log_likelihood.expansion(f), regression.noise
        if isinstance(self.solver, Vecchia):
            noise = self.noise(expansion.weights, expansion.gradient)
        targets = f + noise * expansion.gradient
        alpha = solve(regression.inverse, covariance.add_diagonal(noise), (targets - mean).unsqueeze(-1))
        return targets - noise * alpha.squeeze(-1)

    def _climb(self, start: Tensor | None) -> tuple[Tensor, _Regression]:
        point, before = _Point(self.mean, torch.zeros_like(self.mean)), torch.inf
        if start is not None and start.shape == point.f.shape:
            with suppress(ValueError, NotPSDError):  # it may be the mode for other targets
                warm = self._steps(start := start.to(point.f), self._regression(start))[1]
                point = warm if self._rises(point, warm) else point
        for _ in range(_MAX_STEPS):
            regression = self._regression(point.f)
            plain, full = self._steps(point.f, regression)
            size = ((full.f - point.f).abs() * (1 / regression.noise + 1 / self.variance).sqrt()).max().item()
            if size < _TOLERANCE or before <= size < torch.finfo(full.f.dtype).eps ** 0.25:  # or only rounding is left
                return full.f, regression
            if not (self._rises(point, full) or self._is_short(point, plain, regression, 1)):
                full = self._shortened(point, plain, regression)
            point, before = full, size
        raise NotPSDError(
            f"The posterior's mode was not found in {_MAX_STEPS} steps, so it has no curvature to approximate it by.\n"
            "Check the scale of the kernel and that the likelihood is smooth. Under Vecchia, take more neighbors."
        )

    @cached_property
    def _dense(self) -> Tensor:
        return self.covariance.to_dense_checked(3, 3)

    def _regression(self, f: Tensor) -> _Regression:
        expansion = self.log_likelihood.expansion(f)
        noise = self.noise(expansion.weights, expansion.gradient)
        if not (noise * expansion.gradient).isfinite().all():
            raise NanError(
                f"The derivatives of {type(self.log_likelihood.likelihood).__name__} or the prior's variances are not "
                "finite.\nCheck the hyperparameters, and that the targets suit the likelihood."
            )
        inverse: Inverse = DensityInverse(self.solver)
        if type(self.solver) is Cholesky:  # the kernel is evaluated once, and a step's solves share one factor
            matrix = self._dense.expand(*noise.shape, -1).clone()
            matrix.diagonal(dim1=-2, dim2=-1).add_(noise)
            inverse = StoredInverse(partial(linalg.solve_factored, linalg.cholesky(matrix)))
        excess = (1 / noise - expansion.curvature).abs() * self.variance
        return _Regression(expansion, noise, inverse, expansion.coupling is None and bool(excess.max() < 1e-7))

    def _fitted(self, regression: _Regression, residual: Tensor) -> _Point:
        """The regression's posterior mean for these targets, under a prior mean of zero."""
        noisy = self.covariance.add_diagonal(regression.noise)
        alpha = solve(regression.inverse, noisy, residual.unsqueeze(-1)).squeeze(-1)
        return _Point(residual - regression.noise * alpha, alpha)

    def _steps(self, f: Tensor, regression: _Regression) -> tuple[_Point, _Point]:
        """The regression's step, and the Newton step, backtracked toward it until the log posterior is no lower."""
        shift, alpha = self._fitted(regression, f + regression.noise * regression.expansion.gradient - self.mean)
        plain = _Point(self.mean + shift, alpha)
        if regression.is_newton:
            return plain, plain
        newton = self._completed(plain, plain.f - f, regression)
        trials = (plain.toward(newton, 0.25**i) for i in range(4))
        return plain, next((trial for trial in trials if self._rises(plain, trial)), plain)

    def _completed(self, point: _Point, moved: Tensor, regression: _Regression) -> _Point:
        """Conjugate gradients on ``K^-1 + H``, preconditioned by ``K^-1 + W``, until the curvature is not positive."""
        times, noise = regression.expansion.times, regression.noise
        residual = moved / noise - times(moved)
        direction = self._fitted(regression, noise * residual)
        first = norm = (residual * direction.f).sum()
        for _ in range(_MAX_SOLVES):
            product = direction.alpha + times(direction.f)
            curvature = (product * direction.f).sum()
            if not (curvature > 0 and norm > 1e-6 * first):
                break
            point = _Point(*(old + norm / curvature * new for old, new in zip(point, direction, strict=True)))
            residual = residual - norm / curvature * product
            solved, before = self._fitted(regression, noise * residual), norm
            norm = (residual * solved.f).sum()
            direction = _Point(*(new + norm / before * old for new, old in zip(solved, direction, strict=True)))
        return point

    def _fit(self, f: Tensor) -> Tensor:
        try:
            return self.log_likelihood(f).sum()
        except ValueError:  # torch's distributions refuse a rate that a long step has made overflow
            return f.new_full((), -torch.inf)

    def _rises(self, point: _Point, other: _Point) -> bool:
        """Whether the log posterior is no lower at the other point, but for rounding."""
        old, new = (self._fit(f) - (alpha * (f - self.mean)).sum() / 2 for f, alpha in (point, other))
        return bool(new >= old - _rounding(old, point.f))

    def _is_short(self, point: _Point, plain: _Point, regression: _Regression, share: float) -> bool:
        """A sufficient test of ascent for this share of a step. It avoids K, which under Vecchia varies with W."""
        step = plain.f - point.f
        old, new = (self._fit(f) for f in (point.f, point.f + share * step))
        least = (step * (regression.expansion.gradient - step / regression.noise)).sum()
        return bool(new - old >= share * least - _rounding(old, step))

    def _shortened(self, point: _Point, plain: _Point, regression: _Regression) -> _Point:
        for share in (0.5**i for i in range(1, _MAX_HALVINGS)):
            trial = point.toward(plain, share)
            if self._rises(point, trial) or self._is_short(point, plain, regression, share):
                return trial
        return point


def _rounding(total: Tensor, terms: Tensor) -> Tensor:
    return 1000 * torch.finfo(total.dtype).eps * (total.abs() + terms.numel())


def _through_fixed_point(stepped: Tensor, f: Tensor, upstream: Tensor) -> Tensor:
    """``(I - J^T)^-1 upstream``, where J is the Jacobian of ``stepped`` in f."""
    from scipy.sparse.linalg import LinearOperator, gmres  # slow to import

    def as_tensor(vector: np.ndarray) -> Tensor:
        return upstream.new_tensor(vector).reshape(f.shape)

    def product(vector: np.ndarray) -> np.ndarray:
        (pulled,) = torch.autograd.grad(stepped, f, as_tensor(vector), retain_graph=True)
        return vector - pulled.flatten().cpu().numpy()

    operator = LinearOperator((f.numel(),) * 2, product, dtype=np.float64)
    flat = upstream.flatten().cpu().double().numpy()
    return as_tensor(gmres(operator, flat, rtol=1e-8, restart=_MAX_SOLVES, maxiter=3)[0])


@keeps_settings
class _FixedPoint(torch.autograd.Function):
    """The ``mode``, whose gradient goes through ``adjoint`` to a step from it."""

    @staticmethod
    def forward(ctx: Any, adjoint: Callable[[Tensor], Tensor], mode: Tensor, stepped: Tensor) -> Tensor:
        ctx.adjoint = adjoint
        return mode.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, Tensor]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "Laplace's approximation has first derivatives in its hyperparameters, and no higher ones.\n"
                "Leave out create_graph=True."
            )
        return None, None, ctx.adjoint(upstream)
