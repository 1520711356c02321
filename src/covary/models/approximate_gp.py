"""The variational Gaussian process."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary._posterior import Posterior
from covary.distributions import MultivariateNormal
from covary.models.exact_gp import GP, checked_inputs
from covary.variational import _VariationalStrategy


class HoldsStrategies(GP):
    """A model that predicts through variational strategies, at any depth."""

    def _strategies(self) -> list[_VariationalStrategy]:
        """Those that hold a q(u), and not those that only wrap another."""
        strategies = [module for module in self.modules() if isinstance(module, _VariationalStrategy)]
        return [strategy for strategy in strategies if "_variational_distribution" in strategy._modules]

    def _inducing_points(self) -> list[Tensor]:
        """``[M, d]`` for each strategy: those of the first member of its batch."""
        return [strategy._example() for strategy in self._strategies()]

    def _settle(self) -> None:
        for strategy in self._strategies():
            strategy._settle()

    def _freeze(self) -> None:
        for strategy in self._strategies():
            strategy._freeze()


class ApproximateGP(HoldsStrategies):
    """A GP whose posterior is learned, so that it takes any likelihood and any amount of data, and holds neither.

    Define ``forward(x)`` to return the prior. In either mode, calling the model gives q(f).
    """

    def __init__(self, variational_strategy: _VariationalStrategy) -> None:
        if not isinstance(variational_strategy, torch.nn.Module):
            raise TypeError(
                f"ApproximateGP takes a strategy from covary.variational, not {type(variational_strategy).__name__}."
            )
        super().__init__()
        self.variational_strategy = variational_strategy

    def __call__(self, inputs: Tensor | None, prior: bool = False, **kwargs: Any) -> MultivariateNormal:
        """q(f) at ``inputs [..., n, d]``, or the prior there."""
        self._require_finite_parameters()
        points: Any = None if inputs is None else checked_inputs([inputs], "inputs")[0]
        return self.variational_strategy(points, prior=prior, **kwargs)

    def _known_points(self) -> tuple[Sequence[Tensor] | None, Tensor | None]:
        points = self._inducing_points()
        # A __call__ of the user's own may take other inputs than the inducing points are made of.
        return (points[:1] if points and type(self).__call__ is ApproximateGP.__call__ else None), None

    def _predict(self, posterior: Posterior | None, inputs: Sequence[Tensor]) -> MultivariateNormal:
        return self(*inputs)  # type: ignore[arg-type]
