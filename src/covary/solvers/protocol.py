"""What a solver promises."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from covary.covariance import Covariance
from covary.covariance.structure import Structure


class Conditional(torch.nn.Module, ABC):
    """What conditioning on n observations left behind, held as buffers. It never changes."""

    needs_float64 = False
    """Whether float32 would be too inexact, so that the buffers are float64 whatever the model's dtype."""

    needs_points = True
    """Whether `predict` reads ``cross``. If not, the posterior forgets the training inputs."""

    reads_columns = True
    """Whether `predict` takes the observations' features from ``cross``, as it must where test points move them."""

    quick_in_a_graph = True
    """Whether the arithmetic that survives capture is as cheap as what runs otherwise."""

    sketchable = True
    """Whether ``rank=`` may replace its variance. Not if that is O(n) numbers already: a sketch takes O(n^2) time."""

    default_rank: int | None = None
    """If no graph can hold its variance, the ``rank=`` with which `freeze` replaces it unless told another."""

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
