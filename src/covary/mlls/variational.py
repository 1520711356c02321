"""Objectives of variational GPs."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from covary._runtime.capture import static_shape
from covary._runtime.checks import DROP_OR_MASK, nan_is_missing, observed_targets, require_finite
from covary._runtime.speculation import with_one_read
from covary.distributions import MultivariateNormal
from covary.kernels.trace_term import TraceTerm
from covary.likelihoods import Likelihood, _GaussianLikelihoodBase
from covary.likelihoods.gaussian import warp_of
from covary.mlls.base import MarginalLogLikelihood, log_priors, sum_per_member
from covary.mlls.precision import with_enough_precision
from covary.models import GP
from covary.models.deep_gps import DeepGP
from covary.models.gplvm import KLGaussianAddedLossTerm
from covary.module.base import require_finite_parameters


def sum_over_tasks(scores: Tensor, latent: MultivariateNormal, target: Tensor) -> Tensor:
    """``[..., n]``, from a likelihood's scores. One that treats each task apart gives them as ``[..., n, t]``."""
    mean = static_shape(latent.mean)
    has_every_axis = scores.dim() >= max(len(mean), getattr(target, "ndim", 0))
    per_task = len(latent.event_shape) == 2 and has_every_axis and static_shape(scores)[-2:] == mean[-2:]
    return scores.sum(-1) if per_task else scores


def _added_loss(term: Any, latent: MultivariateNormal) -> Tensor:
    """A GPLVM's divergence is divided among its outputs. As tasks they have one objective, which gets all of it."""
    shares = isinstance(term, KLGaussianAddedLossTerm) and latent.outputs_per_point == term.data_dim
    return term.loss() * term.data_dim if shares else term.loss()


class _ApproximateMarginalLogLikelihood(MarginalLogLikelihood, ABC):
    """``mean data term - beta KL / N + log priors / N - added terms``, for each member of the batch.

    Args:
        likelihood: p(y | f).
        model: A variational GP.
        num_data: N, the number of training points in all, however few a minibatch holds.
        beta: The weight of the KL divergence.
        combine_terms: False returns the data term, the divergence, the log priors and any added terms apart.
    """

    def __init__(
        self, likelihood: Likelihood, model: GP, num_data: int, beta: float = 1.0, combine_terms: bool = True
    ) -> None:
        super().__init__(likelihood, model)
        if not hasattr(model, "variational_strategy"):
            raise TypeError(
                f"{type(self).__name__} needs a variational GP, and {type(model).__name__} has no "
                "variational_strategy. For an exact GP, use ExactMarginalLogLikelihood."
            )
        if num_data <= 0:
            raise ValueError(f"num_data is the number of training points, so it must be positive, not {num_data}.")
        self.num_data, self.beta, self.combine_terms = num_data, beta, combine_terms

    @abstractmethod
    def _log_likelihood_term(
        self, variational_dist_f: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any
    ) -> Tensor:
        """The data term, summed over the points."""

    def forward(self, variational_dist_f: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any) -> Any:
        """Estimate the objective from a minibatch.

        Args:
            variational_dist_f: The model's output at n training points.
            target: Their targets ``[..., n]``, or ``[..., n, t]``.
            *params: For the likelihood, such as the points if the noise depends on them.
            **kwargs: For the likelihood, such as ``noise=``.

        Returns:
            ``[...]``, one value for each member of the batch. Without ``combine_terms``, a tuple of such terms.
        """
        if not isinstance(variational_dist_f, MultivariateNormal):
            kind = type(variational_dist_f).__name__
            raise TypeError(f"The objective takes the model's MultivariateNormal, not {kind}.")

        def check() -> None:
            if not nan_is_missing():
                require_finite({"targets": target}, DROP_OR_MASK)
            require_finite_parameters(self.likelihood)

        with_one_read(check, variational_dist_f.loc)
        variational_dist_f = with_enough_precision(variational_dist_f, self.model, self.likelihood, params, kwargs)
        data = (
            self._log_likelihood_term(variational_dist_f, target, *params, **kwargs) / variational_dist_f.event_shape[0]
        )
        strategy: Any = self.model.variational_strategy
        # A deep GP's strategy, or a user's, may offer kl_divergence alone.
        kl_reusing = getattr(strategy, "_covary_kl_reusing", lambda _: strategy.kl_divergence())
        divergence = kl_reusing(variational_dist_f) * (self.beta / self.num_data)
        if isinstance(divergence, Tensor) and divergence.dim():  # the model may have made its batch into tasks
            divergence = sum_per_member(divergence, static_shape(divergence), static_shape(data))
        zero = torch.zeros_like(data)
        members = data.new_zeros(()) if isinstance(self.model, DeepGP) else data  # each sample gets all the priors
        log_prior = sum(log_priors(self, members), zero) / self.num_data
        # A trace term belongs to the collapsed bound. Here an InducingPointKernel is simply the prior.
        terms = [term for term in self.model.added_loss_terms() if not isinstance(term, TraceTerm)]
        added = [_added_loss(term, variational_dist_f) for term in terms]
        if self.combine_terms:
            return data - divergence + log_prior - sum(added)
        return (data, divergence, log_prior, sum(added, zero)) if added else (data, divergence, log_prior)


