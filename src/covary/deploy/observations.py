"""The moments of observations under any likelihood, without random sampling.

With q(f) the latent prediction, E[y] = E_q[E[y | f]] and Var[y] = E_q[Var[y | f] + (E[y | f] - E[y])^2]. The outer
expectation is by Gauss-Hermite quadrature, or else over fixed draws.
"""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, distributions

from covary._runtime.capture import static_shape
from covary._runtime.overrides import is_overridden
from covary._runtime.patches import rebind_modules
from covary._runtime.registries import own_modules
from covary.distributions.multivariate_normal import MultivariateNormal, Origin
from covary.distributions.warped import Warped
from covary.likelihoods import Likelihood, LikelihoodList, _GaussianLikelihoodBase
from covary.likelihoods.conditionals import Categorical
from covary.likelihoods.gaussian import warp_of
from covary.likelihoods.quadrature import GaussHermiteQuadrature1D, quadrature_nodes, weighted_sum
from covary.models.deep_gps import DeepLikelihood
from covary.warps import Warp

_RULE, _SAMPLES = GaussHermiteQuadrature1D(32), 256


def innermost(likelihood: Any) -> Any:
    """The likelihood inside any `DeepLikelihood` wrappers, which predict as it does."""
    return innermost(likelihood.base_likelihood) if isinstance(likelihood, DeepLikelihood) else likelihood


def is_gaussian(likelihood: Likelihood | None) -> bool:
    """Whether observations are normal, as they also are without a likelihood."""
    if isinstance(likelihood, LikelihoodList):
        return all(map(is_gaussian, likelihood.likelihoods))  # type: ignore[arg-type]
    return isinstance(innermost(likelihood), _GaussianLikelihoodBase | None) and not warp_of(innermost(likelihood))


def has_normal_noise(likelihood: Likelihood | None) -> bool:
    """Whether observations are normal, at least after a warp."""
    if isinstance(likelihood, LikelihoodList):
        return all(map(has_normal_noise, likelihood.likelihoods))  # type: ignore[arg-type]
    return isinstance(innermost(likelihood), _GaussianLikelihoodBase | WarpOnly | None)


class WarpOnly(Likelihood):
    """Stands in for a warped likelihood that knows no noise at the test points."""

    def __init__(self, warp: Warp) -> None:
        super().__init__()
        self.warp = warp

    def marginal(self, function_dist: MultivariateNormal, *args: Any, **kwargs: Any) -> Warped:
        return Warped(function_dist, self.warp)


class Nodes:
    """Replaces a likelihood's random samples of f by quadrature nodes or fixed draws, along a first dimension."""

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood = likelihood
        self.samples = _SAMPLES
        """How many fixed draws are taken where quadrature does not apply."""

    def __call__(self, latent: MultivariateNormal, leading: Sequence[int] | None, fixed: bool) -> Tensor:
        if self._by_quadrature(latent):
            points = quadrature_nodes(_RULE, latent)
        else:
            points = type(self.likelihood)._covary_function_samples(self.likelihood, latent, [self.samples], fixed=True)
        while points.dim() <= self.likelihood._covary_parameter_ndim():  # a batch that only the parameters have
            points = points.unsqueeze(1)
        return points

    def average(self, values: Tensor, latent: MultivariateNormal) -> Tensor:
        """The expectation ``[...]`` under ``latent`` of ``values [nodes, ...]``."""
        return weighted_sum(_RULE, values) if self._by_quadrature(latent) else values.mean(0)

    def are_unaveraged(self, mean: Tensor, latent: MultivariateNormal) -> bool:
        """Whether that mean has an entry for each node. A ``marginal`` of the user's may have averaged them itself."""
        if not is_overridden(self.likelihood, "marginal"):
            return True
        found, own = static_shape(mean), static_shape(latent.mean)
        leading = [sum(1 for _ in takewhile(partial(has_size, size=self.samples), shape)) for shape in (found, own)]
        return leading[0] > leading[1]

    def _by_quadrature(self, latent: MultivariateNormal) -> bool:
        # The user's own code knows nothing of weights.
        if any(is_overridden(self.likelihood, name) for name in ("marginal", "_draw_likelihood_samples")):
            return False
        # Quadrature moves all function values together, which is right only if no observation depends on two.
        return self.likelihood._covary_elementwise or latent.mean.dim() == 1


def has_size(found: int, size: int) -> bool:
    """``found == size``, but False for a symbolic size, which a comparison would fix in the graph."""
    return isinstance(found, int) and found == size


def with_nodes(likelihood: Any) -> Any:
    """The likelihood, or if its marginal may be sampled, a shallow copy that uses `Nodes` for its samples."""
    if is_gaussian(likelihood):
        return likelihood
    sampled = type(likelihood).marginal is Likelihood.marginal or is_overridden(likelihood, "marginal")
    if not (sampled or isinstance(likelihood, DeepLikelihood)):
        return likelihood
    twin = object.__new__(type(likelihood))
    for name, value in vars(likelihood).items():
        is_patch = callable(value) and hasattr(type(twin), name)
        vars(twin)[name] = (
            rebind_modules(value, lambda part: twin if part is likelihood else part) if is_patch else value
        )
    vars(twin)["_modules"] = dict(own_modules(likelihood))  # so that the twin may have other children
    if isinstance(twin, LikelihoodList):
        twin.likelihoods = torch.nn.ModuleList(map(with_nodes, twin.likelihoods))
    elif isinstance(twin, DeepLikelihood):
        twin.base_likelihood = with_nodes(twin.base_likelihood)
    else:
        twin._covary_function_samples = Nodes(likelihood)
    return twin


def nodes_of(likelihood: torch.nn.Module | None) -> Nodes | None:
    """The `Nodes` that `with_nodes` gave the likelihood, if any."""
    found = getattr(innermost(likelihood), "_covary_function_samples", None)
    return found if isinstance(found, Nodes) else None


def at_test_points(latent: MultivariateNormal) -> MultivariateNormal:
    """The same distribution, marked so that no likelihood adds the known noise of the training points."""
    return latent.with_moments(latent.loc, latent.lazy_covariance, Origin(at_training_inputs=False))


def with_moments(given: Any) -> Any:
    """A distribution whose mean and variance can be read. Torch's own ``Categorical`` gives NaN for them."""
    return Categorical(logits=given.logits, validate_args=False) if type(given) is distributions.Categorical else given


def observed_moments(
    likelihood: Likelihood | None, given: Any, latent: MultivariateNormal, variance: bool
) -> tuple[Tensor, ...]:
    """The mean, and the variance if asked for, from what the likelihood has ``given`` for ``latent``."""
    given, nodes = with_moments(given), nodes_of(likelihood)
    if nodes is None or not nodes.are_unaveraged(given.mean, latent):
        return (given.mean, given.variance) if variance else (given.mean,)
    means = given.mean
    mean = nodes.average(means, latent)
    return (mean, nodes.average(given.variance + (means - mean).square(), latent)) if variance else (mean,)
