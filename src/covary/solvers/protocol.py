"""The two interfaces of this package: a `Solver` is an algorithm, and a `Conditional` is the posterior that it stores.

A new solver needs `Solver.log_density`, `Solver.condition` and `Conditional.predict`. All other members are optional
optimizations, with defaults that are always correct.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from covary.covariance import Covariance
from covary.covariance.structure import Structure


@dataclass(frozen=True)
class Traits:
    """How a `Conditional` may be stored and served.

    Attributes:
        needs_points: Whether `predict` reads ``cross``. If not, the posterior drops the training inputs.
        reads_columns: Whether `predict` takes the observations' features from ``cross``, and not from a copy of its
            own. It must, for a model in which the test points change those features.
        quick_in_a_graph: Whether `predict` costs no more in a captured graph than it does eagerly.
        sketchable: Whether ``freeze(rank=)`` may replace its variance by a low-rank bound. That takes O(n^2) time, so
            it is pointless where the variance is stored in O(n) numbers already.
        default_rank: If no graph can hold its variance, the ``rank=`` that `covary.freeze` uses unless given another.
    """

    needs_points: bool = True
    reads_columns: bool = True
    quick_in_a_graph: bool = True
    sketchable: bool = True
    default_rank: int | None = None


class Conditional(torch.nn.Module, ABC):
    r"""The posterior's stored state, such as $\alpha = K^{-1} r$. It is immutable.

    Keep every tensor as a buffer, so that it moves, casts and exports with the model.
    """

    needs_float64 = False
    """Whether float32 would be too inexact, so that the buffers are float64 whatever the model's dtype."""

    traits = Traits()
    """What else the posterior and `covary.freeze` may assume of it. The defaults are always safe."""

    @abstractmethod
    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        r"""The posterior at m test points.

        $$\Delta\mu = K_{*n} K^{-1} r, \qquad \Sigma = K_{**} - K_{*n} K^{-1} K_{n*}$$

        This is the only method that goes into an exported graph, so it must be traceable for any m.

        Args:
            prior: $K_{**}$, the lazy ``[..., m, m]`` prior covariance of the test points.
            cross: $K_{*n}$, their lazy ``[..., m, n]`` covariance with the observations.

        Returns:
            The shift ``[..., m]`` to add to the prior mean, and the lazy ``[..., m, m]`` posterior covariance.
        """

    def with_observations(self, covariance: Covariance, residual: Tensor) -> "Conditional | None":
        """Add k observations, if an update is cheaper than conditioning again.

        Args:
            covariance: ``[..., n + k, n + k]``, noise included. This conditional's observations come first.
            residual: ``[..., n + k]``.

        Returns:
            The new conditional, or None to have the solver start over.
        """
        return None

    def for_mean(self) -> "Conditional":
        """A conditional that gives the same mean, and may store less. Its covariance may be meaningless."""
        return self

    def for_paired(self, prior: Covariance) -> "Conditional":
        """Specialize, once it is known that every test prior will be the same expression as the training prior.

        A low-rank posterior can then keep weights over features, and drop the training points.

        Args:
            prior: The ``[..., n, n]`` training covariance, without noise.

        Returns:
            A conditional that predicts the same, and may store less.
        """
        return self


class Tangents(NamedTuple):
    """The derivatives of a residual and of a covariance's tensors along k directions. None stands for zero."""

    residual: Tensor | None
    """``[k, n]``."""
    covariance: list[Tensor | None]
    """``[k, *tensor.shape]`` for each of ``covariance.tensors()``."""
    directions: int
    """k."""


class Score(NamedTuple):
    """A log density ``[]``, and along k directions its gradient ``[k]`` and information ``[k, k]``."""

    value: Tensor
    gradient: Tensor
    information: Tensor


class Solver(ABC):
    r"""An algorithm for $r \sim N(0, K)$. It holds options, never data. A model takes one as ``solver=``.

    Examples:
        >>> class Direct(Solver):
        ...     def log_density(self, covariance, residual):
        ...         matrix, zero = covariance.to_dense(), torch.zeros_like(residual)
        ...         return torch.distributions.MultivariateNormal(zero, matrix).log_prob(residual)
        ...
        ...     def condition(self, covariance, residual):
        ...         return covary.solvers.Cholesky().condition(covariance, residual)
        >>> import covary
        >>> covariance = covary.kernels.RBFKernel()(torch.rand(5, 2)).add_jitter(0.1)
        >>> Direct().log_density(covariance, torch.randn(5)).shape
        torch.Size([])
    """

    fit_tolerance = 0.0
    """For a solver that only estimates: the gain in log density per point below which `covary.fit` stops."""

    @abstractmethod
    def log_density(self, covariance: Covariance, residual: Tensor) -> Tensor:
        r"""The differentiable log marginal likelihood.

        $$\log N(r \mid 0, K) = -\tfrac12 \left(r^T K^{-1} r + \log|K| + n \log 2\pi\right)$$

        Args:
            covariance: K, a lazy ``[..., n, n]`` matrix that includes the noise.
            residual: r, the targets minus the prior mean, ``[..., n]``. The two batch shapes broadcast.

        Returns:
            ``[...]``, not divided by n.
        """

    @abstractmethod
    def condition(self, covariance: Covariance, residual: Tensor) -> Conditional:
        """Do all the work of prediction that does not depend on the test points.

        Args:
            covariance: K, a lazy ``[..., n, n]`` matrix that includes the noise.
            residual: The targets minus the prior mean, ``[..., n]``.

        Returns:
            The posterior's stored state. It must be differentiable if gradients are enabled.
        """

    def score(self, covariance: Covariance, residual: Tensor, tangents: Tangents) -> Score | None:
        r"""The log density with its gradient and information, from which `covary.fit` takes Newton steps.

        Fisher's information will do, and so will the average information, with $u_i = \partial_i K \, K^{-1} r$:

        $$I_{ij} = \tfrac12 u_i^T K^{-1} u_j + \partial_i r^T K^{-1} \partial_j r$$

        Args:
            covariance: K, a lazy float64 ``[n, n]`` matrix that includes the noise.
            residual: r, ``[n]``.
            tangents: Their derivatives, which may be broadcast views. The points have none.

        Returns:
            All three, not divided by n and without a graph. None if the solver has no quick way to them.
        """
        return None

    def accepts(self, structure: Structure) -> bool:
        """Whether the automatic choice may pick this solver. One that a model names is used without asking.

        Args:
            structure: The forms that the covariance has, such as low rank or Kronecker.
        """
        return True

    def fit_stages(self, count: int) -> "list[Solver]":
        """The solvers under which `covary.fit` converges in turn. Cheap approximations may lead up to this one.

        Args:
            count: The number of training points.
        """
        return [self]
