"""Strategies that give the mean and the covariance inducing points of their own."""

import math
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from covary._runtime.capture import static_shape
from covary._runtime.overrides import is_overridden
from covary._runtime.tensors import as_points, cast_like
from covary.covariance import Covariance, Diagonal
from covary.distributions import MultivariateNormal
from covary.posterior.pairing import join
from covary.variational.distributions import DeltaVariationalDistribution, _VariationalDistribution
from covary.variational.inducing import VariationalStrategy, _InducingStrategy, custom_whitened_prior, whitened_basis
from covary.variational.neighbors import NNVariationalStrategy
from covary.variational.projection import Factored, Whitened
from covary.variational.strategy import _VariationalStrategy, inducing_moments, initialize_q, require_matching_size


class BatchDecoupledVariationalStrategy(VariationalStrategy):
    r"""A batch of two sets of inducing points: one for the mean, one for the covariance (Jankowiak et al. 2020).

    With A as in `VariationalStrategy`, computed from each set:

    $$q(f) = N\left(m(X) + A_1 w,\; k(X, X) + A_2 (S - I) A_2^T\right)$$

    Args:
        model: The GP whose ``forward`` is the prior. It need not be initialized yet.
        inducing_points: Z, ``[..., M, d]`` or ``[M]``. They are copied.
        variational_distribution: The parameters of q, over M values.
        learn_inducing_locations: Whether the inducing points are a parameter, or else a buffer.
        mean_var_batch_dim: The negative batch dimension of the two sets, by default the last. A kernel or mean with a
            size of 2 there has separate hyperparameters for them.
        jitter_val: Added to the prior's diagonal. By default `settings.variational_cholesky_jitter`.
    """

    def __init__(
        self,
        model: Any,
        inducing_points: Tensor,
        variational_distribution: _VariationalDistribution,
        learn_inducing_locations: bool = True,
        mean_var_batch_dim: int | None = None,
        jitter_val: float | None = None,
    ) -> None:
        if isinstance(variational_distribution, DeltaVariationalDistribution):
            raise NotImplementedError("A point mass has no covariance to decouple. Use VariationalStrategy.")
        dim = -1 if mean_var_batch_dim is None else mean_var_batch_dim
        if dim >= 0:
            raise ValueError(f"mean_var_batch_dim counts from the end of the batch, so it cannot be {dim}.")
        points = torch.cat([_with_pair(as_points(inducing_points), dim)] * 2, dim - 2)
        super().__init__(model, points, variational_distribution, learn_inducing_locations, jitter_val)
        self.mean_var_batch_dim, self._covary_dim = mean_var_batch_dim, dim

    def __call__(self, x: Tensor, prior: bool = False, diag: bool = True, **kwargs: Any) -> MultivariateNormal:
        both = super().__call__(_with_pair(as_points(x), self._covary_dim), prior, diag, **kwargs)
        last = static_shape(both.loc)[self._covary_dim - 1] - 1  # a prior that the two share has one member
        covariance = both.lazy_covariance_matrix.with_batch_op(methodcaller("select", self._covary_dim - 2, last))
        return both.with_moments(both.loc.select(self._covary_dim - 1, 0), covariance)

    def _covary_whiten_q(self, q: Whitened, prior_mean: Tensor, inducing: Factored) -> Whitened:
        return Whitened(
            _with_pair(q.mean, self._covary_dim), None if q.root is None else _with_pair(q.root, self._covary_dim)
        )

    def kl_divergence(self) -> Tensor:
        if (prior := custom_whitened_prior(self)) is not None:
            q = self.variational_distribution
            centered = MultivariateNormal(torch.zeros_like(q.loc), q.lazy_covariance)
            return torch.distributions.kl_divergence(centered, prior) - prior.log_prob(q.loc)
        # The mean counts as a point mass, whose density under the prior has this constant.
        return super().kl_divergence() + 0.5 * math.log(2 * math.pi) * self._variational_distribution.shape()[-1]


def _with_pair(matrix: Tensor, dim: int) -> Tensor:
    """``[..., r, c]`` with a batch dimension of size 1 at ``dim``."""
    while matrix.dim() < 1 - dim:
        matrix = matrix.unsqueeze(0)
    return matrix.unsqueeze(dim - 2)


