"""A log likelihood of fixed targets as a function of the latent values, and its expansion to second order."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary._runtime.checks import observed_targets
from covary._runtime.overrides import is_overridden
from covary.distributions import MultivariateNormal
from covary.errors import ShapeError
from covary.likelihoods.base import Likelihood
from covary.likelihoods.classification import SoftmaxLikelihood
from covary.likelihoods.gaussian import _GaussianLikelihoodBase
from covary.likelihoods.quadrature import _OneDimensionalLikelihood
from covary.likelihoods.targets import filled
from covary.likelihoods.univariate import LaplaceLikelihood, StudentTLikelihood


class Expansion(NamedTuple):
    """The derivatives of ``log p(y | f)`` at some f. Each tensor has the shape of f."""

    gradient: Tensor
    curvature: Tensor
    """The diagonal of H, which is minus the Hessian."""
    precision: Tensor
    """W, the weight of each observation in the approximate posterior."""
    weights: Tensor
    """Its weight in a step toward the mode."""
    coupling: Tensor | None = None
    """p, if H has the entries ``-p_a p_b`` between the classes of a point."""

    def times(self, vector: Tensor) -> Tensor:
        """``H vector``."""
        p = self.coupling
        return self.curvature * vector if p is None else p * (vector - (p * vector).sum(-2, keepdim=True))


class LogLikelihood:
    """``log p(y | f)`` where each target depends on one latent value. f is flat, as the prior's ``loc`` is.

    Args:
        likelihood: p(y | f).
        targets: y, which is checked here.
        prior: The interleaved distribution of f.
    """

    def __init__(self, likelihood: Any, targets: Tensor, prior: MultivariateNormal) -> None:
        self.likelihood, self.prior = likelihood, prior
        self._check_shape(targets)
        self.observed: Tensor | None = likelihood._covary_check_targets(targets, prior)
        if self.observed is not None:
            targets = filled(targets, self.observed, likelihood._covary_typical_target)
        self.targets = targets.clone() if targets.is_inference() else targets

    def _check_shape(self, targets: Tensor) -> None:
        self.prior.problem_for(targets.to(self.prior.loc.dtype), "train_targets")

    def __call__(self, f: Tensor) -> Tensor:
        """Each target's term, in a shape that broadcasts against f. A missing target's is zero."""
        return self._flat(self._log_probs(self.prior.shaped_like_mean(f)))

    def _log_probs(self, points: Tensor) -> Tensor:
        targets = self.targets.to(points.dtype) if self.targets.is_floating_point() else self.targets
        return self.likelihood._covary_log_probs(targets, points.unsqueeze(0))[0][0]

    def _flat(self, terms: Tensor) -> Tensor:
        terms = terms if self.observed is None else torch.where(self.observed, terms, 0)
        return terms.flatten(-len(self.prior.event_shape))

    def count(self) -> Tensor | int:
        """The number of observations, for each member of the batch."""
        if self.observed is None:
            return self.prior.loc.shape[-1]
        return self.observed.flatten(-len(self.prior.event_shape)).sum(-1).clamp_min(1)

    def expansion(self, f: Tensor) -> Expansion:
        """Differentiable in f and the likelihood's parameters, if gradients are enabled."""
        if torch.is_grad_enabled() and not f.requires_grad and (terms := self(f)).requires_grad:
            f = f + 0 * terms  # a new leaf in the graph would look like a parameter that the model does not hold
        with_graph = torch.is_grad_enabled() and f.requires_grad
        with torch.enable_grad():
            f = f if with_graph else f.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self(f).sum(), f, create_graph=True)
            (second,) = torch.autograd.grad(gradient.sum(), f, create_graph=with_graph)
        return Expansion(gradient if with_graph else gradient.detach(), -second, -second, second.abs())


