"""The variational nearest-neighbor GP (Wu et al. 2022): each value depends on its k nearest inducing values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime import sizes
from covary._runtime.binding import Snapshot, module_tensors
from covary._runtime.capture import capturing, needs_plain_autograd, static_shape, uncaptured
from covary._runtime.checks import require_finite
from covary._runtime.overrides import is_overridden
from covary._runtime.tensors import (
    broadcast_shapes,
    cast_like,
    exact_constant,
    feature_count,
    float64_device,
    identity_mask,
)
from covary.covariance import Covariance, Diagonal, map_blocks
from covary.distributions.multivariate_normal import MultivariateNormal, Origin
from covary.linalg import nearest_neighbors
from covary.posterior.prior import prior_at
from covary.variational.distributions import MeanFieldVariationalDistribution, _VariationalDistribution
from covary.variational.inducing import UnwhitenedVariationalStrategy
from covary.variational.nearest import solved
from covary.variational.projection import factorize
from covary.variational.strategy import _VariationalStrategy, call_forward, inducing_moments

_START_VARIANCE = 1e-4


class _Default(float):
    """A default argument, which can be told from the same number given by the user."""


_JITTER = _Default(1e-3)


class NNVariationalStrategy(UnwhitenedVariationalStrategy):
    r"""Independent normals at fixed inducing points, which are usually all the training inputs (Wu et al. 2022).

    The prior is approximated so that each value depends on its k nearest neighbors n(j) among those before it:

    $$p(u) \approx \prod_j p(u_j \mid u_{n(j)})$$

    In training mode, ``model(x=None)`` gives q at the next minibatch of them, ``current_training_indices``. An epoch
    is ``_total_training_batches`` calls. A step costs O(training_batch_size k^3), however many points there are.

    Args:
        model: The GP whose ``forward`` is the prior.
        inducing_points: ``[..., M, d]``. They are copied, and not learned.
        variational_distribution: A `MeanFieldVariationalDistribution` over M values.
        k: The number of neighbors, below M.
        training_batch_size: By default, all the inducing points.
        jitter_val: Added to the diagonal of each k x k covariance. `fit` scales the default to the targets.
        compute_full_kl: Sum the divergence over all inducing points, instead of estimating it from the minibatch.
    """

    has_fantasy_strategy = False  # q(f) has no covariance between points to carry an observation
    nn_xinduce_idx: Tensor
    _covary_has_own_jitter = False  # whether the default is this class's, and not the setting's

    def __init__(
        self,
        model: Any,
        inducing_points: Tensor,
        variational_distribution: _VariationalDistribution,
        k: int,
        training_batch_size: int | None = None,
        jitter_val: float | None = _JITTER,
        compute_full_kl: bool | None = False,
    ) -> None:
        if not isinstance(variational_distribution, MeanFieldVariationalDistribution):
            kind = type(variational_distribution).__name__
            raise TypeError(f"NNVariationalStrategy takes a MeanFieldVariationalDistribution, not {kind}.")
        is_default = isinstance(jitter_val, _Default)
        super().__init__(model, inducing_points, variational_distribution, False, None if is_default else jitter_val)
        self._covary_has_own_jitter = is_default
        self.M, self.D = self.inducing_points.shape[-2:]
        self.k, self.compute_full_kl = k, compute_full_kl
        self.training_batch_size = self.M if training_batch_size is None else training_batch_size
        if not 0 < k < self.M or self.training_batch_size < 1:
            raise ValueError(
                f"k must be between 1 and {self.M - 1}, one less than the inducing points, and training_batch_size "
                f"positive, not {k} and {training_batch_size}."
            )
        self.current_training_indices: Tensor | None = None
        self._covary_minibatch: Tensor | None = None
        self._compute_nn()
        self._set_training_iterator()

    def _covary_default_jitter(self) -> float:
        return float(_JITTER) if self._covary_has_own_jitter else super()._covary_default_jitter()

    def _compute_nn(self) -> "NNVariationalStrategy":
        """Find the neighbors ``[..., M - k, k]`` of all but the first k inducing points."""
        self.register_buffer("nn_xinduce_idx", nearest_neighbors(None, self.inducing_points, self.k), persistent=False)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        before = self.inducing_points.clone()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if not torch.equal(before, self.inducing_points):
            self._compute_nn()

    # Minibatches. Their indices are on the CPU, from where they can index targets on any device.

    def _set_training_iterator(self) -> None:
        order = torch.arange(self.M, device="cpu")
        batches: tuple[Tensor, ...] = (order,)
        if self.training_batch_size < self.M:
            shuffled = torch.randperm(self.M - self.k, device="cpu") + self.k
            batches = order[: self.k], *shuffled.split(self.training_batch_size)
        self._training_indices_iterator, self._training_indices_iter = batches, 0
        self._total_training_batches = len(batches)

    def _get_training_indices(self) -> Tensor:
        rows = self.current_training_indices = self._training_indices_iterator[self._training_indices_iter]
        self._training_indices_iter += 1
        if self._training_indices_iter == self._total_training_batches:
            self._set_training_iterator()
        return rows

    # q(f).

    def _covary_initial_q(self, kwargs: dict[str, Any]) -> MultivariateNormal:
        own = is_overridden(self, "prior_distribution")
        mean = (self.prior_distribution if own else prior_at(self.model, self.inducing_points, **kwargs)).loc
        unit = (self._covary_fitted_jitter or _JITTER) / _JITTER if self._covary_has_own_jitter else 1.0
        return MultivariateNormal(mean, Diagonal(torch.full_like(mean, unit * _START_VARIANCE)))

    def _covary_marginal(self, x: Tensor | None, kwargs: dict[str, Any]) -> MultivariateNormal:
        if x is None and not self.training:
            raise TypeError("x=None asks for a training minibatch, but the model is in eval mode. Pass test inputs.")
        if x is None:
            return call_forward(self, None, self.inducing_points, *inducing_moments(self), **kwargs)
        result = _VariationalStrategy._covary_marginal(self, x, kwargs)
        return result if self.training else result.with_moments(result.loc, result.lazy_covariance, Origin(False))

    def forward(
        self,
        x: Any,
        inducing_points: Tensor,
        inducing_values: Tensor,
        variational_inducing_covar: Covariance | None = None,
        diag: bool = True,
        **kwargs: Any,
    ) -> MultivariateNormal:
        q, own = _paired(inducing_values, variational_inducing_covar), None
        if x is None:
            if capturing() and self._total_training_batches > 1:
                raise RuntimeError(
                    "A graph cannot move on to the next minibatch, which x=None asks for.\n"
                    "Pass each minibatch of inputs to the model, or leave training_batch_size out."
                )
            own = self._get_training_indices().to(inducing_points.device)
        elif self.training and not needs_plain_autograd():
            own = self._covary_inducing_rows(x, inducing_points)
        if own is not None:
            mean, variance = _picked(q, own.unsqueeze(-1)).squeeze(-2).unbind(-1)
            return MultivariateNormal(mean, Diagonal(variance))

        def moments(model: Any, rows: slice, x: Tensor, points: Tensor, q: Tensor) -> Tensor:
            near = nearest_neighbors(x[..., rows, :], points, self.k)
            mean, mean_variance, conditional_variance = _conditional_moments(
                self, partial(prior_at, model, **kwargs), x[..., rows, :], points, q, near, True
            )
            return torch.stack([mean, mean_variance + conditional_variance])

        mean, variance = _in_blocks(self, moments, x.shape[-2], x, inducing_points, q).unbind()
        if self.training and needs_plain_autograd():  # the rows, with neither a branch on values nor a state
            rows, self.current_training_indices = nearest_neighbors(x, inducing_points, 1), None
            are_inducing = (_picked(inducing_points, rows).squeeze(-2) == x).all()
            own_mean, own_variance = _picked(q, rows).squeeze(-2).unbind(-1)
            mean, variance = own_mean.where(are_inducing, mean), own_variance.where(are_inducing, variance)
        require_finite({"The predicted mean": mean}, "The model's forward is not finite at those inputs.")
        return MultivariateNormal(mean, Diagonal(variance))

    # The divergence: a sum over inducing points, each against its conditional given earlier neighbors.

    def kl_divergence(self) -> Tensor:
        """Estimated from the current minibatch. It is exact without one, in a graph, or with ``compute_full_kl``."""
        rows = self.current_training_indices
        is_exact = self.compute_full_kl or capturing()  # a graph would keep one minibatch for good
        with uncaptured():
            if rows is None or is_exact:
                rows = torch.arange(self.M, device="cpu")
            first, later = rows[rows < self.k], rows[rows >= self.k].to(self.inducing_points.device)
            firsts, laters = len(first), len(later)
        distribution, points = self.variational_distribution, self.inducing_points
        q = _paired(distribution.loc, distribution.lazy_covariance)

        def of_later(model: Any, span: slice, points: Tensor, q: Tensor) -> Tensor:
            own, near = later[span], self.nn_xinduce_idx[..., later[span] - self.k, :]
            mean, mean_variance, conditional_variance = _conditional_moments(
                self, partial(prior_at, model, **self._covary_keywords), points[..., own, :], points, q, near, False
            )
            return _divergence(q[..., own, :], mean, mean_variance, conditional_variance + self.jitter_val)

        terms = [_in_blocks(self, of_later, laters, points, q)] if laters else []
        if firsts:
            terms.append(_first_divergences(self, q[..., : self.k, :])[..., first])
        return torch.cat(terms, -1).sum(-1) * (self.M / (firsts + laters))

    def _covary_inducing_rows(self, x: Tensor, points: Tensor) -> Tensor | None:
        """Which inducing points these are, if they all are. This also picks the minibatch of the divergence."""
        rows, self._covary_minibatch = self._covary_minibatch, None
        if rows is not None and len(rows) == x.shape[-2] and bool((points[..., rows, :] == x).all()):
            self.current_training_indices = rows.cpu()
            return rows
        self._get_training_indices()
        rows = nearest_neighbors(x, points, 1)
        return rows.squeeze(-1) if bool((_picked(points, rows).squeeze(-2) == x).all()) else None


def _paired(mean: Tensor, covariance: Covariance | None) -> Tensor:
    """Each inducing value's mean and variance, ``[..., M, 2]``."""
    return torch.stack([mean, torch.zeros_like(mean) if covariance is None else covariance.diagonal()], -1)


