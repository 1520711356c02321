"""What a solver promises."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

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
    """What conditioning on n observations left behind, held as buffers. It never changes."""

    needs_float64 = False
    """Whether float32 would be too inexact, so that the buffers are float64 whatever the model's dtype."""

    traits = Traits()
    """What else the posterior and `covary.freeze` may assume of it. The defaults are always safe."""

    @abstractmethod
    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        """The shift of the mean ``[..., m]`` and the posterior covariance at m test points.

        ``prior`` is their ``[..., m, m]`` covariance and ``cross`` the ``[..., m, n]`` one with the observations.
        The arithmetic must survive capture with m left free.
        """

    def with_observations(self, covariance: Covariance, residual: Tensor) -> "Conditional | None":
        """The conditional for a problem that starts with this one's observations, if that beats starting over."""
        return None

    def for_mean(self) -> "Conditional":
        """A conditional, if any, without what only the covariance needs. Its covariance may be meaningless."""
        return self

    def for_paired(self, prior: Covariance) -> "Conditional":
        """A leaner conditional, if any, for test priors that are the expression ``prior`` over other points."""
        return self


class Solver(ABC):
    """An algorithm for ``residual ~ N(0, covariance)``. It holds options, never data."""

    fit_tolerance = 0.0
    """If its value and gradient are estimates, the gain for each point below which `fit` should not trust them."""

    @abstractmethod
    def log_density(self, covariance: Covariance, residual: Tensor) -> Tensor:
        """The log density ``[...]`` of ``residual [..., n]``, whose batch broadcasts with the covariance's."""

    @abstractmethod
    def condition(self, covariance: Covariance, residual: Tensor) -> Conditional:
        """The conditional given ``residual [..., n]``, differentiable if gradients are enabled."""

    def accepts(self, structure: Structure) -> bool:
        """Whether `choose` may pick it for this covariance. A solver that a model names is used without asking."""
        return True

    def fit_stages(self, count: int) -> "list[Solver]":
        """The solvers with which `fit` converges in turn, on ``count`` points. Rough ones may lead up to this one."""
        return [self]