class StudentTLogLikelihood(LogLikelihood):
    """An outlier's curvature is negative, so W is Fisher's information (Hartmann and Vanhatalo 2019).

    Steps take the weights of iteratively reweighted least squares, which never overshoot.
    """

    def expansion(self, f: Tensor) -> Expansion:
        df, noise = self.likelihood.deg_free.to(f.dtype), self.likelihood.noise.to(f.dtype)
        error = self.targets - self.prior.shaped_like_mean(f)
        spread = df * noise + error.square()
        weights = (df + 1) / spread
        information = ((df + 1) / ((df + 3) * noise)).expand_as(weights)
        curvature = weights * (1 - 2 * error.square() / spread)
        return Expansion(*map(self._flat, (weights * error, curvature, information, weights)))


class SoftmaxLogLikelihood(LogLikelihood):
    """For ``f [..., classes, n]``. W is the diagonal of H, under which the classes stay independent."""

    def _check_shape(self, targets: Tensor) -> None:
        classes = self.likelihood.num_classes
        if len(self.prior.event_shape) > 1 or self.prior.batch_shape[-1:] != (classes,):
            raise ShapeError(
                f"With {classes} classes, forward must return a batch of {classes} normals, but its mean has the "
                f"shape {tuple(self.prior.mean.shape)}.\nGive the mean batch_shape=({classes},), and return a "
                "MultivariateNormal. The classes may share one kernel."
            )
        observed_targets(targets, self.prior.loc[..., 0, :], "train_targets")

    def __call__(self, f: Tensor) -> Tensor:
        return self._flat(self._log_probs(f.mT)).unsqueeze(-2)

    def expansion(self, f: Tensor) -> Expansion:
        classes = torch.arange(f.shape[-2], device=f.device).unsqueeze(-1)
        hits, p = (self.targets.unsqueeze(-2) == classes).to(f.dtype), f.softmax(-2)
        if self.observed is not None:
            hits, p = hits * self.observed.unsqueeze(-2), p * self.observed.unsqueeze(-2)
        curvature = p * (1 - p)
        return Expansion(hits - p, curvature, curvature, curvature, p)


def fingerprint(likelihood: Any, targets: Tensor, like: Tensor) -> Tensor:
    """``log p(y | f)`` at some fixed f, which changes if anything does that a user's likelihood reads."""
    if isinstance(likelihood, SoftmaxLikelihood):  # its forward is the built-in one
        return like.new_zeros(1)
    f = torch.linspace(-1, 1, targets.shape[-1], dtype=like.dtype, device=like.device).expand(1, *targets.shape)
    return likelihood._covary_log_probs(filled(targets, ~targets.isnan(), 0), f)[0].flatten()


def log_likelihood_class(likelihood: Likelihood) -> type[LogLikelihood]:
    """The `LogLikelihood` for this likelihood. It raises if Laplace's approximation does not apply."""
    name = type(likelihood).__name__
    if isinstance(likelihood, _GaussianLikelihoodBase):
        raise TypeError(f"{name} needs no approximation. Derive the model from ExactGP.")
    if isinstance(likelihood, LaplaceLikelihood):
        raise TypeError(
            f"{name} has no curvature, which Laplace's approximation is made of.\n"
            "For heavy tails, use StudentTLikelihood."
        )
    if isinstance(likelihood, SoftmaxLikelihood):
        if likelihood.mixing_weights is not None or is_overridden(likelihood, "forward"):
            raise TypeError(
                "Laplace's approximation takes the plain softmax of one latent function for each class.\n"
                "Use SoftmaxLikelihood(num_classes=..., mixing_weights=False), or an ApproximateGP."
            )
        return SoftmaxLogLikelihood
    if isinstance(likelihood, StudentTLikelihood) and not is_overridden(likelihood, "forward"):
        return StudentTLogLikelihood
    if not isinstance(likelihood, _OneDimensionalLikelihood):
        raise TypeError(
            f"Laplace's approximation needs each target to depend on one latent value, which {name} does not promise.\n"
            "If it does, derive it from covary.likelihoods._OneDimensionalLikelihood. If not, use an ApproximateGP."
        )
    return LogLikelihood
