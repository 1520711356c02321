"""Tasks that share nothing, as a batch of t single-task problems ``K_a + d_a I``: O(t n^3), or less at low rank."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from covary.covariance import Covariance
from covary.covariance.batch_ops import Expansion
from covary.covariance.branches import Rearranged
from covary.covariance.structure import Structure, analyze
from covary.covariance.tasks import DiagonalTaskBlock, Kronecker
from covary.solvers.multitask.factors import as_products, by_task
from covary.solvers.protocol import Conditional, Solver


@dataclass(frozen=True)
class IndependentTasks(Solver):
    """``choose`` gives the solver for the batch."""

    choose: Callable[[Covariance], Solver]

    def accepts(self, structure: Structure) -> bool:
        return _are_independent(structure)

    def log_density(self, covariance: Covariance, residual: Tensor) -> Tensor:
        batch = _as_batch(covariance, residual)
        return self.choose(batch[0]).log_density(*batch).sum(-1)

    def condition(self, covariance: Covariance, residual: Tensor) -> Conditional:
        batch = _as_batch(covariance, residual)
        return _EachTask(self.choose(batch[0]).condition(*batch))


def _are_independent(structure: Structure) -> bool:
    tasks = structure.tasks
    return tasks is not None and tasks.signal.per_task and isinstance(tasks.noise, DiagonalTaskBlock)


def _as_batch(covariance: Covariance, residual: Tensor) -> tuple[Covariance, Tensor]:
    """The covariance as ``[..., t, n, n]``, and the residual as ``[..., t, n]``."""
    tasks = analyze(covariance).tasks
    assert tasks is not None
    each = by_task(residual, tasks.signal.tasks).transpose(-1, -2)
    return tasks.signal.points.add_diagonal(tasks.noise.compute_diagonal().unsqueeze(-1)), each


class _EachTask(Conditional):
    """The conditional of the batch, with its predictions interleaved by task."""

    def __init__(self, batch: Conditional) -> None:
        super().__init__()
        self.batch, self.needs_float64, self.traits = batch, batch.needs_float64, batch.traits

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        test, mixed = as_products(prior, cross)
        points = test.points
        while (
            not self.traits.needs_points and isinstance(points, Rearranged) and isinstance(points.operation, Expansion)
        ):
            points = points.inner  # a graph always expands the batch, which hides a low rank
        shift, covariance = self.batch.predict(points, mixed.points)
        return shift.transpose(-1, -2).flatten(-2), Kronecker(covariance, test.block, per_task=True)

    def with_observations(self, covariance: Covariance, residual: Tensor) -> Conditional | None:
        if not _are_independent(analyze(covariance)):
            return None
        batch = self.batch.with_observations(*_as_batch(covariance, residual))
        return None if batch is None else _EachTask(batch)

    def for_mean(self) -> Conditional:
        return _EachTask(self.batch.for_mean())

    def for_paired(self, prior: Covariance) -> Conditional:
        return _EachTask(self.batch.for_paired(as_products(prior)[0].points))
