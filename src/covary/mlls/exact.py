"""Objectives of exact GPs."""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from covary import linalg, settings
from covary._runtime.capture import capturing, unwrapped
from covary._runtime.checks import Check, deferring_checks, run_checks
from covary._runtime.tensors import promoted, to_float64, widest_dtype
from covary.covariance import Covariance
from covary.distributions import MultivariateNormal
from covary.errors import NotPSDError
from covary.kernels.trace_term import bind_trace_terms
from covary.likelihoods import _GaussianLikelihoodBase
from covary.mlls.base import MarginalLogLikelihood, log_priors
from covary.models import GP, ExactGP
from covary.module import AddedLossTerm
from covary.solvers.problem import Problem
from covary.solvers.rounding import entry_errors, in_float64


class ExactMarginalLogLikelihood(MarginalLogLikelihood):
    r"""The log evidence for each observation, with the log priors added.

    $$\frac1n \left(\log N(y \mid m, K + \Sigma) + \text{added terms} + \log p(\theta)\right)$$

    n counts each observed task of each point. SGPR's trace term is one of the added terms.

    Args:
        likelihood: The Gaussian noise, of covariance $\Sigma$.
        model: The GP, whose priors are counted.

    Examples:
        >>> from covary.models import SaasGP
        >>> x = torch.linspace(0, 1, 20).unsqueeze(-1)
        >>> y = torch.sin(6 * x[:, 0])
        >>> model = SaasGP(x, y)
        >>> objective = ExactMarginalLogLikelihood(model.likelihood, model)
        >>> loss = -objective(model(x), y)
        >>> loss.shape  # the model's batch shape
        torch.Size([])
    """

    def __init__(self, likelihood: _GaussianLikelihoodBase, model: GP) -> None:
        if not isinstance(likelihood, _GaussianLikelihoodBase):
            raise RuntimeError(
                f"An exact objective needs a Gaussian likelihood, not {type(likelihood).__name__}.\n"
                "For a LaplaceGP, use LaplaceMarginalLogLikelihood."
            )
        super().__init__(likelihood, model)

    def forward(self, function_dist: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any) -> Tensor:
        """Evaluate the objective.

        Args:
            function_dist: The model's output at the training inputs, in training mode.
            target: ``[..., n]``, or ``[..., n, t]``.
            *params: For the likelihood and the added terms, such as the inputs if the noise depends on them.
            **kwargs: For the likelihood, such as ``noise=``.

        Returns:
            ``[...]``, one value for each member of the batch.
        """
        if not isinstance(function_dist, MultivariateNormal):
            raise TypeError(f"The objective takes the model's MultivariateNormal, not {type(function_dist).__name__}.")
        checks: list[Check] = []
        latent = function_dist.as_interleaved()
        with deferring_checks(checks, latent.loc):
            problem = self.likelihood(latent, *params, **kwargs).problem_for(target, "train_targets")
        evidence = self._covary_data_term(problem, checks)
        bind_trace_terms(self.model, latent, self.likelihood, problem.observed, evidence.dtype, kwargs)
        return self._add_other_terms(evidence, params) / problem.count()

    def _add_other_terms(self, total: Tensor, params: Any) -> Tensor:
        """Add the modules' own terms, and for each member of the batch the log density of its priors."""
        for term in list(self.model.added_loss_terms()):  # a list, since a term may call kernels that replace terms
            total = total + term.loss(*params)
        return sum(log_priors(self, total), total)

    def _covary_data_term(self, problem: Problem, deferred_checks: list[Check]) -> Tensor:
        return problem.log_density(deferred_checks)


class LeaveOneOutPseudoLikelihood(ExactMarginalLogLikelihood):
    r"""The exact objective with leave-one-out densities for the evidence (Rasmussen and Williams 2006, 5.4.2).

    With $P = (K + \Sigma)^{-1}$ and $\alpha = P (y - m)$:

    $$\sum_i \log p(y_i \mid y_{-i})
    = \frac12 \sum_i \left(\log \frac{P_{ii}}{2 \pi} - \frac{\alpha_i^2}{P_{ii}}\right)$$

    It always inverts the dense matrix.

    Args:
        likelihood: The Gaussian noise.
        model: The GP, whose priors are counted.
    """

    def _covary_data_term(self, problem: Problem, deferred_checks: list[Check]) -> Tensor:
        run_checks(deferred_checks)
        covariance, residual = problem.covariance, problem.residual
        dtype = widest_dtype(covariance.dtype, residual.dtype)
        if dtype == torch.float32 and not capturing():
            with suppress(NotPSDError), settings.cholesky_max_tries(0):
                total, sensitivity = _leave_one_out(covariance, residual)
                if any(unwrapped(linalg.float32_suffices(e * sensitivity)).all() for e in entry_errors(covariance)):
                    return problem.with_jacobian(total)
        wide = to_float64(residual)
        return problem.with_jacobian(
            _leave_one_out(in_float64(covariance, wide), wide)[0].to(dtype).to(residual.device)
        )


def _leave_one_out(covariance: Covariance, residual: Tensor) -> tuple[Tensor, Tensor]:
    """The pseudo-likelihood, and each point's sensitivity to rounding."""
    matrix, residual = promoted(covariance.to_dense_checked(*linalg.FACTOR_COPIES), residual)
    precision = linalg.inverse(matrix)
    alpha, precisions = (precision @ residual.unsqueeze(-1)).squeeze(-1), precision.diagonal(dim1=-2, dim2=-1)
    terms = torch.log(precisions / (2 * math.pi)) - alpha.square() / precisions
    return 0.5 * terms.sum(-1), matrix.diagonal(dim1=-2, dim2=-1) * (precisions + alpha.square())


class NoiseModelAddedLossTerm(AddedLossTerm):
    """The objective of the exact GP inside a `HeteroskedasticNoise`, on that GP's own data.

    Args:
        noise_model: That GP.
    """

    def __init__(self, noise_model: ExactGP) -> None:
        self.noise_mll = ExactMarginalLogLikelihood(noise_model.likelihood, noise_model)

    def loss(self, *params: Any) -> Tensor:
        model: Any = self.noise_mll.model
        return self.noise_mll(model(*model.train_inputs), model.train_targets, model.train_inputs)
