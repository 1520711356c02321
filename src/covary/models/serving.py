"""All that `freeze` and `export` ask of a model: `serving(model)` gives the answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from covary._runtime.capture import static_shape
from covary.distributions import MultivariateNormal
from covary.posterior import Posterior

ExampleData = tuple[Sequence[Tensor] | None, Tensor | None]


def serving(model: Any) -> Serving:
    """The `Serving` of a model's family. Any other module gets the base, whose answers are all empty."""
    return getattr(type(model), "_covary_serving", Serving)(model)


class Serving:
    """A stateless view of a model. Each family has a subclass, which its class names as ``_covary_serving``.

    A predictor takes a copy of the model, calls `pin_defaults`, casts it, and freezes each exact GP and strategy in it.
    From then on the copy answers its own ``__call__`` from the stored posteriors, so overrides and hooks still run.
    """

    def __init__(self, model: Any) -> None:
        self.model = model

    def example_data(self, like: Tensor | None = None) -> ExampleData:
        """Inputs like those that the model will be asked about, and their targets. Either is None if unknown.

        A model that accepts inputs in several layouts gives them in the layout of ``like``.
        """
        return None, None

    def pin_defaults(self) -> None:
        """Store defaults that depend on dtype, settings or chance, before this copy is cast."""

    def broadcast_inputs(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Test points ``[..., m, d]`` in shapes that broadcast against the model's batch."""
        return inputs

    @property
    def mixture(self) -> Mixture | None:
        """How to combine the normals that a call gives, if they are the components of a mixture."""
        return None

    @property
    def posterior(self) -> Posterior | None:
        """The stored posterior of a frozen exact GP that has data."""
        return None


@dataclass(frozen=True)
class Mixture:
    """``size`` equally weighted normals along one batch dimension: hyperparameter draws, or a deep GP's samples."""

    size: int
    batch_rank: int | None
    """How many batch dimensions follow the components'. None if the components come first of all."""

    def axis(self, latent: MultivariateNormal) -> int:
        """The dimension of the components in ``latent.mean``."""
        return 0 if self.batch_rank is None else -1 - self.batch_rank - len(latent.event_shape)

    def average(self, components: Tensor) -> Tensor:
        """The expectation ``[...]`` of something that is given ``[size, ...]`` for each component."""
        return components.sum(0) / static_shape(components)[0]

    def moments(self, moments: Sequence[Tensor], latent: MultivariateNormal) -> tuple[Tensor, ...]:
        """The mixture's ``(mean,)`` or ``(mean, variance)`` from its components', by the law of total variance."""
        axis = self.axis(latent)
        means, *variances = (moment.movedim(axis % moment.dim(), 0) for moment in moments)
        mean = self.average(means)
        return mean, *(self.average(variance + (means - mean).square()) for variance in variances)
