"""Scaling a variational strategy's jitter to the units of the targets.

A whitened q(u) describes another function under another jitter. So the jitter cannot follow the kernel's scale from
call to call without changing what stored state dicts predict. `fit` chooses it once, and the state dict keeps it.
"""

import math
from typing import Any, TypeGuard

import torch
from torch import Tensor

from covary import settings
from covary._runtime import processes
from covary._runtime.randomness import forked_rng
from covary._runtime.tensors import to_float64
from covary.posterior.prior import prior_at
from covary.training.state import restore, snapshot
from covary.variational import LMCVariationalStrategy, UnwhitenedVariationalStrategy, _VariationalStrategy
from covary.variational.fitting import default_jitter, distribution_of, has_nugget, set_fitted_jitter
from covary.variational.strategy import model_of, strategies_of

_SMALL_VARIANCE, _LARGE_VARIANCE = 0.03, 1e3


def has_default_jitter(module: torch.nn.Module) -> TypeGuard[_VariationalStrategy]:
    """Whether the module is a strategy whose ``jitter_val`` the user has not set."""
    return isinstance(module, _VariationalStrategy) and getattr(module, "_jitter_val", 0.0) is None


def trains_q(strategy: _VariationalStrategy) -> bool:
    return any(parameter.requires_grad for parameter in strategy.parameters())


def scale_jitter(gp: torch.nn.Module, targets: Tensor) -> None:
    """If the variance of the ``targets [..., n]`` is far from one, multiply the default jitter by the prior's."""
    deviations = to_float64(targets) - to_float64(targets).nanmean(-1, keepdim=True)
    least = deviations.square().nanmean(-1).min().item()
    nuggets = [*filter(has_nugget, filter(trains_q, filter(has_default_jitter, gp.modules())))]
    if nuggets and not any(isinstance(module, LMCVariationalStrategy) for module in gp.modules()):  # it has the scale
        _scale_nuggets(nuggets, processes.all_gather_objects(least)[0])
    if not any(processes.all_gather_objects(least < 2 * _SMALL_VARIANCE or least > _LARGE_VARIANCE / 2)):
        return
    state = snapshot(gp)
    for strategy in filter(trains_q, filter(has_default_jitter, gp.modules())):
        points = strategy.inducing_points
        if strategy not in nuggets and settings.explicit(settings.variational_cholesky_jitter, points.dtype) is None:
            with forked_rng(points.device):
                variance = processes.all_gather_objects(_prior_variances(strategy).min().item())[0]
            jitter = default_jitter(strategy) * variance
            too_large = 0 < jitter < _SMALL_VARIANCE * strategy.jitter_val and variance < _SMALL_VARIANCE
            if too_large or math.inf > jitter > _LARGE_VARIANCE * strategy.jitter_val:
                set_fitted_jitter(strategy, jitter)
    restore(gp, state)  # running statistics must not adapt to the inducing points
    for strategy in strategies_of(gp):
        # This q(u) is in the targets' units, where the default noise on its first mean would swamp the function.
        if isinstance(strategy, UnwhitenedVariationalStrategy) and distribution_of(strategy).mean_init_std == 1e-3:
            distribution_of(strategy).mean_init_std = 0.0


def _scale_nuggets(strategies: list[_VariationalStrategy], variance: float) -> None:
    is_standardized = math.isclose(variance, 1, rel_tol=0.1)
    for strategy in strategies if 0 < variance < math.inf else ():
        set_fitted_jitter(strategy, None if is_standardized else default_jitter(strategy) * variance)
        if not is_standardized and distribution_of(strategy).mean_init_std == 1e-3:
            distribution_of(strategy).mean_init_std *= math.sqrt(variance)


def _prior_variances(strategy: Any) -> Tensor:
    """One for each member of the batch, or for each task that it mixes."""
    variances = prior_at(model_of(strategy), strategy.inducing_points).variance
    if isinstance(strategy, LMCVariationalStrategy):
        return strategy.lmc_coefficients.square().sum(strategy.latent_dim - 1) * variances.mean()
    return variances.mean(-1)
