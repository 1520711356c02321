"""Reverse-mode differentiation of an expression, one tile at a time.

Given weights W on the entries of K, an `Adjoint` computes the gradient of ``sum(W * K)`` in each of K's tensors. Sums,
products, constants, noise and radial kernels with a slope do so in closed form: they work in place, and gather their
gradients in a few small accumulators. Any other node is differentiated by autograd, one tile at a time.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from covary._runtime.tensors import cast, common_dtype
from covary._runtime.workspace import pooled_matmul, pooled_mul
from covary.covariance.base import Covariance
from covary.covariance.branches import Product, Sum
from covary.covariance.distance import (
    Moments,
    augmented,
    moments_by_differences,
    moments_by_product,
    r2_by_differences,
    weighted_sides,
    zero_clamped_slopes,
)
from covary.covariance.radial import Radial
from covary.covariance.stored import Constant, Diagonal

Place = tuple[slice, slice]
"""A tile's rows and columns. In a symmetric matrix they are the same or do not overlap."""
Gradients = list[Tensor | None]


class Adjoint(ABC):
    """Evaluates tiles of one node, and accumulates their gradients.

    It runs with gradients disabled, and serves one backward pass. A tile's *memo* is whatever `accumulate` needs from
    its evaluation.
    """

    memo_tiles = 0
    """About how many matrices of a tile's size the memo of a tile holds."""

    @abstractmethod
    def entries(self, place: Place, with_gradient: bool) -> tuple[Tensor, Any]:
        """The entries, which broadcast to the tile and must not be changed, and ``with_gradient`` the tile's memo."""

    def write(self, place: Place, with_gradient: bool, out: Tensor) -> Any:
        """Copy the `entries` into ``out``, and return the memo."""
        tile, memo = self.entries(place, with_gradient)
        out.copy_(tile)
        return memo

    def add(self, place: Place, with_gradient: bool, out: Tensor) -> Any:
        """Add the `entries` to ``out``, and return the memo."""
        tile, memo = self.entries(place, with_gradient)
        out.add_(tile)
        return memo

    def memo(self, place: Place) -> Any:
        """Recompute the memo of a tile."""
        return self.entries(place, with_gradient=True)[1]

    @abstractmethod
    def accumulate(self, place: Place, memo: Any, weights: Tensor, scale: Tensor | None) -> None:
        """Add the gradient of ``sum(scale * weights * tile)``, for a ``[..., 1, 1]`` scale that all tiles share.

        It may overwrite the memo, but not the weights, which have the whole matrix's batch shape.
        """

    @abstractmethod
    def gradients(self) -> Gradients:
        """The total for each of the node's `tensors`, in a shape that sums down to that tensor's."""


def adjoint(node: Covariance) -> Adjoint:
    """The `Adjoint` of a `prepared` expression."""
    if type(node) is Sum:
        return _Sum([adjoint(part) for part in node.parts])
    if type(node) is Product and not isinstance(node.parts[0], Constant):
        return _Product(node)
    if type(node) is Diagonal:
        return _Diagonal(node.tensor)
    return _Radial(node) if _has_slope(node) else _Autograd(node)  # type: ignore[arg-type]


def is_closed_form(node: Covariance) -> bool:
    """Whether its `adjoint` needs no autograd."""
    if type(node) is Product:
        return all(type(part) is Constant or is_closed_form(part) for part in node.parts)
    return all(map(is_closed_form, node.parts)) if type(node) is Sum else type(node) is Diagonal or _has_slope(node)


def _has_slope(node: Covariance) -> bool:
    if type(node) is not Radial or node.profile.slope is None:
        return False
    return node.left.is_floating_point() and node.column_points.is_floating_point() and node.left.shape[-1] > 0


def _total(first: Tensor, second: Tensor) -> Tensor:
    """``[..., 1, 1]``: the sum of the entrywise product."""
    if first.dim() == 2 and first.shape == second.shape and first.dtype == second.dtype:
        return torch.dot(first.reshape(-1), second.reshape(-1)).view(1, 1)
    return pooled_mul(first, second).sum((-2, -1), keepdim=True)


def _rows(tensor: Tensor, span: slice) -> Tensor:
    return tensor if span.stop - span.start == tensor.shape[-2] else tensor[..., span, :]


def _scaled(tensor: Tensor, scale: Tensor | None) -> Tensor:
    return tensor if scale is None else pooled_mul(tensor, scale)