class OrthogonallyDecoupledVariationalStrategy(_VariationalStrategy):
    """Another strategy's q(f), with many more inducing points for the mean alone (Salimbeni et al. 2018).

    With C the covariance of that q(f), and a the point mass at these points Z, the mean gains ``C(x, Z) a``. That shift
    is not orthogonal to the other strategy's whitened ``N(w, S)``: with ``b = L^-1 k(z, Z) a`` it moves w by ``S b``.
    So the divergence gains ``a^T C(Z, Z) a / 2 + w^T S b + b^T (S - I) S b / 2``.

    Args:
        covar_variational_strategy: The other strategy, with inducing points z.
        inducing_points: Z, ``[..., M, d]``. They are copied and learned.
        variational_distribution: A `DeltaVariationalDistribution` over the M weights a.
        jitter_val: Added to the prior's diagonal. By default `settings.variational_cholesky_jitter`.
    """

    def __init__(
        self,
        covar_variational_strategy: _VariationalStrategy,
        inducing_points: Tensor,
        variational_distribution: _VariationalDistribution,
        jitter_val: float | None = None,
    ) -> None:
        if not isinstance(variational_distribution, DeltaVariationalDistribution):
            kind = type(variational_distribution).__name__
            raise NotImplementedError(f"The mean's inducing values take a DeltaVariationalDistribution, not {kind}.")
        super().__init__(covar_variational_strategy, inducing_points, variational_distribution, True, jitter_val)
        require_matching_size(self)
        self.base_variational_strategy = covar_variational_strategy
        self.has_fantasy_strategy = covar_variational_strategy.has_fantasy_strategy

    def __call__(self, x: Tensor, prior: bool = False, diag: bool = True, **kwargs: Any) -> MultivariateNormal:
        return self.model(x, prior=True, **kwargs) if prior else super().__call__(x, **kwargs)

    @property
    def prior_distribution(self) -> MultivariateNormal:
        return self.model(self.inducing_points, **self._covary_keywords).add_jitter(self.jitter_val)

    def _covary_initial_q(self, kwargs: dict[str, Any]) -> MultivariateNormal:
        initialize_q(self.model, kwargs)
        zeros = torch.zeros_like(inducing_moments(self)[0])  # these are weights, which the prior's mean is no guide to
        return MultivariateNormal(zeros, Diagonal(zeros + 1))

    def forward(
        self,
        x: Tensor,
        inducing_points: Tensor,
        inducing_values: Tensor,
        variational_inducing_covar: Covariance | None = None,
        diag: bool = True,
        **kwargs: Any,
    ) -> MultivariateNormal:
        joint, count = self.model(join(inducing_points, x), **kwargs), static_shape(inducing_points)[-2]
        inducing, points, take = slice(0, count), slice(count, None), joint.lazy_covariance.submatrix
        shift = take(points, inducing).matmul(inducing_values.unsqueeze(-1)).squeeze(-1)
        return joint.with_moments(joint.loc[..., points] + shift, take(points, points))

    def kl_divergence(self) -> Tensor:
        weights = inducing_moments(self)[0].unsqueeze(-1)
        own = is_overridden(self, "prior_distribution")
        prior = self.prior_distribution if own else self.model(self.inducing_points, **self._covary_keywords)
        norm = (weights * prior.lazy_covariance.matmul(weights)).sum((-2, -1))
        return self.model.kl_divergence() + 0.5 * norm + cast_like(_overlap(self, weights), norm)


def _overlap(strategy: OrthogonallyDecoupledVariationalStrategy, weights: Tensor) -> Tensor:
    """``w^T S b + b^T (S - I) S b / 2``, without which the objective can exceed the evidence."""
    base = strategy.model
    if not isinstance(base, _InducingStrategy) or isinstance(
        base, BatchDecoupledVariationalStrategy | NNVariationalStrategy
    ):
        raise NotImplementedError(
            f"{type(strategy).__name__} has no KL divergence over a {type(base).__name__}.\n"
            "Build it on VariationalStrategy, UnwhitenedVariationalStrategy or CiqVariationalStrategy."
        )
    q, basis = whitened_basis(base, strategy.inducing_points, strategy._covary_keywords)
    if q.root is None:
        return basis.new_zeros(())
    b, mean, root = basis.mT @ cast_like(weights, basis), cast_like(q.mean, basis), cast_like(q.root, basis)
    shift = root @ (root.mT @ b)
    return (shift * (mean + (shift - b) / 2)).sum((-2, -1))