def _picked(table: Tensor, rows: Tensor) -> Tensor:
    """``[..., n, k, c]`` from ``table [..., M, c]`` and ``rows [..., n, k]``."""
    if rows.dim() == 2:
        return table[..., rows, :]
    batch, width = broadcast_shapes(table.shape[:-2], rows.shape[:-2]), feature_count(table)
    flat = rows.flatten(-2).unsqueeze(-1).expand(*batch, -1, width)
    return table.expand(*batch, -1, -1).gather(-2, flat).reshape(*batch, rows.shape[-2], static_shape(rows)[-1], width)


def _divergence(q: Tensor, mean: Tensor, mean_variance: Tensor, variance: Tensor) -> Tensor:
    """``E[KL(q || N(c, variance))]`` for a random center c with that ``mean`` and ``mean_variance``."""
    own_mean, own_variance = q.unbind(-1)
    return 0.5 * (
        (variance / own_variance).log() - 1 + (own_variance + mean_variance + (own_mean - mean).square()) / variance
    )


def _conditional_moments(
    strategy: NNVariationalStrategy,
    forward: Callable[..., MultivariateNormal],
    x: Tensor,
    points: Tensor,
    q: Tensor,
    near: Tensor,
    wide: bool,
) -> tuple[Tensor, ...]:
    """The moments of f at ``x [..., n, d]``, given u at its neighbors ``near [..., n, k]``.

    Returns:
        Each ``[..., n]``: the mean and the variance under q of f's conditional mean, and its conditional variance.
        ``wide`` forces the k x k solves into float64.
    """
    batch = broadcast_shapes(x.shape[:-2], q.shape[:-2])
    local = torch.cat([_picked(points, near), x.unsqueeze(-2)], -2).expand(*batch, -1, -1, -1)
    # The n sets go first, because the kernel's own batch must stay last.
    prior = forward(local.movedim(len(batch), 0))
    covariance, like = prior.lazy_covariance, prior.lazy_covariance.zero_scalar()
    # Training stays in float32 while its rounding is far below the jitter.
    if wide or capturing() or (torch.finfo(like.dtype).eps * covariance.diagonal() > 0.01 * strategy.jitter_val).any():
        covariance = covariance.to(float64_device(like.device), torch.float64)
    matrix, last = covariance.to_dense().split([strategy.k, 1], -2)
    cross = last[..., 0, :-1]
    jitter = identity_mask(cross.new_ones(strategy.k)).to(cross.dtype) * exact_constant(strategy.jitter_val, cross)
    weights = solved(matrix[..., :-1] + jitter, cross.unsqueeze(-1)).squeeze(-1)
    conditional_variance = (last[..., 0, -1] - (weights * cross).sum(-1)).clamp_min(0)
    mean, variance = _picked(q, near).expand(*batch, -1, -1, -1).movedim(len(batch), 0).unbind(-1)
    weights = cast_like(weights, like)
    shifted = prior.loc[..., -1] + (weights * (mean - prior.loc[..., :-1])).sum(-1)
    mean_variance = (weights * weights * variance).sum(-1)
    moments = torch.stack([shifted, mean_variance, cast_like(conditional_variance, like).expand_as(mean_variance)])
    return moments.movedim(1, moments.dim() - 1).unbind()