class _Sum(Adjoint):
    def __init__(self, parts: list[Adjoint]) -> None:
        self.parts, self.memo_tiles = parts, sum(part.memo_tiles for part in parts)

    def entries(self, place: Place, with_gradient: bool) -> tuple[Tensor, Any]:
        tiles, memos = zip(*[part.entries(place, with_gradient) for part in self.parts], strict=True)
        return reduce(operator.add, tiles), memos

    def write(self, place: Place, with_gradient: bool, out: Tensor) -> Any:
        first, *others = self.parts
        return first.write(place, with_gradient, out), *[part.add(place, with_gradient, out) for part in others]

    def memo(self, place: Place) -> Any:
        return [part.memo(place) for part in self.parts]

    def accumulate(self, place: Place, memo: Any, weights: Tensor, scale: Tensor | None) -> None:
        for part, own in zip(self.parts, memo, strict=True):
            part.accumulate(place, own, weights, scale)

    def gradients(self) -> Gradients:
        return [gradient for part in self.parts for gradient in part.gradients()]


class _Product(Adjoint):
    """Its constants are multiplied into one ``amplitude``, which the backward pass applies to sums, never to a tile."""

    def __init__(self, node: Product) -> None:
        self.parts = [part.tensor if type(part) is Constant else adjoint(part) for part in node.parts]
        self.factors = [part for part in self.parts if isinstance(part, Adjoint)]
        self.constants = [part for part in self.parts if isinstance(part, Tensor)]
        self.amplitude = reduce(operator.mul, self.constants) if self.constants else None
        self.amplitude_needs_gradient = any(constant.requires_grad for constant in self.constants)
        self.memo_tiles = sum(factor.memo_tiles + 1 for factor in self.factors)
        self.total: Any = 0
        self.scale: Tensor | None = None

    def _unscaled(self, place: Place, with_gradient: bool) -> tuple[Tensor, Any]:
        memo = [factor.entries(place, with_gradient) for factor in self.factors]
        return reduce(pooled_mul, [tile for tile, _ in memo]), memo

    def entries(self, place: Place, with_gradient: bool) -> tuple[Tensor, Any]:
        tile, memo = self._unscaled(place, with_gradient)
        return _scaled(tile, self.amplitude), memo

    def write(self, place: Place, with_gradient: bool, out: Tensor) -> Any:
        if self.amplitude is None or out.device.type != "cpu":
            return super().write(place, with_gradient, out)
        tile, memo = self._unscaled(place, with_gradient)
        torch.mul(tile if tile.shape == out.shape else tile.expand_as(out), self.amplitude, out=out)
        return memo

    def memo(self, place: Place) -> Any:
        return [factor.entries(place, True) for factor in self.factors]

    def accumulate(self, place: Place, memo: Any, weights: Tensor, scale: Tensor | None) -> None:
        self.scale, inner = scale, scale if self.amplitude is None else _scaled(self.amplitude, scale)
        for i, (factor, (tile, own)) in enumerate(zip(self.factors, memo, strict=True)):
            others = reduce(pooled_mul, [other for j, (other, _) in enumerate(memo) if j != i], weights)
            if i == 0 and self.amplitude_needs_gradient:
                self.total = self.total + _total(others, tile)
            factor.accumulate(place, own, others, inner)

    def gradients(self) -> Gradients:
        found: Gradients = []
        for i, part in enumerate(self.parts):
            if isinstance(part, Adjoint):
                found += part.gradients()
            else:
                others = [other for j, other in enumerate(self.parts) if j != i and isinstance(other, Tensor)]
                found.append(reduce(_scaled, [*others, self.scale], self.total) if part.requires_grad else None)
        return found


class _Diagonal(Adjoint):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.pieces: dict[int, Tensor] = {}

    def entries(self, place: Place, with_gradient: bool) -> tuple[Tensor, Any]:
        rows, columns = place
        return torch.diag_embed(self.tensor[..., rows]) if rows == columns else self.tensor.new_zeros(1, 1), None

    def add(self, place: Place, with_gradient: bool, out: Tensor) -> None:
        if place[0] == place[1]:
            out.diagonal(0, -2, -1).add_(self.tensor[..., place[0]])

    def memo(self, place: Place) -> None:
        return None

    def accumulate(self, place: Place, memo: Any, weights: Tensor, scale: Tensor | None) -> None:
        if place[0] == place[1] and self.tensor.requires_grad:
            diagonal = weights.diagonal(0, -2, -1)
            self.pieces[place[0].start] = diagonal.clone() if scale is None else diagonal * scale[..., 0]

    def gradients(self) -> Gradients:
        return [torch.cat([self.pieces[start] for start in sorted(self.pieces)], -1) if self.pieces else None]


