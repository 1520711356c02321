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
from covary.linalg import NeighborIndex
from covary.solvers.implicit.solver import as_float64
from covary.solvers.members import batch_indices, batch_member
from covary.solvers.protocol import Conditional, Score, Solver, Tangents
from covary.solvers.vecchia.density import Conditioning, log_density
from covary.solvers.vecchia.fused import Fused
from covary.solvers.vecchia.gathering import (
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
_LAST_GAIN = 0.02  # in nats, so that the result is within a fifth of a standard error of the optimum


class _Plan(NamedTuple):
    """The conditioning sets, and what they were found from."""

    points: Tensor
    observed: Tensor
    order: Tensor
    """The rows of the observed points, from coarse to fine."""
    places: NeighborIndex
    """Their places, in that order."""
    share: tuple[int | None, int, int]
    """The size of the minibatch, this process's rank, and the number of processes."""
    sets: Conditioning


class _Plans(dict[tuple[Any, ...], Any]):
    """Plans or conditioning sets, for each member of a batch. A copy or a pickle of it is empty."""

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
    _kept: _Plans | None = field(default=None, repr=False, kw_only=True, compare=False)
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
        early, last = (_FIT_TOLERANCE, min(_FIT_TOLERANCE, _LAST_GAIN / count)) if batches[0] else (0.0, 0.0)
        steps = [*((size, early) for size in (batches[0], *batches)), (None, last)]
        stages: list[Solver] = [replace(self, _minibatch=size, _tolerance=gain, _kept=_Plans()) for size, gain in steps]
        for stage in stages:  # while the metric stays the same, each takes up the work of the one before
            object.__setattr__(stage, "_plans", self._plans)
        return stages

    def log_density(self, covariance: Covariance, residual: Tensor) -> Tensor:
        require_pointwise(covariance)
        wide, column = as_float64(covariance, residual)
        with uncaptured():
            batch = broadcast_shapes(wide.detach().batch_shape, column.shape[:-2])
        found = torch.stack(
            [self._of_member(member_of(wide, i), batch_member(column, i, 2)[:, 0], i) for i in batch_indices(batch)]
        )
        return cast_to(found.reshape(batch), residual.device, widest_dtype(covariance.dtype, residual.dtype))

    def score(self, covariance: Covariance, residual: Tensor, tangents: Tangents) -> Score | None:
        """For the built-in kernels on a CPU, with the sum of each conditional's information (Guinness 2021)."""
        require_pointwise(covariance)
        fused = Fused.of(covariance, min(self.neighbors + 1, len(residual)))
        return None if fused is None else fused.score(residual, self._sets(covariance, ()).terms(), tangents)

    def _of_member(self, covariance: Covariance, residual: Tensor, position: tuple[int, ...]) -> Tensor:
        return log_density(covariance, residual, self._sets(covariance, position))

    def _sets(self, covariance: Covariance, position: tuple[int, ...]) -> Conditioning:
        """Those that a stage of a fit has kept, or else those for the covariance as it is now."""
        kept = _Plans() if self._kept is None else self._kept
        share = self._minibatch, *processes.rank_and_size()
        if (key := (position, covariance.shape[-1], covariance.device, share)) not in kept:
            with detached_for_search(covariance) as plain:
                plan = self._plans[position] = self._plan(plain, share, self._plans.get(position))
            kept[key] = plan.sets
        return kept[key]

    def _plan(self, covariance: Covariance, share: tuple[int | None, int, int], old: _Plan | None) -> _Plan:
        """A plan for these points, with as much of the ``old`` one as still fits them."""
        points, observed = Metric.of(covariance).points(covariance), observed_rows(covariance)
        if old is not None and torch.equal(points, old.points) and torch.equal(observed, old.observed):
            if old.share == share and old.sets.first.device == covariance.device:
                return old
            order, index = old.order, old.places
        else:
            require_batch_support(covariance)
            places = untied(points[observed])  # a missing target's density is one
            order = coarse_to_fine(places)
            order, index = observed[order], NeighborIndex(places[order])
        start = min(self.neighbors + 1, len(order))
        rows = torch.arange(start, len(order), device="cpu")
        if self._minibatch is not None:  # evenly through the order, so that every scale has its share
            rows = rows[:: max(len(rows) // self._minibatch, 1)]
        weight, rows = (len(order) - start) / max(len(rows), 1), rows[share[1] :: share[2]].contiguous()
        blocks = order.int()[torch.cat([index.earlier(rows, start - 1), rows.int().unsqueeze(-1)], -1)]
        sets = Conditioning(order[:start].to(covariance.device), blocks.to(covariance.device), weight)
        return _Plan(points, observed, order, index, share, sets)

    def condition(self, covariance: Covariance, residual: Tensor) -> Conditional:
        require_pointwise(covariance)
        return NeighborConditional(*as_float64(covariance, residual), self.prediction_neighbors or 4 * self.neighbors)
