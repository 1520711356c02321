"""Leaves whose entry (i, j) is a function of the features of point i and point j."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import capturing, needs_plain_autograd, static_shape
from covary._runtime.tensors import broadcast_shapes, cast, common_dtype, has_float64
from covary.covariance.base import Covariance, Span, as_covariance
from covary.covariance.leaf import same_span
from covary.covariance.pairing import Anchor, NotPairable, Pairable


class Pairs(NamedTuple):
    """The pairs of points that a formula is asked about: all of them, or only (i, i) if ``matched``.

    Every method returns ``[..., n, m]``, or ``[..., n, 1]`` if matched, so one formula gives matrix and diagonal.
    """

    left: Tensor
    right: Tensor
    matched: bool

    def sides(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each feature of the two points, as tensors that broadcast against each other."""
        left, right = (side.transpose(-1, -2).contiguous().unbind(-2) for side in (self.left, self.right))
        for first, second in zip(left, right, strict=True):
            yield first.unsqueeze(-1), second.unsqueeze(-1 if self.matched else -2)

    def gaps(self, *parameters: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Each feature's difference, and its ``[..., k, 1]`` column of each ``[..., k, d or 1]`` parameter."""
        shared = [static_shape(parameter)[-1] == 1 for parameter in parameters]
        for i, (first, second) in enumerate(self.sides()):
            yield first - second, *[p if one else p[..., i : i + 1] for p, one in zip(parameters, shared, strict=True)]

    def features_at_once(self) -> int:
        """How many features' differences to take together. One stays in a CPU's cache, but a GPU wants few launches."""
        if self.left.is_cpu or capturing():
            return 1
        batch = broadcast_shapes(self.left.shape[:-2], self.right.shape[:-2])
        pairs = max(batch.numel() * self.left.shape[-2] * (1 if self.matched else self.right.shape[-2]), 1)
        entries = sizes.block_entries(sizes.CPU_TILE_ENTRIES, self.left.device, pairs * self.left.shape[-1])
        return min(max(entries // pairs, 1), self.left.shape[-1])

    def stacked_gaps(self, count: int, *parameters: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """`gaps` for ``count`` features at a time, which are a further dimension before the last two."""
        columns = [p.expand(*p.shape[:-1], self.left.shape[-1]) for p in parameters]
        blocks = (tensor.mT.contiguous().unsqueeze(-1).split(count, -3) for tensor in (self.left, self.right, *columns))
        for first, second, *others in zip(*blocks, strict=True):
            yield first - (second if self.matched else second.mT), *others

    def sum_over_gaps(self, term: Callable[..., Tensor], *parameters: Tensor) -> Tensor:
        """The sum of ``term(gap, *columns)``, which works entry by entry, over all the `gaps`."""
        if (count := self.features_at_once()) <= 1:
            return reduce(operator.add, (term(*each) for each in self.gaps(*parameters)))
        return reduce(operator.add, (term(*each).sum(-3) for each in self.stacked_gaps(count, *parameters)))

    def inner(self, weights: Tensor | None = None) -> Tensor:
        """The inner product of the features, under ``[..., 1, d or 1]`` weights."""
        left = self.left if weights is None else self.left * weights
        return (left * self.right).sum(-1, keepdim=True) if self.matched else left @ self.right.transpose(-1, -2)

    def zeros(self) -> Tensor:
        """Zeros, one for each pair."""
        left, right = torch.zeros_like(self.left[..., :1]), torch.zeros_like(self.right[..., :1])
        return left + (right if self.matched else right.transpose(-1, -2))


class Pairwise(Pairable):
    """A leaf whose entry (i, j) depends only on points i and j. A subclass writes `_entries`.

    Args:
        left: The features ``[..., n, d]`` of the rows.
        right: Those of the columns, ``[..., m, d]``. None says that they are the same points as the rows, which no
            graph could find out by comparing values.
        parameters: Tensors ``[..., k, d or 1]``.
    """

    autograd_copies = 6

    def __init__(self, left: Tensor, right: Tensor | None = None, *parameters: Tensor) -> None:
        self.left, self.right, self.parameters = left, right, parameters

    def _entries(self, pairs: Pairs, *parameters: Tensor) -> Tensor:
        """The entry of each pair, in the shape that the methods of `Pairs` return."""
        raise NotImplementedError

    @property
    def column_points(self) -> Tensor:
        """``right``, or ``left`` if that is None."""
        return self.left if self.right is None else self.right

    def compute_shape(self) -> torch.Size:
        batch = broadcast_shapes(*[tensor.shape[:-2] for tensor in self.tensors()])
        return torch.Size((*batch, self.left.shape[-2], self.column_points.shape[-2]))

    def _evaluate(self, matched: bool) -> Tensor:
        # Whole numbers may be timestamps, whose digits float32 does not have.
        whole = not (self.left.is_floating_point() and self.column_points.is_floating_point())
        result = self.dtype
        dtype = torch.float64 if whole and has_float64(self.left.device) else result
        left = cast(self.left, dtype)
        pairs = Pairs(left, left if self.right is None else cast(self.right, dtype), matched)
        return cast(self._entries(pairs, *[cast(parameter, dtype) for parameter in self.parameters]), result)

    def compute_dense(self) -> Tensor:
        return self._evaluate(matched=False)

    def compute_diagonal(self) -> Tensor:
        return self._evaluate(matched=True).squeeze(-1)

    @property
    def dtype(self) -> torch.dtype:
        return common_dtype(*self.tensors())

    def tensors(self) -> list[Tensor]:
        return [self.left, *([] if self.right is None else [self.right]), *self.parameters]

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        left, right = change(self.left), None if self.right is None else change(self.right)
        return self.replace(left=left, right=right, parameters=tuple(change(p) for p in self.parameters))

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        symmetric = self.right is None and same_span(rows, columns)
        return self.replace(
            left=self.left[..., rows, :], right=None if symmetric else self.column_points[..., columns, :]
        )

    @property
    def mT(self) -> Covariance:
        return self if self.right is None else self.replace(left=self.right, right=self.left)

    def _kind(self) -> str:
        return type(self).__name__

    def anchor(self) -> Anchor:
        if self.right is not None:
            raise NotPairable
        return Anchor(self._kind(), self.left)

    def cross_with(self, anchor: Anchor) -> Self:
        if self.right is not None or anchor.kind != self._kind():
            raise NotPairable
        return self.replace(right=anchor.inputs)


class Formula(Pairwise):
    """Entries given by ``function(pairs, *parameters)``, which must be symmetric in the two points.

    The other arguments are those of `Pairwise`. The function gets `Pairs`, so it gives the diagonal too.

    Examples:
        >>> def brownian(pairs):
        ...     ((s, t),) = pairs.sides()
        ...     return torch.minimum(s, t)
        >>> Formula(brownian, torch.tensor([[1.0], [2.0]])).to_dense()
        tensor([[1., 1.],
                [1., 2.]])
    """

    def __init__(self, function: Callable[..., Tensor], left: Tensor, right: Tensor | None = None, *parameters: Tensor):
        super().__init__(left, right, *parameters)
        self.function = function

    def _entries(self, pairs: Pairs, *parameters: Tensor) -> Tensor:
        return self.function(pairs, *parameters)

    def _kind(self) -> str:
        return getattr(self.function, "func", self.function).__name__


class Root(Pairwise):
    """The lazy matrix ``A A^T``, for ``root = A [..., n, r]``."""

    def __init__(self, root: Any, _right: Tensor | None = None) -> None:
        super().__init__(as_covariance(root).to_dense(), _right)

    @property
    def root(self) -> Covariance:
        """A, as a lazy matrix."""
        return as_covariance(self.left)

    def _entries(self, pairs: Pairs, *parameters: Tensor) -> Tensor:
        return pairs.inner()

    def has_fast_matmul(self) -> bool:
        return True

    def fast_matmul(self, other: Tensor) -> Tensor:
        return cast(self.left, other.dtype) @ (cast(self.column_points, other.dtype).mT @ other)

    def compute_diagonal(self) -> Tensor:
        plain = self.right is not None or not self.left.requires_grad or needs_plain_autograd()
        return super().compute_diagonal() if plain else _RowSquares.apply(self.left)

    def root_decomposition(self, method: str | None = None) -> Root:
        return self if self.right is None else super().root_decomposition()


class ObservedMask(Root):
    """``m m^T`` for a column m that is 1 where a target is observed, else 0. Solvers recognize the type."""


class _RowSquares(torch.autograd.Function):
    """Each row's sum of squares. Its gradient takes one pass over the rows, where autograd takes three."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return (rows * rows).sum(-1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * (2 * upstream).unsqueeze(-1)


class Zero(Pairwise):
    """A matrix of zeros. The features only say how many rows and columns there are."""

    def _entries(self, pairs: Pairs, *parameters: Tensor) -> Tensor:
        return pairs.zeros()


def matching(pairs: Pairs) -> Tensor:
    """For features (label, value): the value where two points have the same label, and zero elsewhere."""
    (label, other_label), (value, _) = pairs.sides()
    return (label == other_label).to(value.dtype) * value


class Labeled(Formula):
    """`matching` for labels that are known to run from 1 to ``rank``."""

    def __init__(self, rank: int, left: Tensor, right: Tensor | None = None) -> None:
        super().__init__(matching, left, right)
        self.rank = rank

    def feature_matrix(self) -> Tensor:
        """The root ``[..., n, rank]``: one-hot labels, times the square roots of the values."""
        label, value = self.left[..., :1], self.left[..., 1:]
        return (label == label.new_ones(self.rank).cumsum(0)).to(value.dtype) * value.sqrt()
