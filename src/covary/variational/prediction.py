"""How a strategy with inducing points predicts in eval mode: from a stored posterior, as an exact GP does."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary._runtime.binding import module_tensors
from covary._runtime.overrides import runs_no_user_code
from covary._runtime.tensors import as_points
from covary.covariance import Diagonal
from covary.distributions.multivariate_normal import MultivariateNormal, Origin
from covary.posterior import Conditioning, Posterior, PosteriorCache
from covary.posterior.pairing import Route, choose_route
from covary.solvers import Conditional
from covary.variational.strategy import _VariationalStrategy, distribution_of, inducing_moments


class PredictingStrategy(_VariationalStrategy):
    """A strategy whose q(f) is the prior conditioned on values at the inducing points."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._covary_cache = PosteriorCache()
        self._covary_posterior: Posterior | None = None

    @abstractmethod
    def _covary_stores_posterior(self) -> bool:
        """Whether `_covary_projection` gives what ``forward`` would. If not, eval mode calls ``forward``."""

    @abstractmethod
    def _covary_projection(self, prior: MultivariateNormal) -> Conditional:
        """What takes q(u) to q(f), given the prior at the inducing points."""

    def _covary_marginal(self, x: Tensor, kwargs: dict[str, Any]) -> MultivariateNormal:
        if self.training:
            return super()._covary_marginal(x, kwargs)
        result = self._covary_stored_prediction(as_points(x), kwargs) if self._covary_stores_posterior() else None
        if result is None:
            result = super()._covary_marginal(x, kwargs)
        return result.with_moments(result.loc, result.lazy_covariance, Origin(at_training_inputs=False))

    def _covary_stored_prediction(self, x: Tensor, kwargs: dict[str, Any]) -> MultivariateNormal | None:
        """None if rows influence each other: then Kzz depends on the test points, and nothing can be stored."""
        conditioning = InducingConditioning(self.model, kwargs, self)
        if self._covary_posterior is not None and not kwargs:
            frozen = self._covary_posterior
            return None if frozen.route is Route.COUPLED else frozen.predict(self.model, conditioning.forward, [x])
        current = self._covary_cache.get(conditioning)
        return None if current.posterior.route is Route.COUPLED else current.predict([x])

    def _clear_cache(self) -> None:
        self._covary_cache.clear()


@dataclass
class InducingConditioning(Conditioning):
    """How a strategy gets its posterior. The inducing points take the place of an exact GP's training inputs."""

    strategy: PredictingStrategy

    def condition(self, known: Posterior | None = None) -> Posterior:
        forward, points = partial(self.forward, self.model), self.strategy.inducing_points.clone()
        prior = forward(points)
        with torch.no_grad():
            route = choose_route(forward, prior, [points])
        posterior = Posterior(self.strategy._covary_projection(prior), [points], route, None)
        posterior.anchor(prior)
        return posterior

    def points(self) -> Sequence[Tensor]:
        return [self.strategy.inducing_points]

    def data(self) -> Sequence[Tensor]:
        return module_tensors(distribution_of(self.strategy))

    def probe(self, points: Sequence[Tensor]) -> list[MultivariateNormal]:
        found = super().probe(points)
        if not runs_no_user_code(self.strategy):
            mean, covariance = inducing_moments(self.strategy)
            found.append(MultivariateNormal(mean, Diagonal(mean) if covariance is None else covariance))
        return found

    def constants(self) -> tuple[Any, ...]:
        return (self.strategy.jitter_val,)
