"""Strategies that turn a batch of latent functions into several tasks."""

import warnings
from abc import abstractmethod
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary._runtime.capture import static_shape
from covary._runtime.overrides import call_with_hooks, is_overridden
from covary._runtime.tensors import as_points
from covary.covariance.task_lookup import lookup_tasks
from covary.covariance.tasks import Kronecker, TaskBlock
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.errors import ShapeError
from covary.module import Module
from covary.variational.strategy import _VariationalStrategy, distribution_of


class _OverLatents(_VariationalStrategy):
    """Holds no q(u) of its own. The latent functions are one batch dimension of the strategy that it wraps."""

    def __init__(self, base_variational_strategy: _VariationalStrategy, num_tasks: int, dim: int) -> None:
        Module.__init__(self)
        if dim >= 0:
            raise ValueError(
                f"The latent functions' dimension counts from the end of the batch, so it cannot be {dim}."
            )
        self.base_variational_strategy, self.num_tasks, self._covary_dim = base_variational_strategy, num_tasks, dim
        self._jitter_val, self.has_fantasy_strategy = None, base_variational_strategy.has_fantasy_strategy

    @property
    def inducing_points(self) -> Tensor:  # type: ignore[override]
        return self.base_variational_strategy.inducing_points

    @property
    def variational_params_initialized(self) -> Tensor:  # type: ignore[override]
        return self.base_variational_strategy.variational_params_initialized

    @property
    def prior_distribution(self) -> MultivariateNormal:
        return self.base_variational_strategy.prior_distribution

    @property
    def variational_distribution(self) -> Any:
        return self.base_variational_strategy.variational_distribution

    def kl_divergence(self) -> Tensor:
        is_custom = is_overridden(self, "prior_distribution") or is_overridden(self, "variational_distribution")
        divergence = super().kl_divergence() if is_custom else self.base_variational_strategy.kl_divergence()
        # Latents that share one q(u) are still independent functions, and each adds the divergence.
        count = getattr(self, "num_latents", self.num_tasks)
        each = divergence * divergence.new_ones(count, *[1] * (-self._covary_dim - 1))
        return each.sum(self._covary_dim)

    def forward(self, *args: Any, **kwargs: Any) -> MultivariateNormal:
        return self.base_variational_strategy.forward(*args, **kwargs)

    def __call__(  # type: ignore[override]
        self, x: Tensor, task_indices: Tensor | None = None, prior: bool = False, **kwargs: Any
    ) -> MultivariateNormal:
        return call_with_hooks(self, partial(self._covary_tasks, task_indices=task_indices, prior=prior), x, **kwargs)

    @abstractmethod
    def _covary_tasks(self, x: Tensor, task_indices: Tensor | None, prior: bool, **kwargs: Any) -> MultivariateNormal:
        """The tasks, from the latent functions."""

    def _covary_one_task_each(
        self, latent: MultivariateNormal, mixing: Tensor, task_indices: Tensor
    ) -> MultivariateNormal:
        """The sum of the latents, each weighted at each point by its task's entry of ``mixing [..., t]``."""
        weights = lookup_tasks(mixing.unsqueeze(-1), as_points(task_indices.unsqueeze(-1)), type(self).__name__)
        weighted = latent * weights.squeeze(-1)
        return MultivariateNormal(
            weighted.loc.sum(self._covary_dim - 1), weighted.lazy_covariance_matrix.sum(self._covary_dim - 2)
        )


