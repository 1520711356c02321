"""The density as a product of small conditionals (Vecchia 1988), with its gradient in closed form.

For a point and its neighbours, let ``u`` be 1 at the point and minus the kriging weights at the others, and let ``a``
be the neighbours' ``K^-1 r``. The error ``e = u.r`` has the variance ``v = u^T K u``, and ``de = -a^T dK u``.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary import _group, linalg
from covary._tensors import broadcast_shapes
from covary.covariance import Covariance
from covary.solvers.cholesky import Cholesky
from covary.solvers.implicit import ImplicitSolver
from covary.solvers.protocol import Conditional, Solver
from covary.solvers.vecchia.gathering import among, at, by_point, member, positions, require_batches, require_pointwise
from covary.solvers.vecchia.metric import Metric
from covary.solvers.vecchia.neighbours import coarse_to_fine, nearest_earlier, untied
from covary.solvers.vecchia.posterior import Local, block_size

_MINIBATCHES = (1000, 4000, 16_000, 64_000)


class _Plan(NamedTuple):
    """What depends on what. Positions are those of the data."""

    points: Tensor
    first: Tensor
    """The points that have too few before them, and are taken together."""
    blocks: Tensor
    """``[b, neighbors + 1]``: each further point after its neighbours, for this process's share of them."""
    weight: float
    """How many points each of those stands for."""
    group: tuple[int, int]


class _Plans(dict[tuple[int, ...], _Plan]):
    """The last plan for each member of a batch. A copy or a pickle of it is empty."""

    def __reduce__(self) -> Any:
        return _Plans, ()


@dataclass(frozen=True)
class Vecchia(ImplicitSolver):
    """Each point is conditioned on its nearest neighbours alone, in O(n neighbors^3) time and O(n neighbors) memory.

    Nearness is measured in the kernel's lengthscales. With all points as neighbours it is exact.

    Args:
        neighbors: How many of the earlier points, in an order from coarse to fine, each observation depends on.
        prediction_neighbors: How many observations each prediction uses. By default twice as many.
    """

    neighbors: int = 30
    prediction_neighbors: int | None = None
    _minibatch: int | None = field(default=None, repr=False, kw_only=True)
    _holds: bool = field(default=False, repr=False, kw_only=True)
    _plans: _Plans = field(default_factory=_Plans, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        counts = self.neighbors, 1 if self.prediction_neighbors is None else self.prediction_neighbors
        if any(not isinstance(count, int) or count < 1 for count in counts):
            raise ValueError(f"The numbers of neighbours must be positive whole numbers, in {self}.")

    def stages(self, count: int) -> list[Solver]:
        """Growing minibatches, then all points. Each stage keeps its first neighbours, or its objective would jump."""
        sizes = [size for size in _MINIBATCHES if 2 * size <= count] or [None]
        return [replace(self, _minibatch=size, _holds=True) for size in (sizes[0], *sizes, None)]

    def _density(self, covariance: Covariance, column: Tensor, learns: bool) -> tuple[Tensor, Tensor | None]:
        require_pointwise(covariance)
        batch = broadcast_shapes(covariance.batch_shape, column.shape[:-2])
        found = [self._one(member(covariance, i), at(column, i, 2)[:, 0], i, learns) for i in positions(batch)]
        values, stand_ins = (torch.stack(each).reshape(batch) for each in zip(*found, strict=True))
        return values, stand_ins if learns else None

    def _one(
        self, covariance: Covariance, residual: Tensor, position: tuple[int, ...], learns: bool
    ) -> tuple[Tensor, Tensor]:
        covariance = covariance._rewrite(lambda leaf: leaf._settled())
        plan, tensors = self._plan(covariance, position), [residual, *covariance._tensors()]
        totals = [torch.zeros_like(t) if learns and t.requires_grad else None for t in tensors]
        value = residual.new_zeros(())
        with _group.summing([value, *(total for total in totals if total is not None)]):
            for index in (
                plan.blocks.split(block_size(plan.blocks.shape[-1], residual.device)) if len(plan.blocks) else ()
            ):
                value += _conditionals(covariance, tensors, totals, index.to(residual.device).long())
        first = plan.first.to(residual.device)
        head = Cholesky().log_density(among(covariance, first), residual[first])
        linear = sum((t * total).sum() for t, total in zip(tensors, totals, strict=True) if total is not None)
        return head.detach() + plan.weight * value, head + plan.weight * linear

    def _plan(self, covariance: Covariance, position: tuple[int, ...]) -> _Plan:
        plan, group, count = self._plans.get(position), _group.current(), covariance.shape[-1]
        plan = plan if plan is not None and (len(plan.points), plan.group) == (count, group) else None
        if plan is not None and self._holds:
            return plan
        points = Metric.of(covariance).points(covariance)
        if plan is not None and torch.equal(points, plan.points):
            return plan
        require_batches(covariance)
        places, start = untied(points), min(self.neighbors + 1, count)
        order, rows = coarse_to_fine(places), torch.arange(start, count, device="cpu")
        if self._minibatch is not None:  # evenly through the order, so that every scale has its share
            rows = rows[:: max(len(rows) // self._minibatch, 1)]
        weight, rows = (count - start) / max(len(rows), 1), rows[group[0] :: group[1]].contiguous()
        earlier = nearest_earlier(places[order], rows, start - 1) if len(rows) else rows.new_empty(0, start - 1).int()
        blocks = order.int()[torch.cat([earlier, rows.int().unsqueeze(-1)], -1)]
        self._plans[position] = plan = _Plan(points, order[:start], blocks, weight, group)
        return plan

    def _condition(self, covariance: Covariance, column: Tensor, like: Tensor) -> Conditional:
        require_pointwise(covariance)
        return Local(covariance, column, self.prediction_neighbors or 2 * self.neighbors)


def _conditionals(covariance: Covariance, tensors: list[Tensor], totals: list[Tensor | None], index: Tensor) -> Tensor:
    """The sum of the log densities of the last points in ``index [b, k]``. Its gradients are added to ``totals``."""
    gathered = [True, *by_point(covariance)]
    pieces = [t.detach()[index] if pointwise else t.detach() for t, pointwise in zip(tensors, gathered, strict=True)]
    learned = [i for i, total in enumerate(totals) if total is not None]
    for i in learned:
        pieces[i].requires_grad_()
    matrix = covariance._over(pieces[1:]).to_dense()
    with torch.no_grad():
        factor = linalg.cholesky(matrix)
        whitened = linalg.solve_lower(factor, pieces[0].unsqueeze(-1))
        error = whitened[:, -1:].clone()  # in standard deviations
        value = -0.5 * (error.square().sum() + len(index) * math.log(2 * math.pi)) - factor[:, -1, -1].log().sum()
        if not learned:
            return value
        sides = torch.cat([torch.zeros_like(whitened), whitened], -1)
        sides[:, -1, 0], sides[:, -1, 1] = 1, 0
        u, a = torch.linalg.solve_triangular(factor.mT, sides, upper=True).split(1, -1)  # u over the root of v
        slopes = [-(error * u).squeeze(-1), (u * (error.square() - 1) / 2 + a * error) * u.mT]
    outputs = [
        (output, slope) for output, slope in zip((pieces[0], matrix), slopes, strict=True) if output.requires_grad
    ]
    torch.autograd.backward(*zip(*outputs, strict=True), inputs=[pieces[i] for i in learned])
    for total, piece, pointwise in zip(totals, pieces, gathered, strict=True):
        if total is not None and piece.grad is not None:
            total.index_add_(0, index.flatten(), piece.grad.flatten(0, 1)) if pointwise else total.add_(piece.grad)
    return value