class VariationalELBO(_ApproximateMarginalLogLikelihood):
    r"""The evidence lower bound for each point (Hensman et al. 2015), estimated from a minibatch of n.

    $$\frac1n \sum_i E_{q(f_i)}[\log p(y_i \mid f_i)] - \frac{\beta}{N} \mathrm{KL}(q(u) \,\|\, p(u))
    + \frac1N \log p(\theta)$$

    Added loss terms are subtracted. `ApproximateGP` has an example.

    Args:
        likelihood: p(y | f).
        model: A variational GP.
        num_data: N, the number of training points in all, however few a minibatch holds.
        beta: The weight of the KL divergence.
        combine_terms: False returns the data term, the divergence, the log priors and any added terms apart.
    """

    def _log_likelihood_term(
        self, variational_dist_f: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any
    ) -> Tensor:
        scores = self.likelihood.expected_log_prob(target, variational_dist_f, *params, **kwargs)
        return sum_over_tasks(scores, variational_dist_f, target).sum(-1)


class PredictiveLogLikelihood(_ApproximateMarginalLogLikelihood):
    r"""`VariationalELBO` with the logarithm outside the expectation (Jankowiak et al. 2020).

    $$\frac1n \sum_i \log E_{q(f_i)}[p(y_i \mid f_i)] - \frac{\beta}{N} \mathrm{KL}(q(u) \,\|\, p(u))
    + \frac1N \log p(\theta)$$

    It is no bound on the evidence, and tends to give better predictive variances.

    Args:
        likelihood: p(y | f).
        model: A variational GP.
        num_data: N, the number of training points in all, however few a minibatch holds.
        beta: The weight of the KL divergence.
        combine_terms: False returns the data term, the divergence, the log priors and any added terms apart.
    """

    def _log_likelihood_term(
        self, variational_dist_f: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any
    ) -> Tensor:
        scores = self.likelihood.log_marginal(target, variational_dist_f, *params, **kwargs)
        return sum_over_tasks(scores, variational_dist_f, target).sum(-1)


class GammaRobustVariationalELBO(_ApproximateMarginalLogLikelihood):
    r"""The ELBO with the gamma-divergence's score, on which an outlier has a bounded effect (Knoblauch 2019).

    Each point's data term is the following. As gamma falls to 1 it becomes the ELBO's, plus a constant.

    $$\frac{\gamma}{\gamma - 1} \,
    \frac{E_{q(f)}[p(y \mid f)^{\gamma - 1}]}{\left(\int p(v \mid f)^\gamma dv\right)^{(\gamma - 1) / \gamma}}$$

    Args:
        likelihood: A Gaussian likelihood.
        model: A variational GP.
        gamma: Above 1. The larger it is, the less an outlier counts.
        *args: ``num_data``, ``beta`` and ``combine_terms``, as for `VariationalELBO`.
        **kwargs: The same, by name.
    """

    def __init__(self, likelihood: Likelihood, model: GP, gamma: float = 1.03, *args: Any, **kwargs: Any) -> None:
        if not isinstance(likelihood, _GaussianLikelihoodBase):
            raise RuntimeError(f"This objective needs a Gaussian likelihood, not {type(likelihood).__name__}.")
        if warp_of(likelihood) is not None:
            raise NotImplementedError("This objective has no closed form under a warp. Use VariationalELBO.")
        if not gamma > 1:
            raise ValueError(f"gamma must be above 1, not {gamma}. For gamma = 1, use VariationalELBO.")
        super().__init__(likelihood, model, *args, **kwargs)
        self.gamma = gamma

    def _log_likelihood_term(
        self, variational_dist_f: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any
    ) -> Tensor:
        latent, power, likelihood = variational_dist_f.as_interleaved(), self.gamma - 1, self.likelihood
        assert isinstance(likelihood, _GaussianLikelihoodBase)
        noise = latent.shaped_like_mean(likelihood.noise_covariance_for(latent, *params, **kwargs).diagonal())
        observed = observed_targets(target, latent.mean, "targets")
        error = (target if observed is None else torch.where(observed, target, latent.mean)) - latent.mean
        widened_noise, log_width = noise + power * latent.variance, (2 * math.pi * noise).log()
        log_expected = -0.5 * (power * (log_width + error.square() / widened_noise) + (widened_noise / noise).log())
        log_integral = -0.5 * (power * log_width + math.log(self.gamma))
        score = self.gamma / power * (log_expected - power / self.gamma * log_integral).exp()
        return (score if observed is None else score * observed).flatten(-len(latent.event_shape)).sum(-1)
