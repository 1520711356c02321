"""Laplace's approximation: the Gaussian regression whose posterior has the true one's mode and curvature."""

import math
from functools import cached_property

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.capture import needs_plain_autograd
from covary._runtime.tensors import identity_like, to_float64_if_supported
from covary.distributions import MultivariateNormal
from covary.likelihoods import Likelihood
from covary.likelihoods.expansion import log_likelihood_class
from covary.posterior.mode import ModeSearch
from covary.solvers import Cholesky, Solver

_SOFTMAX_COPIES = 5, 12  # peak memory, in dense covariances of all the classes, without and with gradients


class Laplace:
    """The approximation for one prior and its targets. Its tensors are float64, and flat as the prior's ``loc`` is.

    Args:
        prior: The interleaved distribution of f at the training inputs.
        likelihood: p(y | f).
        targets: y.
        solver: The one that the model names, if any.
        start: A guess at the mode.

    Attributes:
        mode: The most probable f.
        noise: ``1 / W``, the variances of the pseudo-observations.
        targets: Their values, ``mode + gradient / W``.
    """

    def __init__(
        self,
        prior: MultivariateNormal,
        likelihood: Likelihood,
        targets: Tensor,
        solver: Solver | None,
        start: Tensor | None = None,
    ) -> None:
        if needs_plain_autograd():
            raise NotImplementedError(
                "Laplace's approximation searches for a mode, which no graph or torch.func transform can follow.\n"
                "Train it eagerly, and capture covary.freeze(model)."
            )
        self.solver, with_grad = solver, torch.is_grad_enabled()
        # The likelihood's derivatives come from autograd, which inference mode and its tensors would stop.
        with torch.inference_mode(False), torch.set_grad_enabled(with_grad):
            self.log_likelihood = log_likelihood_class(likelihood)(likelihood, targets, prior)
            mean = to_float64_if_supported(prior.loc).clone()
            covariance = prior.lazy_covariance.to(mean.dtype)
            covariance = covariance.clone() if any(map(Tensor.is_inference, covariance.tensors())) else covariance
            self.search = ModeSearch(self.log_likelihood, mean, covariance, solver)
            self.mode = self.search.run(start)
            self.expansion = self.log_likelihood.expansion(self.mode)
        self.noise = self.search.noise(self.expansion.precision, self.expansion.gradient)
        self.targets = self.mode + self.noise * self.expansion.gradient

    @cached_property
    def is_concave(self) -> bool:
        """Whether no observation's curvature is negative. Otherwise the mode may depend on the start."""
        return bool((self.expansion.curvature * self.search.variance > -1e-6).all())

    def log_evidence(self) -> Tensor:
        """``log p(y | mode) - (mode - m)^T K^-1 (mode - m) / 2 - log |I + K W| / 2``, for each member of the batch."""
        search, gradient, has_classes = self.search, self.expansion.gradient, self.expansion.coupling is not None
        fit = self.log_likelihood(self.mode).sum(-1)
        if has_classes and isinstance(self.solver, Cholesky | None):
            penalty = (gradient * (self.mode - search.mean)).sum((-2, -1))
            return fit.squeeze(-1) - (penalty + self._softmax_logdet()) / 2
        # The evidence of the pseudo-observations, over their likelihood at the mode.
        rest = search.solver.log_density(search.covariance.add_diagonal(self.noise), self.targets - search.mean)
        rest = rest + (self.noise * gradient.square() + torch.log(2 * math.pi * self.noise)).sum(-1) / 2
        return fit.squeeze(-1) + rest.sum(-1) if has_classes else fit + rest

    def _softmax_logdet(self) -> Tensor:
        """``log |I + K H|`` with the whole Hessian, from a factor for each class (Rasmussen and Williams 2006, 3.5)."""
        root, observed = (self.mode.log_softmax(-2) / 2).exp(), self.log_likelihood.observed
        missing = torch.zeros_like(root[..., 0, :]) if observed is None else (~observed).to(root.dtype)
        root = root * (1 - missing).unsqueeze(-2)
        outer = root.unsqueeze(-1) * root.unsqueeze(-2)
        matrix = self.search.covariance.expand(*outer.shape).to_dense_checked(*_SOFTMAX_COPIES)
        each = linalg.cholesky(outer * matrix + identity_like(matrix))
        joint = linalg.cholesky((outer * torch.cholesky_inverse(each)).sum(-3) + missing.diag_embed())
        return 2 * (
            each.diagonal(dim1=-2, dim2=-1).log().sum((-2, -1)) + joint.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        )
