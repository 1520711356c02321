"""The objective of a `LaplaceGP`."""

from typing import Any

from torch import Tensor

from covary._runtime.tensors import cast, widest_dtype
from covary.distributions import MultivariateNormal
from covary.likelihoods import Likelihood
from covary.likelihoods.expansion import log_likelihood_class
from covary.mlls.base import MarginalLogLikelihood, log_priors
from covary.mlls.exact import ExactMarginalLogLikelihood
from covary.models import GP, ExactGP, LaplaceGP
from covary.posterior.laplace import Laplace


class LaplaceMarginalLogLikelihood(MarginalLogLikelihood):
    r"""Laplace's approximation to the log evidence for each observation, with the log priors added.

    $$\frac1n \left(\log p(y \mid \hat f) - \tfrac12 (\hat f - m)^T K^{-1} (\hat f - m) - \tfrac12 \log |I + K W|
    + \text{added terms} + \log p(\theta)\right)$$

    Its gradient includes the dependence of the mode $\hat f$ on the hyperparameters. Each search for the mode starts
    from the last one's result, unless the posterior may have several.

    Args:
        likelihood: p(y | f), as for a `LaplaceGP`.
        model: The GP, whose priors are counted.
    """

    def __init__(self, likelihood: Likelihood, model: GP) -> None:
        log_likelihood_class(likelihood)
        super().__init__(likelihood, model)
        self._covary_start: Tensor | None = None

    def forward(self, function_dist: MultivariateNormal, target: Tensor) -> Tensor:
        """Evaluate the objective.

        Args:
            function_dist: The model's output at the training inputs, in training mode.
            target: ``[..., n]``, or ``[..., n, t]``.

        Returns:
            ``[...]``, one value for each member of the batch. A softmax's classes make one member.
        """
        if not isinstance(function_dist, MultivariateNormal):
            raise TypeError(f"The objective takes the model's MultivariateNormal, not {type(function_dist).__name__}.")
        prior = function_dist.as_interleaved()
        found = Laplace(prior, self.likelihood, target, prior.origin.solver, self._covary_start)
        if self._covary_start is not None and not found.is_concave:  # a prediction's search starts from the prior mean
            found = Laplace(prior, self.likelihood, target, prior.origin.solver)
        self._covary_start = found.mode.detach() if found.is_concave else None
        total = sum((term.loss() for term in list(self.model.added_loss_terms())), found.log_evidence())
        total = sum(log_priors(self, total), total) / found.log_likelihood.count()
        return cast(total, widest_dtype(prior.loc.dtype, target.dtype))


def evidence_of(model: ExactGP) -> MarginalLogLikelihood:
    """The default objective of a model that holds its data."""
    kind: Any = LaplaceMarginalLogLikelihood if isinstance(model, LaplaceGP) else ExactMarginalLogLikelihood
    return kind(model.likelihood, model)
