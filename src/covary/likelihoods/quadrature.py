"""Gauss-Hermite quadrature, and the likelihoods that it can integrate."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from covary import settings
from covary._runtime.overrides import has_custom_call, refuse_uncalled
from covary._runtime.tensors import constant_like
from covary.likelihoods.base import Likelihood
from covary.likelihoods.pyro_sites import particles
from covary.module import Module

# The smallest weights of a longer rule are beyond float64.
_MAX_LOCS = 360


@cache
def _rule(count: int) -> tuple[list[float], list[float]]:
    """The nodes and log weights for an expectation under a standard normal."""
    nodes, weights = np.polynomial.hermite.hermgauss(count)
    return (math.sqrt(2) * nodes).tolist(), np.log(weights / math.sqrt(math.pi)).tolist()


class GaussHermiteQuadrature1D(Module):
    """``E[g(f)] ≈ sum_i w_i g(mean + sqrt(2 variance) x_i) / sqrt(pi)`` for a one-dimensional normal f.

    It is exact for polynomials of degree below ``2 * num_locs``.

    Args:
        num_locs: The number of nodes. By default, `settings.num_gauss_hermite_locs` at construction.
    """

    def __init__(self, num_locs: int | None = None) -> None:
        super().__init__()
        self.num_locs = settings.num_gauss_hermite_locs.value() if num_locs is None else num_locs
        if not 1 <= self.num_locs <= _MAX_LOCS:
            raise ValueError(f"Quadrature takes from 1 to {_MAX_LOCS} locations, not {self.num_locs}.")

    @property
    def locations(self) -> Tensor:
        """The nodes ``x [num_locs]`` for the weight function ``exp(-x^2)``."""
        return torch.tensor(_rule(self.num_locs)[0]) / math.sqrt(2)

    @property
    def weights(self) -> Tensor:
        """The weights ``w [num_locs]``."""
        return torch.tensor(_rule(self.num_locs)[1]).exp() * math.sqrt(math.pi)

    def forward(self, func: Callable[[Tensor], Tensor], gaussian_dists: Distribution) -> Tensor:
        """``E[func(f)]`` under each marginal, as ``[..., n]``.

        Args:
            func: From the nodes ``[num_locs, ..., n]`` to values of the same shape.
            gaussian_dists: Normals whose ``mean`` and ``variance`` are ``[..., n]``.
        """
        return weighted_sum(self, func(quadrature_nodes(self, gaussian_dists)))


def _leading(numbers: list[float], like: Tensor, rank: int) -> Tensor:
    return constant_like(numbers, like).reshape(-1, *[1] * (rank - 1))


class _OneDimensionalLikelihood(Likelihood):
    """The base of likelihoods under which each observation depends on one function value.

    A subclass defines ``forward``, and declares any hyperparameters with `covary.Constrained`. Its expectations come
    from the Gauss-Hermite rule ``quadrature``, and so carry no sampling noise.

    Examples:
        >>> import torch
        >>> from covary.distributions import MultivariateNormal
        >>> from covary.likelihoods import _OneDimensionalLikelihood
        >>> class WaitingTime(_OneDimensionalLikelihood):
        ...     def forward(self, function_samples):
        ...         return torch.distributions.Exponential(rate=torch.exp(-function_samples))
        >>> latent = MultivariateNormal(torch.zeros(1), torch.eye(1))
        >>> round(WaitingTime().expected_log_prob(torch.ones(1), latent).item(), 3)  # -exp(1 / 2)
        -1.649
    """

    _covary_elementwise = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.quadrature = GaussHermiteQuadrature1D()

    def _covary_integrate(
        self, targets: Tensor, function_dist: Distribution, args: Sequence[Any], kwargs: dict[str, Any], marginal: bool
    ) -> tuple[Tensor, int]:
        if not has_custom_call(self.quadrature):
            points = quadrature_nodes(self.quadrature, function_dist)
            with particles(self, points, function_dist):
                log_probs, event_rank = self._covary_log_probs(targets, points, *args, **kwargs)
            return (_log_weighted_sum if marginal else weighted_sum)(self.quadrature, log_probs), event_rank

        # The user's own rule sums values, so it cannot work with logarithms as the built-in one does.
        def integrand(points: Tensor) -> Tensor:
            log_probs, _ = self._covary_log_probs(targets, points, *args, **kwargs)
            return log_probs.exp() if marginal else log_probs

        integral = self.quadrature(integrand, function_dist)
        return integral.log() if marginal else integral, 0


def quadrature_nodes(rule: GaussHermiteQuadrature1D, normals: Distribution) -> Tensor:
    """The function values ``[num_locs, ..., n]`` at which the rule evaluates an integrand."""
    refuse_uncalled(rule, "For other nodes and weights, override forward(func, normals).")
    stddev = normals.variance.sqrt()
    return normals.mean + stddev * _leading(_rule(rule.num_locs)[0], stddev, stddev.dim() + 1)


def _log_weights(rule: GaussHermiteQuadrature1D, at_nodes: Tensor) -> Tensor:
    return _leading(_rule(rule.num_locs)[1], at_nodes, at_nodes.dim())


def weighted_sum(rule: GaussHermiteQuadrature1D, at_nodes: Tensor) -> Tensor:
    """The expectation ``[..., n]``, from the integrand at `quadrature_nodes`."""
    return (at_nodes * _log_weights(rule, at_nodes).exp()).sum(0)


def _log_weighted_sum(rule: GaussHermiteQuadrature1D, logs_at_nodes: Tensor) -> Tensor:
    return (logs_at_nodes + _log_weights(rule, logs_at_nodes)).logsumexp(0)
