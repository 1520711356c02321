"""All that `freeze` and `export` ask of a variational strategy. What changes one is only ever done to a copy."""

import torch
from torch import Tensor

from covary._runtime.randomness import forked_rng
from covary.posterior.paths import holds_paths
from covary.variational.distributions import lower_root
from covary.variational.grid import AdditiveGridInterpolationVariationalStrategy, GridInterpolationVariationalStrategy
from covary.variational.neighbors import NNVariationalStrategy
from covary.variational.prediction import InducingConditioning, PredictingStrategy
from covary.variational.strategy import _VariationalStrategy, distribution_of, inducing_moments, initialize_q


def example_points(strategy: _VariationalStrategy) -> Tensor:
    """Points ``[M, d]`` like those that it will be asked about: the inducing points of its first batch member."""
    points = strategy.inducing_points.detach()
    points = points.reshape(-1, *points.shape[-2:])[0]
    if isinstance(strategy, AdditiveGridInterpolationVariationalStrategy):
        return points.expand(-1, strategy.num_dim)
    return points


def pin_strategy_defaults(strategy: _VariationalStrategy) -> None:
    """Store the jitter, which depends on the dtype, and initialize q(u) without noise, before the copy is cast."""
    strategy._jitter_val = _VariationalStrategy.jitter_val.__get__(strategy)  # a subclass's property still overrides it
    distribution_of(strategy).mean_init_std = 0.0
    with forked_rng(*[parameter.device for parameter in strategy.parameters()]):
        initialize_q(strategy, {})


def freeze_strategy(strategy: _VariationalStrategy) -> None:
    """Compute and store all that does not depend on the test points. The strategy must never change again."""
    if isinstance(strategy, NNVariationalStrategy):
        strategy.nn_xinduce_idx = strategy.nn_xinduce_idx[..., :0, :].clone()  # only training needs them
    elif isinstance(strategy, PredictingStrategy):
        if not holds_paths(strategy._covary_posterior):
            strategy._covary_posterior = InducingConditioning(strategy.model, {}, strategy).condition()
    elif isinstance(strategy, GridInterpolationVariationalStrategy):
        mean, covariance = inducing_moments(strategy)
        if covariance is not None:  # a natural distribution factorizes to get these, which no graph should
            strategy._covary_posterior = stored = torch.nn.Module()
            stored.register_buffer("mean", mean.detach().clone())
            stored.register_buffer("root", lower_root(covariance).detach().clone())
