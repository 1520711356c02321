"""Covariances on a grid, and those interpolated from one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import capturing, transforming
from covary._runtime.tensors import (
    arange_like,
    cast,
    cast_like,
    feature_count,
    to_float64_if_supported,
    widest_dtype,
)
from covary.covariance.base import Covariance
from covary.covariance.batch_ops import Fold
from covary.covariance.blocks import map_blocks
from covary.covariance.branches import Rearranged
from covary.covariance.features import Mapped
from covary.covariance.interpolation import (
    Axis,
    factor_matrix,
    gather_entries,
    grid_weights,
    kronecker_matmul,
    sparse_matmul,
    sparse_transposed_matmul,
    stencil,
)
from covary.covariance.leaf import Leaf
from covary.covariance.pairing import Anchor, NotPairable
from covary.covariance.pairwise import Pairs, Pairwise

moved_grids: ContextVar[dict[int, bool] | None] = ContextVar("laying", default=None)
"""Inside `fitting_grids`: for each kernel whose grid adapts to the data, by id, whether the grid has moved."""


@contextmanager
def fitting_grids() -> Iterator[dict[int, bool]]:
    """The block in which a model runs on its training points, so that grids may adapt. It yields `moved_grids`."""
    moved: dict[int, bool] = {}
    token = moved_grids.set(moved)
    try:
        yield moved
    finally:
        moved_grids.reset(token)


class Interpolated(Pairwise):
    """Structured kernel interpolation: ``W (T_1 ⊗ ... ⊗ T_d) W^T``, for sparse W and symmetric Toeplitz T.

    Args:
        left: The positions ``[..., n, d]`` of the rows' points, in grid cells.
        right: Those of the columns' points, or None if they are ``left``.
        rows: The first row ``[..., 1, m]`` of each T. They stay in float64: rounding would make them indefinite, and
            hide their low rank.
        result: The dtype of the entries.
        margins: The number of nodes added at each end of each axis.
        continued: Whether some were added to reach these particular points. The leaf then cannot be an anchor.
    """

    autograd_copies = 3

    def __init__(
        self,
        left: Tensor,
        right: Tensor | None,
        *rows: Tensor,
        result: torch.dtype,
        margins: Sequence[int],
        continued: bool,
    ) -> None:
        super().__init__(left, right, *rows)
        self.result, self.margins, self.continued = result, margins, continued
        self.known: dict[Any, Any] = {}  # an iterative solver takes many products with the same weights

    @property
    def is_tileable(self) -> bool:  # type: ignore[override]
        """Each tile would build the factors again, which pays only where the whole would take much memory."""
        return (
            self.shape.numel() > sizes.GRID_TILED_ENTRIES
            or max(map(feature_count, self.parameters)) <= sizes.GRID_DENSE_NODES
        )

    def replace(self, **fields: Any) -> Self:
        return super().replace(**fields, known={})

    def axes(self, positions: Tensor) -> list[Axis]:
        """The interpolation weights and the factor along each axis, for ``positions [..., n, d]``."""
        axes = zip(cast(positions, self.result).unbind(-1), self.margins, self.parameters, strict=True)
        return [Axis(*stencil(side + cells if cells else side, feature_count(row)), row) for side, cells, row in axes]

    def _evaluate(self, matched: bool) -> Tensor:
        left = self.axes(self.left)
        if matched and self.right is None:
            return reduce(torch.mul, [cast(axis.diagonal(), self.result) for axis in left]).unsqueeze(-1)
        right = left if self.right is None else self.axes(self.right)
        return reduce(torch.mul, [_entries(a, b, matched) for a, b in zip(left, right, strict=True)])

    def has_fast_matmul(self) -> bool:
        return math.prod(map(feature_count, self.parameters)) <= min(sizes.GRID_MAX_NODES, self.matrix_shape.numel())

    def fast_matmul(self, other: Tensor) -> Tensor:
        sizes = [feature_count(row) for row in self.parameters]
        known = {} if torch.is_grad_enabled() or transforming() else self.known
        if not known:
            known["sides"] = [
                grid_weights([axis[:2] for axis in self.axes(side)], sizes)
                for side in (self.left, self.right)
                if side is not None
            ]
        left, right = known["sides"][0], known["sides"][-1]
        at_nodes = kronecker_matmul(
            self.parameters, sparse_transposed_matmul(right[0], right[1], other, math.prod(sizes), known)
        )
        return sparse_matmul(left[0], left[1], cast(at_nodes, widest_dtype(self.result, other.dtype)))

    @property
    def dtype(self) -> torch.dtype:
        return self.result

    def converted_like(self, like: Tensor) -> Self:
        if like.device == self.device:
            return self.replace(result=like.dtype)
        widest = to_float64_if_supported(like)
        return self.map_tensors(lambda tensor: cast_like(tensor, widest)).replace(result=like.dtype)

    def anchor(self) -> Anchor:
        if self.continued:  # the grid of other points might not reach these
            raise NotPairable
        return super().anchor()


def _entries(left: Axis, right: Axis, matched: bool) -> Tensor:
    row, size = cast(left.factor, left.weight.dtype), feature_count(left.factor)
    if (
        not matched
        and size <= sizes.GRID_DENSE_NODES
        and (capturing() or size <= 2 * min(left.nodes.shape[-2], right.nodes.shape[-2]))
    ):
        nodes = arange_like(row.flatten()[:size])
        first, second = (_dense_weights(axis, nodes) for axis in (left, right))
        return first @ factor_matrix(row) @ second.transpose(-1, -2)
    if not (matched or capturing()) and size**2 <= 4 * left.nodes.shape[-2] * right.nodes.shape[-2]:
        return sparse_matmul(left.nodes, left.weight, sparse_matmul(right.nodes, right.weight, factor_matrix(row)).mT)
    # The sixteen pairs of nodes are only seven distances apart.
    gap = (
        left.nodes[..., :1] + (size - 4) - (right.nodes[..., :1] if matched else right.nodes[..., :1].transpose(-1, -2))
    )
    mirrored = torch.cat([row[..., 1:].flip(-1), row], -1)

    def at(lag: int) -> Tensor:
        ahead, behind = slice(max(lag, 0), 4 + min(lag, 0)), slice(max(-lag, 0), 4 - max(lag, 0))
        shares = Pairs(left.weight[..., ahead], right.weight[..., behind], matched).inner()
        return gather_entries(mirrored[..., 3 + lag :], gap) * shares

    return reduce(torch.add, map(at, range(-3, 4)))


def _dense_weights(axis: Axis, nodes: Tensor) -> Tensor:
    """The weights as a dense matrix."""
    return (axis.weight.unsqueeze(-2) @ (axis.nodes.unsqueeze(-1) == nodes).to(axis.weight.dtype)).squeeze(-2)


class InterpolatedRoot(Mapped):
    """``(W root) (W root)^T``, for a ``root [..., M, r]`` over the nodes."""

    @classmethod
    def of(cls, index: Tensor, weight: Tensor, root: Tensor) -> Self:
        """From the sparse W, as ``index`` and ``weight [..., n, k]``."""
        weight = cast(weight, widest_dtype(weight.dtype, root.dtype))
        packed = torch.cat(torch.broadcast_tensors(weight, index.to(weight.dtype)), -1)
        return cls(_unpacked, feature_count(root), packed, None, root)

    def compute_diagonal(self) -> Tensor:
        if capturing() or self.right is not None:
            return super().compute_diagonal()
        entries = sizes.block_entries(sizes.GRID_BLOCK_ENTRIES, self.device)
        step = max(entries // (self.rank * self.batch_shape.numel() or 1), 256)
        if self.shape[-1] <= 8 * step:
            return super().compute_diagonal()

        def block(rows: slice, packed: Tensor, root: Tensor) -> Tensor:
            return _unpacked(packed[..., rows, :], root).square().sum(-1)

        return map_blocks(block, self.tensors(), self.shape[-1], step, dim=-1)


def _unpacked(packed: Tensor, root: Tensor) -> Tensor:
    width = feature_count(packed) // 2
    return sparse_matmul(packed[..., width:].detach().long(), packed[..., :width], root)


class FullGrid(Rearranged):
    """The product over the features of ``inner [..., d, n, n]``, whose points are a whole grid, first axis fastest."""

    def __init__(self, inner: Covariance, sizes: Sequence[int]) -> None:
        super().__init__(inner, Fold("prod", -3))
        self.sizes = sizes

    def factors(self) -> list[Tensor]:
        """Its Kronecker factors, slowest first."""
        strides = [math.prod(self.sizes[:axis]) for axis in range(len(self.sizes) + 1)]
        lines = [slice(0, strides[axis + 1], strides[axis]) for axis in range(len(self.sizes))]
        return [self.inner.submatrix(line, line).to_dense().select(-3, axis) for axis, line in enumerate(lines)][::-1]

    def has_fast_matmul(self) -> bool:
        return len(self.sizes) > 1

    def fast_matmul(self, other: Tensor) -> Tensor:
        return kronecker_matmul(self.factors(), other)

    def map_leaves(self, change: Callable[[Leaf], Covariance]) -> Covariance:
        inner = self.inner.map_leaves(change)
        paired = any(isinstance(leaf, Pairwise) and leaf.right is not None for leaf in inner.leaves())
        return Rearranged(inner, self.operation) if paired else FullGrid(inner, self.sizes)


def has_grid(node: Any) -> bool:
    """Whether a grid is anywhere in the expression."""
    if isinstance(node, Leaf | FullGrid):
        return isinstance(node, Interpolated | FullGrid)
    held = vars(node)
    return any(map(has_grid, held.get("parts") or [held[name] for name in ("inner", "points") if name in held]))
