"""Vecchia's approximation (Vecchia 1988; Katzfuss and Guinness 2021), and the plan of which points depend on which.

In some order of the points, ``p(r) = prod_i p(r_i | all earlier r)``. Keeping only the k nearest of the earlier points
in each factor leaves n small Gaussian conditionals, which `density.py` computes as a batch.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary._runtime import processes, sizes
from covary._runtime.capture import uncaptured
from covary._runtime.tensors import broadcast_shapes, cast_to, widest_dtype
from covary.covariance import Covariance
from covary.linalg import earlier_neighbors
from covary.solvers.cholesky.solver import Cholesky
from covary.solvers.implicit.solver import as_float64
from covary.solvers.members import batch_indices, batch_member
from covary.solvers.protocol import Conditional, Solver
from covary.solvers.vecchia.density import sum_of_conditionals
from covary.solvers.vecchia.gathering import (
    blocks_among,
    detached_for_search,
    member_of,
    observed_rows,
    require_batch_support,
    require_pointwise,
)
from covary.solvers.vecchia.metric import Metric
from covary.solvers.vecchia.ordering import coarse_to_fine, untied
from covary.solvers.vecchia.posterior import NeighborConditional

_FIT_TOLERANCE = 1e-5  # for each point. A new search for neighbours moves the objective by more than that.


class _Plan(NamedTuple):
    """The conditioning sets. Indices are rows of the data."""

    points: Tensor
    observed: Tensor
    first: Tensor
    """The first points in the order. They have too few earlier points, and get one joint density."""
    blocks: Tensor
    """``[b, neighbors + 1]``: each further point after its neighbours, for this process's share of them."""
    weight: float
    """How many points each block stands for. It exceeds one in a minibatch."""
    group: tuple[int, int]
    """This process's rank, and the number of processes."""


class _Plans(dict[tuple[int, ...], _Plan]):
    """The last plan for each member of a batch. A copy or a pickle of it is empty."""

    def __reduce__(self) -> Any:
        return _Plans, ()


@dataclass(frozen=True)
class Vecchia(Solver):
    r"""Each point is conditioned on its k nearest neighbors alone, in $O(n k^3)$ time and $O(n k)$ memory.

    $$p(r) \approx \prod_i p(r_i \mid r_{N(i)})$$

    Distance is measured in the kernel's lengthscales. With all points as neighbors it is exact.

    Args:
        neighbors: k, the number of earlier points, in an order from coarse to fine, that each observation depends on.
        prediction_neighbors: The number of observations that each prediction uses. By default 4 k.

    Examples:
        >>> import covary
        >>> covariance, y = covary.kernels.MaternKernel()(torch.rand(20, 2)).add_jitter(0.1), torch.randn(20)
        >>> dense = covary.solvers.Cholesky().log_density(covariance, y)
        >>> torch.allclose(Vecchia(neighbors=19).log_density(covariance, y), dense, rtol=1e-3)
        True
    """

    neighbors: int = 30
    prediction_neighbors: int | None = None
    _tolerance: float = field(default=0.0, repr=False, kw_only=True)
    _minibatch: int | None = field(default=None, repr=False, kw_only=True)
    _keeps_plan: bool = field(default=False, repr=False, kw_only=True)
    _plans: _Plans = field(default_factory=_Plans, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        counts = self.neighbors, 1 if self.prediction_neighbors is None else self.prediction_neighbors
        if any(not isinstance(count, int) or count < 1 for count in counts):
            raise ValueError(f"The numbers of neighbours must be positive whole numbers, in {self}.")

    @property
    def fit_tolerance(self) -> float:  # type: ignore[override]
        """Positive only in the stages of a fit that starts from minibatches."""
        return self._tolerance

    def fit_stages(self, count: int) -> list[Solver]:
        """Growing minibatches, then all ``count`` points. A stage fixes its neighbors, or its objective would jump."""
        batches: list[Any] = [size for size in sizes.VECCHIA_MINIBATCHES if 2 * size <= count] or [None]
        fixed = replace(self, _keeps_plan=True, _tolerance=_FIT_TOLERANCE if batches[0] else 0.0)
        return [replace(fixed, _minibatch=size) for size in (batches[0], *batches, None)]

    def log_density(self, covariance: Covariance, residual: Tensor) -> Tensor:
        require_pointwise(covariance)
        wide, column = as_float64(covariance, residual)
        with uncaptured():
            batch = broadcast_shapes(wide.detach().batch_shape, column.shape[:-2])
        found = torch.stack(
            [self._of_member(member_of(wide, i), batch_member(column, i, 2)[:, 0], i) for i in batch_indices(batch)]
        )
        return cast_to(found.reshape(batch), residual.device, widest_dtype(covariance.dtype, residual.dtype))

    def _of_member(self, covariance: Covariance, residual: Tensor, position: tuple[int, ...]) -> Tensor:
        covariance = covariance.prepared()
        with detached_for_search(covariance) as plain:
            plan = self._plan(plain, position)
        first = plan.first.to(residual.device)
        head = Cholesky().log_density(blocks_among(covariance, first), residual[first])
        return head + plan.weight * sum_of_conditionals(covariance, residual, plan.blocks)

    def _plan(self, covariance: Covariance, position: tuple[int, ...]) -> _Plan:
        """The cached plan if it still fits the points, and otherwise a new ordering and neighbor search."""
        plan, group, count = self._plans.get(position), processes.rank_and_size(), covariance.shape[-1]
        plan = plan if plan is not None and (len(plan.points), plan.group) == (count, group) else None
        if plan is not None and self._keeps_plan:
            return plan
        points, observed = Metric.of(covariance).points(covariance), observed_rows(covariance)
        if plan is not None and torch.equal(points, plan.points) and torch.equal(observed, plan.observed):
            return plan
        require_batch_support(covariance)
        places, count = untied(points[observed]), len(observed)  # a missing target's density is one
        start = min(self.neighbors + 1, count)
        order, rows = coarse_to_fine(places), torch.arange(start, count, device="cpu")
        if self._minibatch is not None:  # evenly through the order, so that every scale has its share
            rows = rows[:: max(len(rows) // self._minibatch, 1)]
        weight, rows = (count - start) / max(len(rows), 1), rows[group[0] :: group[1]].contiguous()
        earlier = earlier_neighbors(places[order], rows, start - 1)
        order = observed[order]
        blocks = order.int()[torch.cat([earlier, rows.int().unsqueeze(-1)], -1)]
        self._plans[position] = plan = _Plan(points, observed, order[:start], blocks, weight, group)
        return plan

    def condition(self, covariance: Covariance, residual: Tensor) -> Conditional:
        require_pointwise(covariance)
        return NeighborConditional(*as_float64(covariance, residual), self.prediction_neighbors or 4 * self.neighbors)
