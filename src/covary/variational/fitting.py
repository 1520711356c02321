"""All that `fit` asks of a variational strategy, besides its public interface.

`strategies_of` finds a model's strategies, and `model_of` leads back. A user's own strategy gets the defaults here.
"""

from typing import Any

from torch import Tensor

from covary.variational.decoupled import BatchDecoupledVariationalStrategy, OrthogonallyDecoupledVariationalStrategy
from covary.variational.inducing import UnwhitenedVariationalStrategy
from covary.variational.neighbors import NNVariationalStrategy
from covary.variational.strategy import _VariationalStrategy
from covary.variational.strategy import distribution_of as distribution_of


def set_distribution(strategy: _VariationalStrategy, distribution: Any) -> None:
    """Replace the module that `distribution_of` gives."""
    strategy._variational_distribution = distribution


def step_scale(strategy: _VariationalStrategy) -> Tensor | float:
    """The typical size of the parameters of q(u), by which their learning rate is multiplied."""
    if isinstance(strategy, UnwhitenedVariationalStrategy):  # they are values of the function
        return strategy.prior_distribution.stddev.mean()
    if isinstance(strategy, OrthogonallyDecoupledVariationalStrategy):  # they are weights of its covariance
        return 1 / strategy.prior_distribution.stddev.mean()
    return 1.0


def takes_natural_steps(strategy: _VariationalStrategy) -> bool:
    """Whether the covariance of q(u) is a guide to the objective's curvature in its mean."""
    return not isinstance(strategy, BatchDecoupledVariationalStrategy)


def set_minibatch(strategy: _VariationalStrategy, rows: Tensor) -> None:
    """Tell the strategy which ``rows [n]`` of the training data the next call is about, to save it a search."""
    if isinstance(strategy, NNVariationalStrategy):
        strategy._covary_minibatch = rows if rows.max() < strategy.M else None


def default_jitter(strategy: _VariationalStrategy) -> float:
    """The jitter that applies if neither the user nor `fit` has chosen one."""
    return strategy._covary_default_jitter()


def fitted_jitter(strategy: _VariationalStrategy) -> float | None:
    """What `set_fitted_jitter` has stored, if anything."""
    return strategy._covary_fitted_jitter


def set_fitted_jitter(strategy: _VariationalStrategy, jitter: float | None) -> None:
    """Replace the default jitter. State dicts keep the choice, and a user's ``jitter_val`` overrides it."""
    strategy._covary_fitted_jitter = jitter


def has_nugget(strategy: _VariationalStrategy) -> bool:
    """Whether the default jitter is large enough to be part of the model, and so suits standardized targets alone."""
    return isinstance(strategy, NNVariationalStrategy) and strategy._covary_has_own_jitter
