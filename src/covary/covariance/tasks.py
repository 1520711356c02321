"""Covariances over several tasks at each point. Row ``i * t + a`` is task a at point i."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from covary._runtime.capture import static_shape
from covary._runtime.tensors import broadcast_shapes, diagonal_of, identity_mask
from covary.covariance.base import Covariance, Span
from covary.covariance.leaf import Leaf, Wrapper, same_span
from covary.covariance.pairwise import Formula, Pairs
from covary.covariance.stored import Constant, Diagonal


class Identity(Diagonal):
    """A diagonal that is known to be all ones."""


class TaskBlock(Constant):
    """The ``[..., t, t]`` covariance between tasks, which is the same at every pair of points."""

    is_tileable = False

    def compute_diagonal(self) -> Tensor:
        return diagonal_of(self.tensor)

    @property
    def mT(self) -> Covariance:
        return type(self)(self.tensor.transpose(-1, -2))


class DiagonalTaskBlock(TaskBlock):
    """A task block that is known to be diagonal."""

    @classmethod
    def of(cls, diagonal: Tensor) -> TaskBlock:
        """From its ``diagonal [..., t]``."""
        return cls(diagonal.unsqueeze(-1) * identity_mask(diagonal).to(diagonal.dtype))


class Kronecker(Covariance):
    """``points ⊗ block``. If ``per_task``, each task has its own matrix on dimension -3 of ``points``."""

    def __init__(self, points: Covariance, block: Covariance, per_task: bool = False) -> None:
        self.points, self.block, self.per_task = points, block, per_task
        self.tasks = static_shape(block.first_tensor())[-1]

    @classmethod
    def independent(cls, points: Covariance, like: Tensor) -> Kronecker:
        """Tasks that do not covary, from ``points [..., t, n, m]``. ``like`` is any ``[t]`` tensor."""
        return cls(points, DiagonalTaskBlock.of(torch.ones_like(like)), per_task=True)

    def compute_shape(self) -> torch.Size:
        *batch, rows, columns = self.points.shape
        batch = batch[:-1] if self.per_task else batch
        return torch.Size((*broadcast_shapes(batch, self.block.batch_shape), rows * self.tasks, columns * self.tasks))

    def compute_dense(self) -> Tensor:
        points = self.points.to_dense()
        points = points.transpose(-3, -2) if self.per_task else points.unsqueeze(-2)
        entries = points.unsqueeze(-1) * self.block.compute_dense()[..., None, :, None, :]
        return entries.flatten(-2).flatten(-3, -2)

    def compute_diagonal(self) -> Tensor:
        points = self.points.diagonal()
        points = points.transpose(-2, -1) if self.per_task else points.unsqueeze(-1)
        return (points * self.block.compute_diagonal().unsqueeze(-2)).flatten(-2)

    def has_fast_matmul(self) -> bool:
        return not self.per_task or isinstance(self.block, DiagonalTaskBlock)

    def fast_matmul(self, other: Tensor) -> Tensor:
        mixed = self.block.compute_dense().to(other.dtype).unsqueeze(-3) @ other.unflatten(-2, (-1, self.tasks))
        if self.per_task:
            return self.points.matmul(mixed.transpose(-3, -2)).transpose(-3, -2).flatten(-3, -2)
        return self.points.matmul(mixed.flatten(-2)).unflatten(-1, (self.tasks, -1)).flatten(-3, -2)

    def leaves(self) -> Iterator[Leaf]:
        yield from self.points.leaves()
        yield from self.block.leaves()

    def map_leaves(self, change: Callable[[Leaf], Covariance]) -> Covariance:
        return Kronecker(self.points.map_leaves(change), self.block.map_leaves(change), self.per_task)

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        whole_rows, whole_columns = self._whole_points(rows), self._whole_points(columns)
        if whole_rows is not None and whole_columns is not None:
            return Kronecker(self.points.submatrix(whole_rows, whole_columns), self.block, self.per_task)
        # Any other choice is an entrywise product of repeated points and looked-up tasks.
        block = self.block.compute_dense()
        left, right = (
            torch.arange(size, device=block.device)[span]
            for size, span in zip(self.matrix_shape, (rows, columns), strict=True)
        )
        points = left // self.tasks
        entries = self.points.submatrix(points, points if same_span(rows, columns) else right // self.tasks)
        one_hot = torch.eye(self.tasks, dtype=block.dtype, device=block.device)
        row_tasks, column_tasks = one_hot[left % self.tasks], one_hot[right % self.tasks]
        if self.per_task:
            own = Formula(Pairs.inner, row_tasks.T.unsqueeze(-1), torch.ones_like(column_tasks[:, :1]))
            entries = (entries * own).sum(-3)
        return entries * Formula(Pairs.inner, row_tasks @ block, column_tasks)

    def _whole_points(self, span: Span) -> slice | None:
        """The points that a span covers, if it takes all the tasks of each."""
        if not isinstance(span, slice) or span.step not in (None, 1):
            return None
        if any(end is not None and end % self.tasks for end in (span.start, span.stop)):
            return None
        return slice(*(None if end is None else end // self.tasks for end in (span.start, span.stop)))


class BlockDiagonal(Wrapper):
    """Independent tasks in the other layout, one after another: the diagonal blocks are ``inner [..., t, n, m]``."""

    def __init__(self, inner: Covariance) -> None:
        self.inner = inner

    def interleaved(self) -> Kronecker:
        """The same blocks, with row i of block a at ``i * t + a``."""
        return Kronecker.independent(self.inner, self.inner.zero_scalar().expand(self.inner.shape[-3]))

    def compute_shape(self) -> torch.Size:
        *batch, tasks, rows, columns = self.inner.shape
        return torch.Size((*batch, tasks * rows, tasks * columns))

    def compute_dense(self) -> Tensor:
        blocks = self.inner.to_dense()
        own = identity_mask(blocks.new_ones(static_shape(blocks)[-3])).to(blocks.dtype)
        return (blocks.unsqueeze(-2) * own[:, None, :, None]).flatten(-2).flatten(-3, -2)

    def compute_diagonal(self) -> Tensor:
        return self.inner.diagonal().flatten(-2)

    def has_fast_matmul(self) -> bool:
        return True

    def fast_matmul(self, other: Tensor) -> Tensor:
        return self.inner.matmul(other.unflatten(-2, (self.inner.shape[-3], -1))).flatten(-3, -2)

    def rescaled(self, rows: Tensor, columns: Tensor) -> Covariance:
        sides = (side.unflatten(-1, (self.inner.shape[-3], -1)) for side in (rows, columns))
        return BlockDiagonal(self.inner.rescaled(*sides))

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        if same_span(rows, slice(None)) and same_span(columns, rows):
            return self
        tasks, *sizes = self.inner.shape[-3:]
        left, right = (torch.arange(n * tasks, device=self.device).view(n, tasks).T.flatten() for n in sizes)
        left = left[rows]
        symmetric = same_span(rows, columns) and self.inner.is_square
        return self.interleaved().submatrix(left, left if symmetric else right[columns])