class _Radial(Adjoint):
    """With ``w = weights * slope``, all gradients follow from the sums of ``w``, ``w b`` and ``w^T a``."""

    memo_tiles = 1

    def __init__(self, leaf: Radial) -> None:
        self.leaf, self.slope = leaf, leaf.profile.slope
        self.wanted = [tensor.requires_grad for tensor in leaf.tensors()]
        self.dtype = dtype = common_dtype(*leaf.tensors())
        self.left, self.lengthscale = cast(leaf.left, dtype), cast(leaf.parameters[0], dtype)
        self.right = self.left if leaf.right is None else cast(leaf.right, dtype)
        self.sides: tuple[Tensor, Tensor] | None = None
        if leaf.center is not None:
            self.sides = augmented(self.left, self.right, self.lengthscale, cast(leaf.center, dtype))
        self.squares: Any = 0
        self.by_row: dict[int, Tensor] = {}
        self.by_column: dict[int, Tensor] = {}
        self.factor: Any = None

    def entries(self, place: Place, with_gradient: bool) -> tuple[Tensor, Any]:
        assert self.slope is not None
        rows, columns = place
        if self.sides is None:
            r2 = r2_by_differences(_rows(self.left, rows), _rows(self.right, columns), self.lengthscale)
        else:
            r2 = pooled_matmul(_rows(self.sides[0], rows), _rows(self.sides[1], columns).mT)
            if self.leaf.right is None and rows == columns:
                r2.diagonal(0, -2, -1).zero_()
        tile, slope, factor = self.slope(r2)
        if with_gradient and self.sides is None:
            slope = zero_clamped_slopes(slope)
        return tile, (slope, factor, slope is not tile)

    def accumulate(self, place: Place, memo: Any, weights: Tensor, scale: Tensor | None) -> None:
        if not any(self.wanted):
            return
        (rows, columns), (slope, factor, unshared) = place, memo
        self.factor = factor if scale is None else scale * factor
        in_place = unshared and slope.shape == weights.shape
        weight = cast(slope.mul_(weights) if in_place else pooled_mul(slope, weights), self.dtype)
        if self.sides is None:
            left, right = _rows(self.left, rows), _rows(self.right, columns)
            squares, by_row, by_column = moments_by_differences(
                weight, left, right, self.lengthscale, any(self.wanted[:-1])
            )
            self.squares = self.squares + squares
        else:
            by_row, by_column = weighted_sides(weight, _rows(self.sides[0], rows), _rows(self.sides[1], columns))
        for totals, span, found in (self.by_row, rows, by_row), (self.by_column, columns, by_column):
            if found is not None:
                totals[span.start] = totals[span.start].add_(found) if span.start in totals else found

    def gradients(self) -> Gradients:
        if self.factor is None:
            return [None] * len(self.wanted)
        sums = _joined(self.by_row), _joined(self.by_column)
        if self.sides is None:
            moments = Moments(self.squares, *sums)
        else:
            moments = moments_by_product(*sums, self.sides, any(self.wanted[:-1]))
        of_left, of_right, of_lengthscale = moments.gradients(self.factor, self.lengthscale)
        if self.leaf.right is not None:
            return [of_left, of_right, of_lengthscale]
        return [None if of_left is None or of_right is None else of_left + of_right, of_lengthscale]


def _joined(pieces: dict[int, Tensor]) -> Any:
    ordered = [pieces[start] for start in sorted(pieces)]
    return torch.cat(ordered, -2) if ordered[1:] else next(iter(ordered), None)


class _Autograd(Adjoint):
    """Any other node: autograd accumulates into detached copies of its tensors."""

    def __init__(self, node: Covariance) -> None:
        self.node = node.map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad))
        self.memo_tiles = sum(leaf.autograd_copies for leaf in node.leaves())

    def entries(self, place: Place, with_gradient: bool) -> tuple[Tensor, Any]:
        with torch.set_grad_enabled(with_gradient):
            tile = self.node.submatrix(*place).compute_dense()
        return tile.detach(), tile

    def accumulate(self, place: Place, memo: Any, weights: Tensor, scale: Tensor | None) -> None:
        if memo.requires_grad:
            memo.backward(_scaled(weights, scale).sum_to_size(memo.shape))

    def gradients(self) -> Gradients:
        return [tensor.grad for tensor in self.node.tensors()]
