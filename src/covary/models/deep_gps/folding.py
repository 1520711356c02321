"""Samples of a layer's inputs as one long set of points, for which ``Kzz`` is built and factorized once."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from covary._runtime.randomness import forked_rng
from covary.covariance import Covariance, Leaf, Span, Stack
from covary.distributions import MultivariateNormal
from covary.models.approximate_gp import ApproximateGP
from covary.posterior.pairing import Route, choose_route
from covary.posterior.prior import prior_at
from covary.variational import UnwhitenedVariationalStrategy, VariationalStrategy


def can_fold(layer: ApproximateGP) -> bool:
    """Whether the layer's points neither influence each other nor cost their square."""
    strategy = layer.variational_strategy
    if type(strategy) not in (VariationalStrategy, UnwhitenedVariationalStrategy):  # others may read the batch
        return False
    points = strategy.inducing_points.detach()
    with torch.no_grad(), forked_rng(points.device):
        prior = prior_at(layer, points)
        return prior.outputs_per_point == 1 and choose_route(partial(prior_at, layer), prior, [points]) is Route.PAIRED


def folded(function: Callable[[Tensor], MultivariateNormal], samples: Tensor) -> MultivariateNormal:
    """``function(samples)`` for ``samples [S, ..., n, d]``, by one call on ``[..., S n, d]``."""
    count, rows = samples.shape[0], samples.shape[-2]
    joint = function(samples.movedim(0, -3).flatten(-3, -2))
    return joint.with_moments(_unfolded(joint.loc, count, rows), _BySample(joint.lazy_covariance, count, rows))


def _unfolded(flat: Tensor, count: int, rows: int) -> Tensor:
    return flat.unflatten(-1, (count, rows)).movedim(-2, 0)


class _BySample(Covariance):
    """The diagonal blocks of ``[..., S n, S n]``, as ``[S, ..., n, n]``."""

    def __init__(self, joint: Covariance, count: int, rows: int) -> None:
        self.joint, self.count, self.rows = joint, count, rows

    def compute_shape(self) -> torch.Size:
        return torch.Size((self.count, *self.joint.batch_shape, self.rows, self.rows))

    def _blocks(self) -> Covariance:
        spans = [slice(i * self.rows, (i + 1) * self.rows) for i in range(self.count)]
        rank = len(self.joint.batch_shape)
        return Stack(*[self.joint.submatrix(span, span) for span in spans]).permute(
            rank, *range(rank), rank + 1, rank + 2
        )

    def compute_dense(self) -> Tensor:
        return self._blocks().to_dense()

    def compute_diagonal(self) -> Tensor:
        return _unfolded(self.joint.diagonal(), self.count, self.rows)

    def leaves(self) -> Iterator[Leaf]:
        return self.joint.leaves()

    def map_leaves(self, change: Callable[[Leaf], Covariance]) -> Covariance:
        return _BySample(self.joint.map_leaves(change), self.count, self.rows)

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        return self._blocks().submatrix(rows, columns)
