"""The moments of observations under any likelihood, without drawing at random."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, distributions

from covary.distributions.multivariate_normal import MultivariateNormal, Origin
from covary.likelihoods import Likelihood
from covary.likelihoods.conditionals import Categorical, unvalidated
from covary.likelihoods.quadrature import GaussHermiteQuadrature1D

_RULE, _SAMPLES = GaussHermiteQuadrature1D(32), 256


def observed(likelihood: Likelihood, latent: MultivariateNormal, inputs: Sequence[Tensor]) -> Any:
    """The likelihood's own marginal at test points."""
    at_test_points = latent._with(latent.loc, latent._covariance, Origin(at_training_inputs=False))
    return likelihood(at_test_points, *likelihood._beside(inputs))


def observed_moments(
    likelihood: Likelihood, latent: MultivariateNormal, inputs: Sequence[Tensor], variance: bool
) -> tuple[Tensor, ...]:
    """The mean of the observations at test points, and their variance if asked for."""
    with unvalidated():
        if type(likelihood).marginal is not Likelihood.marginal:
            result = _with_moments(observed(likelihood, latent, inputs))
            return (result.mean, result.variance) if variance else (result.mean,)
        average: Callable[[Tensor], Tensor]
        # Quadrature moves all function values together, which is right only if no observation depends on two.
        if likelihood._elementwise or latent.mean.dim() == 1:
            points, average = _RULE._nodes(latent), _RULE._expectation
        else:
            points, average = likelihood._function_samples(latent, [_SAMPLES], fixed=True), likelihood._expectation
        while points.dim() <= likelihood._rank():  # a batch that only the parameters have
            points = points.unsqueeze(1)
        given = _with_moments(likelihood(points, *likelihood._beside(inputs)))
        means = given.mean
        mean = average(means)
        return (mean, average(given.variance + (means - mean).square())) if variance else (mean,)


def _with_moments(given: Any) -> Any:
    """Torch's own distribution over classes has NaN for a mean."""
    return Categorical(logits=given.logits, validate_args=False) if type(given) is distributions.Categorical else given
