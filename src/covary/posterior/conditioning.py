"""What the posterior cache needs to know about a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from covary.distributions import MultivariateNormal
from covary.posterior.posterior import Posterior
from covary.posterior.prior import prior_at


@dataclass
class Conditioning(ABC):
    """How ``model`` gets its posterior, when ``options`` are the keywords for its ``forward``.

    The methods read nothing but the fields, so that a snapshot of this object can condition again later.
    """

    model: Any
    options: dict[str, Any]

    def forward(self, model: Any, *inputs: Tensor) -> MultivariateNormal:
        """The prior of the model, or of a copy of it."""
        return prior_at(model, *inputs, **self.options)

    @abstractmethod
    def condition(self, known: Posterior | None = None) -> Posterior:
        """The posterior, differentiable if gradients are enabled.

        ``known`` is the same posterior without a graph. Its factor is reused, if it has one.
        """

    @abstractmethod
    def points(self) -> Sequence[Tensor]:
        """The training inputs or inducing points, each ``[..., n, d]``."""

    def data(self) -> Sequence[Tensor]:
        """The tensors that `condition` reads besides parameters, buffers and what ``forward`` does."""
        return ()

    def probe(self, points: Sequence[Tensor]) -> list[MultivariateNormal]:
        """What the user's code contributes to the posterior, at some of the `points`."""
        return [self.forward(self.model, *points)]

    def within_reach(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """The entries of the model's state that `condition` and `forward` may read or run."""
        return state

    def constants(self) -> tuple[Any, ...]:
        """Values outside the model that the posterior depends on."""
        return ()