class IndependentMultitaskVariationalStrategy(_OverLatents):
    """One independent latent function for each task.

    A call gives every task at every point, ``[..., n, t]``, or with ``task_indices [..., n]`` one task at each.

    Args:
        base_variational_strategy: A strategy with a batch of t functions.
        num_tasks: t.
        task_dim: The negative batch dimension of those functions.
    """

    def __init__(self, base_variational_strategy: _VariationalStrategy, num_tasks: int, task_dim: int = -1) -> None:
        super().__init__(base_variational_strategy, num_tasks, task_dim)
        self.task_dim = task_dim

    def _covary_tasks(self, x: Tensor, task_indices: Tensor | None, prior: bool, **kwargs: Any) -> MultivariateNormal:
        latent = self.base_variational_strategy(x, prior=prior, **kwargs)
        batch = static_shape(latent.loc)[:-1]
        if len(batch) < -self._covary_dim and task_indices is None:
            return MultitaskMultivariateNormal.from_repeated_mvn(latent, self.num_tasks)
        if len(batch) < -self._covary_dim or batch[self._covary_dim] != self.num_tasks:
            raise ShapeError(
                f"Expected {self.num_tasks} tasks on dimension {self._covary_dim} of the batch {tuple(batch)}."
            )
        if task_indices is None:
            return MultitaskMultivariateNormal.from_batch_mvn(latent, self._covary_dim)
        identity = torch.diag_embed(latent.loc.new_ones(self.num_tasks))
        return self._covary_one_task_each(
            latent, identity.view(-1, *[1] * (-self._covary_dim - 1), self.num_tasks), task_indices
        )


class MultitaskVariationalStrategy(IndependentMultitaskVariationalStrategy):
    """The old name of `IndependentMultitaskVariationalStrategy`, with the same arguments."""

    def __init__(self, base_variational_strategy: _VariationalStrategy, num_tasks: int, task_dim: int = -1) -> None:
        message = "MultitaskVariationalStrategy is now called IndependentMultitaskVariationalStrategy."
        warnings.warn(message, DeprecationWarning, stacklevel=2)
        super().__init__(base_variational_strategy, num_tasks, task_dim)


class LMCVariationalStrategy(_OverLatents):
    r"""The linear model of coregionalization: each task is a learned combination of Q independent latent functions.

    $$f_j(x) = \sum_{q=1}^Q a_{qj} \, g_q(x)$$

    The weights a are ``lmc_coefficients [*batch, t]``. A call gives every task at every point, ``[..., n, t]``, or with
    ``task_indices [..., n]`` one task at each.

    Args:
        base_variational_strategy: A strategy with a batch of Q functions.
        num_tasks: t.
        num_latents: Q.
        latent_dim: The negative batch dimension of those functions.
        jitter_val: Added to the variances of the tasks. By default `settings.variational_cholesky_jitter`.
    """

    lmc_coefficients: Tensor

    def __init__(
        self,
        base_variational_strategy: _VariationalStrategy,
        num_tasks: int,
        num_latents: int = 1,
        latent_dim: int = -1,
        jitter_val: float | None = None,
    ) -> None:
        super().__init__(base_variational_strategy, num_tasks, latent_dim)
        batch = list(distribution_of(base_variational_strategy).batch_shape)
        if len(batch) < -latent_dim or batch[latent_dim] not in (1, num_latents):
            raise ShapeError(f"Expected {num_latents} latents on dimension {latent_dim} of the batch {tuple(batch)}.")
        batch[latent_dim] = num_latents
        self.num_latents, self.latent_dim, self._jitter_val = num_latents, latent_dim, jitter_val
        self._covary_initial_jitter = super()._covary_default_jitter()
        self.register_default_parameter("lmc_coefficients", torch.randn(*batch, num_tasks))

    def _covary_default_jitter(self) -> float:
        return self._covary_initial_jitter  # casting must not change the model

    def _covary_tasks(self, x: Tensor, task_indices: Tensor | None, prior: bool, **kwargs: Any) -> MultivariateNormal:
        latent, mixing = self.base_variational_strategy(x, prior=prior, **kwargs), self.lmc_coefficients
        if task_indices is not None:
            return self._covary_one_task_each(latent, mixing, task_indices).add_jitter(self.jitter_val)
        mean = (latent.loc.unsqueeze(-1) * mixing.unsqueeze(-2)).sum(self._covary_dim - 2)
        each = Kronecker(latent.lazy_covariance, TaskBlock(mixing.unsqueeze(-1) * mixing.unsqueeze(-2)))
        return MultitaskMultivariateNormal(mean, each.sum(self._covary_dim - 2).add_jitter(self.jitter_val))