def _in_blocks(
    strategy: NNVariationalStrategy, function: Callable[..., Tensor], count: int, *tensors: Tensor
) -> Tensor:
    """``function(model, rows, *tensors)``, on few enough rows at a time to bound the k x k matrices."""
    if capturing():
        return function(strategy.model, slice(None), *tensors)
    members = broadcast_shapes(*[tensor.shape[:-2] for tensor in tensors]).numel()
    step = max(
        (sizes.VNNGP_TRAINING_ENTRIES if strategy.training else sizes.VNNGP_PREDICTION_ENTRIES)
        // (members * (strategy.k + 1) ** 2),
        1,
    )
    if count <= step:
        return function(strategy.model, slice(None), *tensors)

    own, snapshot = module_tensors(strategy.model), Snapshot(strategy.model)  # a backward pass runs each block again

    def block(rows: slice, *given: Tensor) -> Tensor:
        model = snapshot.rebuild(dict(zip(map(id, own), given[len(tensors) :], strict=True)))
        return function(model, rows, *given[: len(tensors)])

    return map_blocks(block, [*tensors, *(t if strategy.training else t.clone() for t in own)], count, step, dim=-1)


def _first_divergences(strategy: NNVariationalStrategy, q: Tensor) -> Tensor:
    """The terms of the first k points, whose neighbors are all the points before them."""
    prior = prior_at(strategy.model, strategy.inducing_points[..., : strategy.k, :], **strategy._covary_keywords)
    factor = factorize(prior.lazy_covariance, strategy.jitter_val).factor
    pivots = factor.diagonal(dim1=-2, dim2=-1)
    weights = -cast_like((pivots.unsqueeze(-1) * linalg.invert_lower(factor)).tril(-1), prior.loc)
    mean = prior.loc + (weights * (q[..., 0] - prior.loc).unsqueeze(-2)).sum(-1)
    mean_variance = (weights.square() * q[..., 1].unsqueeze(-2)).sum(-1)
    return _divergence(q, mean, mean_variance, cast_like(pivots.square(), mean))
