"""The multivariate normal over several tasks at each point."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from covary._runtime.capture import capturing, static_shape
from covary._runtime.checks import observed_targets
from covary._runtime.tensors import arange_like
from covary.covariance import Covariance, Stack, as_covariance, expand_index
from covary.covariance.tasks import BlockDiagonal, DiagonalTaskBlock, Kronecker
from covary.distributions.multivariate_normal import MultivariateNormal, Origin
from covary.distributions.recomputing import keeps_recomputation
from covary.errors import ShapeError
from covary.solvers.problem import Problem


def _broadcast_mean(mean: Tensor, covariance: Covariance) -> Tensor:
    """The mean broadcast to ``[..., n, t]``. ``[1, 1]`` is read as ``[n, 1]`` at one point, as a forward gives it."""
    if mean.dim() < 2:
        raise ShapeError(f"A multitask mean must be [..., points, tasks], but has shape {tuple(mean.shape)}.")
    *batch, points, tasks = static_shape(mean)
    size, expanded = covariance.shape[-1], mean
    if tasks == 1 and points != 0:
        expanded = mean.expand(*[-1] * (len(batch) + 1), size // mean.shape[-2])
    elif points == 1 and tasks != 0:
        expanded = mean.expand(*[-1] * len(batch), size // tasks, -1)
    if not capturing() and expanded.shape[-2:].numel() != size:
        raise ShapeError(
            f"A multitask mean of shape {tuple(mean.shape)} needs a covariance of shape "
            f"[..., {points * tasks}, {points * tasks}], not {tuple(covariance.shape)}.\n"
            f"Use a MultitaskKernel with num_tasks={tasks}, or expand the mean to [..., points, tasks]."
        )
    return expanded


class MultitaskMultivariateNormal(MultivariateNormal):
    """A joint normal over t tasks at n points. Its mean, variance and samples are ``[..., n, t]``.

    Args:
        mean: ``[..., n, t]``, or ``[..., n, 1]`` if the tasks share it, or ``[..., 1, t]`` if the points do.
        covariance_matrix: ``[..., n t, n t]``.
        validate_args: Accepted for compatibility.
        interleaved: Whether task a at point i is row ``i * t + a``, or else row ``a * n + i``.

    Examples:
        >>> import torch
        >>> from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
        >>> batch = MultivariateNormal(torch.zeros(2, 5), torch.eye(5))
        >>> joint = MultitaskMultivariateNormal.from_batch_mvn(batch)
        >>> joint.mean.shape, joint.covariance_matrix.shape
        (torch.Size([5, 2]), torch.Size([10, 10]))
    """

    support = torch.distributions.constraints.independent(torch.distributions.constraints.real, 2)
    _covary_twin: tuple[Tensor, Any] | None = None

    def __init__(
        self, mean: Tensor, covariance_matrix: Any, validate_args: bool = False, interleaved: bool = True
    ) -> None:
        covariance_matrix = as_covariance(covariance_matrix)
        mean = _broadcast_mean(mean, covariance_matrix)
        self.outputs_per_point, self._interleaved = static_shape(mean)[-1], interleaved
        super().__init__(self._covary_flatten(mean), covariance_matrix)

    @classmethod
    @keeps_recomputation
    def from_batch_mvn(cls, batch_mvn: MultivariateNormal, task_dim: int = -1) -> Self:
        """Independent, interleaved tasks, from the batch dimension ``task_dim`` of the normal ``batch_mvn``."""
        rank = batch_mvn.loc.dim() - 1
        if not -rank <= task_dim < rank:
            raise ValueError(f"task_dim={task_dim} is not in the batch shape {tuple(batch_mvn.batch_shape)}.")
        order = [*(dim for dim in range(rank) if dim != task_dim % rank), task_dim % rank]
        mean = batch_mvn.loc.permute(*order[:-1], rank, order[-1])
        return cls.from_task_covariances(mean, batch_mvn.lazy_covariance_matrix.permute(*order, rank, rank + 1))

    @classmethod
    def from_independent_mvns(cls, mvns: Sequence[MultivariateNormal]) -> Self:
        """Independent tasks, one from each of the normals ``mvns`` over n points. The result is not interleaved."""
        if len(mvns) < 2 or (not capturing() and len({mvn.event_shape for mvn in mvns}) > 1):
            raise ShapeError(
                f"Expected two or more normals over as many points, not {[tuple(m.event_shape) for m in mvns]}."
            )
        mean = torch.stack(torch.broadcast_tensors(*[mvn.loc for mvn in mvns]), -1)
        return cls.from_task_covariances(mean, Stack(*[mvn.lazy_covariance for mvn in mvns])).in_other_layout()

    @classmethod
    def from_repeated_mvn(cls, mvn: MultivariateNormal, num_tasks: int) -> Self:
        """``num_tasks`` independent tasks that each have the distribution ``mvn``."""
        return cls.from_batch_mvn(mvn.expand((num_tasks, *mvn.batch_shape)), task_dim=0)

    @classmethod
    def from_task_covariances(cls, mean: Tensor, covariances: Covariance) -> Self:
        """Independent, interleaved tasks, from ``mean [..., n, t]`` and lazy ``covariances [..., t, n, n]``."""
        return cls(mean, Kronecker.independent(covariances, mean.new_ones(static_shape(mean)[-1])))

    # The two layouts.

    @property
    def _covary_interleaved(self) -> Self | None:
        """The interleaved distribution that this one was made from, unless ``loc`` has been assigned since."""
        twin = self._covary_twin
        return twin[1] if twin is not None and twin[0] is self.loc else None

    @_covary_interleaved.setter
    def _covary_interleaved(self, twin: Self | None) -> None:
        self._covary_twin = None if twin is None else (self.loc, twin)

    def shaped_like_mean(self, flat: Tensor) -> Tensor:
        *batch, size = flat.shape
        if self._interleaved:
            return flat.reshape(*batch, size // self.outputs_per_point, self.outputs_per_point)
        return flat.reshape(*batch, self.outputs_per_point, size // self.outputs_per_point).transpose(-1, -2)

    def _covary_flatten(self, tensor: Tensor) -> Tensor:
        """``[..., n, t]`` as ``[..., n t]``, in the order of the covariance's rows."""
        return (tensor if self._interleaved else tensor.transpose(-1, -2)).flatten(-2)

    def with_moments(self, loc: Tensor, covariance: Covariance, origin: Origin | None = None) -> Self:
        other = super().with_moments(loc, covariance, origin)
        interleaved = self._covary_interleaved if loc is self.loc and covariance is self.lazy_covariance else None
        other._covary_interleaved = (
            None
            if interleaved is None
            else interleaved.with_moments(interleaved.loc, interleaved.lazy_covariance, origin)
        )
        return other

    def in_other_layout(self) -> Self:
        """The same distribution, task by task if it is interleaved, and the reverse.

        A task-by-task result keeps a reference to the interleaved one, whose covariance has the Kronecker structure.
        """
        if self._covary_interleaved is not None:
            return self._covary_interleaved
        order = self.shaped_like_mean(arange_like(self.loc.flatten(0, -2)[0] if self.loc.dim() > 1 else self.loc))
        order = (order.transpose(0, 1) if self._interleaved else order).flatten()
        other = self.with_moments(self.loc[..., order], _reordered(self, order))
        other._interleaved, other._covary_interleaved = not self._interleaved, self if self._interleaved else None
        return other

    def as_interleaved(self) -> Self:
        return self if self._interleaved else self.in_other_layout()

    def in_layout_of(self, other: MultitaskMultivariateNormal) -> Self:
        return self if self._interleaved == other._interleaved else self.in_other_layout()

    # Moments.

    @property
    def num_tasks(self) -> int:
        """t, the last dimension of the mean."""
        return self.outputs_per_point

    @property
    def event_shape(self) -> torch.Size:
        return self.mean.shape[-2:]

    @property
    def mean(self) -> Tensor:
        return self.shaped_like_mean(self.loc) if self._covary_interleaved is None else self._covary_interleaved.mean

    mode = mean

    @property
    def variance(self) -> Tensor:
        return (
            self.shaped_like_mean(super().variance)
            if self._covary_interleaved is None
            else self._covary_interleaved.variance
        )

    def to_data_independent_dist(self, jitter_val: float = 1e-4) -> MultivariateNormal:  # type: ignore[override]
        """A batch of n normals, each over the t tasks at one point, with ``jitter_val`` added to its variances."""
        covariance, spans = (
            self.as_interleaved().lazy_covariance_matrix,
            [slice(a, None, self.outputs_per_point) for a in range(self.outputs_per_point)],
        )
        blocks = [
            torch.stack([covariance.submatrix(rows, columns).diagonal() for columns in spans], -1) for rows in spans
        ]
        each = MultivariateNormal(self.mean, torch.stack(blocks, -2)).add_jitter(jitter_val)
        each._covary_is_over_tasks = True
        return each

    # Density and samples.

    def problem_for(self, targets: Tensor, name: str) -> Problem:
        if not capturing() and self._interleaved and targets.shape == self.loc.shape[-1:]:  # in the order of the rows
            targets = self.shaped_like_mean(targets)
        if not capturing() and targets.shape[-2:] != self.event_shape:
            raise ShapeError(
                f"{name} has shape {tuple(targets.shape)}, but there are {self.event_shape[0]} points and "
                f"{self.outputs_per_point} tasks.\nGive one row for each point and one column for each task."
            )
        observed_targets(targets, self.mean, name)  # so that an error gives the row and the task
        by_point = self.as_interleaved()
        return MultivariateNormal.problem_for(by_point, targets.flatten(-2), name)

    def get_base_samples(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return super().get_base_samples(sample_shape).unflatten(-1, self.event_shape)

    def rsample(self, sample_shape: Sequence[int] = (), base_samples: Tensor | None = None) -> Tensor:
        covariance = (self if self._covary_interleaved is None else self._covary_interleaved).lazy_covariance
        if base_samples is None and isinstance(covariance, Kronecker) and covariance.per_task:
            # Independent tasks cost t n^3 as a batch, which is also the order in which GPyTorch draws them.
            each = MultivariateNormal(self.mean.transpose(-1, -2), covariance.points)
            return each.rsample(sample_shape).transpose(-1, -2)
        return self.shaped_like_mean(
            super().rsample(sample_shape, None if base_samples is None else base_samples.flatten(-2))
        )

    # Indexing and arithmetic.

    @keeps_recomputation
    def __getitem__(self, idx: Any) -> Any:
        """The marginal of ``mean[idx]``: multitask if both points and tasks are left, and otherwise ordinary."""
        source, mean = self.as_interleaved(), self.mean[idx]
        *batch, points, tasks = parts = expand_index(idx, self.loc.dim() + 1)
        flat = MultivariateNormal(source.loc, source.lazy_covariance)
        flat.origin = self.origin
        position = torch.arange(source.loc.numel(), device=mean.device).view(self.mean.shape)
        plain = all(isinstance(part, slice | int) for part in batch) and points is not None and tasks is not None
        both_left = mean.dim() >= 2 and not any(isinstance(part, int) for part in (points, tasks))
        both_left &= sum(isinstance(part, Tensor) for part in parts[-2:]) < 2
        if all(isinstance(part, slice) and part == slice(None) for part in (points, tasks)):
            part = flat[(*batch, slice(None))]
        elif plain and not (isinstance(points, int) and isinstance(tasks, int)):
            part = flat[(*batch, position.reshape(-1, *self.event_shape)[0][points, tasks].flatten())]
        else:
            chosen = position[idx].flatten(-2) if both_left else position[idx]
            part = flat[torch.unravel_index(chosen, source.loc.shape)]
        if not both_left:
            return part
        result = type(self)(mean, part.lazy_covariance)
        result.origin = part.origin
        return result.in_layout_of(self)

    def _covary_operand(self, other: Any) -> Any:
        """The other operand of a sum or product, in this distribution's flat layout."""
        if isinstance(other, MultitaskMultivariateNormal):
            return other.in_layout_of(self)
        if isinstance(other, Tensor) and other.dim():
            return self._covary_flatten(other.expand(*other.shape[:-2], *self.event_shape))
        return other

    def __add__(self, other: MultivariateNormal | Tensor | float) -> Self:
        return super().__add__(self._covary_operand(other))

    def __mul__(self, other: Tensor | float) -> Self:
        return super().__mul__(self._covary_operand(other))

    __radd__, __rmul__ = __add__, __mul__


def _reordered(normal: MultitaskMultivariateNormal, order: Tensor) -> Covariance:
    """The covariance in the other layout, in which independent tasks are still known to be independent."""
    covariance, tasks = normal.lazy_covariance, normal.num_tasks
    if not normal._interleaved and isinstance(covariance, BlockDiagonal) and covariance.inner.shape[-3] == tasks:
        return covariance.interleaved()
    if normal._interleaved and isinstance(covariance, Kronecker) and covariance.tasks == tasks:
        are_independent = covariance.per_task and isinstance(covariance.block, DiagonalTaskBlock)
        if are_independent:
            return BlockDiagonal(covariance.points)
    return covariance.submatrix(order, order)


@torch.distributions.kl.register_kl(MultitaskMultivariateNormal, MultitaskMultivariateNormal)
def _kl_divergence(p: MultitaskMultivariateNormal, q: MultitaskMultivariateNormal) -> Tensor:
    first, second = (MultivariateNormal(d.loc, d.lazy_covariance) for d in (p, q.in_layout_of(p)))
    return torch.distributions.kl_divergence(first, second)
