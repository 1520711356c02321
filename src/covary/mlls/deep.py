"""Objectives of deep GPs, whose output has samples or quadrature sites on its first dimension."""

from typing import Any

from torch import Tensor

from covary.distributions import MultivariateNormal
from covary.likelihoods import Likelihood
from covary.mlls.variational import _ApproximateMarginalLogLikelihood, sum_over_tasks
from covary.models.deep_gps.dspp import DSPP, align_sites


class DeepApproximateMLL(_ApproximateMarginalLogLikelihood):
    """A variational objective, averaged over a deep GP's samples.

    Args:
        base_mll: The objective of one sample, such as a `VariationalELBO` of the `DeepGP`.
    """

    def __init__(self, base_mll: _ApproximateMarginalLogLikelihood) -> None:
        if not isinstance(base_mll, _ApproximateMarginalLogLikelihood):
            raise TypeError(
                f"base_mll must be a variational objective, such as an ELBO, not {type(base_mll).__name__}."
            )
        super().__init__(base_mll.likelihood, base_mll.model, base_mll.num_data, base_mll.beta, base_mll.combine_terms)
        self.base_mll = base_mll

    def _log_likelihood_term(
        self, variational_dist_f: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any
    ) -> Tensor:
        return self.base_mll._log_likelihood_term(variational_dist_f, target, *params, **kwargs).mean(0)

    def forward(self, variational_dist_f: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any) -> Any:
        result = self.base_mll(variational_dist_f, target, *params, **kwargs)
        return result.mean(0) if isinstance(result, Tensor) else tuple(term.mean(0) for term in result)


class DeepPredictiveLogLikelihood(_ApproximateMarginalLogLikelihood):
    r"""A DSPP's objective. Its data term is the log density of the mixture that the model predicts.

    $$\frac1n \sum_i \log \sum_s \omega_s \, E_{q_s(f_i)}[p(y_i \mid f_i)] - \frac{\beta}{N} \mathrm{KL}$$

    Args:
        likelihood: p(y | f).
        model: The DSPP. The divergence is the sum over its layers.
        num_data: N, the number of training points in all, however few a minibatch holds.
        beta: The weight of the KL divergence.
        combine_terms: False returns the data term, the divergence, the log priors and any added terms apart.
    """

    model: DSPP

    def __init__(
        self, likelihood: Likelihood, model: DSPP, num_data: int, beta: float = 1.0, combine_terms: bool = True
    ) -> None:
        if not isinstance(model, DSPP):
            raise ValueError(
                f"DeepPredictiveLogLikelihood needs a DSPP, and {type(model).__name__} is none. For a deep GP, use "
                "DeepApproximateMLL(PredictiveLogLikelihood(...))."
            )
        super().__init__(likelihood, model, num_data, beta, combine_terms)

    def _log_likelihood_term(
        self, variational_dist_f: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any
    ) -> Tensor:
        scores = self.likelihood.log_marginal(target, variational_dist_f, *params, **kwargs)
        scores = sum_over_tasks(scores, variational_dist_f, target)
        return (align_sites(self.model.quad_weights.unsqueeze(-1), scores) + scores).logsumexp(0).sum(-1)
