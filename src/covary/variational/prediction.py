"""How a strategy with inducing points predicts in eval mode: from a stored posterior, as an exact GP does."""

from abc import abstractmethod
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary._binding import walk
from covary._capture import plain_autograd
from covary._posterior import Posterior, PosteriorCache, with_gradients
from covary._posterior.pairing import Route, choose_route
from covary._tensors import as_points
from covary.distributions.multivariate_normal import MultivariateNormal, Origin
from covary.solvers import Conditional
from covary.variational.strategy import _VariationalStrategy


def _prior(model: Any, x: Tensor, /, **kwargs: Any) -> MultivariateNormal:
    return model._prior(x, **kwargs)


class PredictingStrategy(_VariationalStrategy):
    """A strategy whose q(f) is the prior conditioned on values at the inducing points."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._cache = PosteriorCache()
        self._frozen: Posterior | None = None

    @abstractmethod
    def _stores_posterior(self) -> bool:
        """Whether `_projection` gives what ``forward`` would. If not, eval mode calls ``forward``."""

    @abstractmethod
    def _projection(self, prior: MultivariateNormal) -> Conditional:
        """What takes q(u) to q(f), given the prior at the inducing points."""

    def _marginal(self, x: Tensor, kwargs: dict[str, Any]) -> MultivariateNormal:
        if self.training:
            return super()._marginal(x, kwargs)
        posterior = self._posterior(kwargs)
        # If rows influence each other, then Kzz depends on the test points and nothing can be stored.
        if posterior is None or posterior.route is Route.COUPLED:
            result = super()._marginal(x, kwargs)
        else:
            result = self._predicted(posterior, as_points(x), kwargs)
        return result._with(result.loc, result._covariance, Origin(at_training_inputs=False))

    def _posterior(self, kwargs: dict[str, Any]) -> Posterior | None:
        if not self._stores_posterior():
            return None
        if self._frozen is not None:
            return self._frozen
        model, options = self.model, {**kwargs, "jitter value": self.jitter_val}
        return self._cache.get(model, options, partial(self._condition, model, kwargs), partial(_prior, **kwargs))

    def _predicted(self, posterior: Posterior, x: Tensor, kwargs: dict[str, Any]) -> MultivariateNormal:
        forward = partial(_prior, **kwargs)
        if self._frozen is not None or not torch.is_grad_enabled() or plain_autograd():
            return posterior.predict(self.model, forward, [x])
        path, kept = next(prefix for prefix, module in walk(self.model) if module is self), x.clone()

        def afresh(model: Any) -> MultivariateNormal:
            return model.get_submodule(path.removesuffix("."))._condition(model, kwargs).predict(model, forward, [kept])

        if x.requires_grad:  # a backward pass is likely, and conditioning on the inducing points is cheap
            return afresh(self.model)
        with torch.no_grad():
            prediction = posterior.predict(self.model, forward, [x])
        return with_gradients(prediction, self.model, afresh)

    def _condition(self, model: Any, kwargs: dict[str, Any]) -> Posterior:
        forward, points = partial(_prior, model, **kwargs), self.inducing_points.clone()
        prior = forward(points)
        with torch.no_grad():
            route = choose_route(forward, prior, [points])
        posterior = Posterior(self._projection(prior), [points], route, None)
        posterior.anchor(prior)
        return posterior

    def _freeze(self) -> None:
        self._frozen = self._condition(self.model, {})

    def _clear_cache(self) -> None:
        self._cache.clear()
