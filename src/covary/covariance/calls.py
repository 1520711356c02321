"""The leaf of a kernel with a user's ``forward``, of which little can be assumed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import capturing
from covary._runtime.tensors import broadcast_shapes, cast, cast_like, diagonal_of
from covary.covariance.base import Covariance, Span, as_covariance
from covary.covariance.blocks import map_blocks
from covary.covariance.pairwise import Pairwise
from covary.covariance.stored import Dense
from covary.errors import ShapeError


def _covering(span: Any, size: int, outputs: int) -> tuple[slice, slice]:
    """The points whose outputs cover a slice, and where the slice lies among those outputs."""
    start, stop, _ = span.indices(size)
    stop, skipped = max(start, stop), start // outputs * outputs
    return slice(start // outputs, -(-stop // outputs)), slice(start - skipped, stop - skipped)


class KernelCall(Pairwise):
    """``forward(left, right, diag, *parameters)``, called when the entries are needed.

    Args:
        forward: The kernel's computation.
        left: The points ``[..., n, d]`` of the rows.
        right: Those of the columns, or None if they are ``left``.
        parameters: The kernel's tensors.
        name: The kernel's class name, for errors and for pairing.
        batch: The kernel's own batch shape.
        outputs: The numbers of rows and of columns for each point.
        split: Whether it gives a matrix for each feature, along a last batch dimension.
        result: The dtype to return.
        wide: Whether to run float32 code in float64, and round only its result.
    """

    is_splittable = False  # white noise is often written with torch.equal
    is_tileable = False  # forward may read tensors that are not among its parameters

    def __init__(
        self,
        forward: Callable[..., Any],
        left: Tensor,
        right: Tensor | None,
        *parameters: Tensor,
        name: str,
        batch: torch.Size,
        outputs: tuple[int, int],
        split: bool,
        result: torch.dtype,
        wide: bool = False,
    ) -> None:
        super().__init__(left, right, *parameters)
        self.forward, self.name, self.batch, self.outputs = forward, name, batch, outputs
        self.split, self.result, self.wide = split, result, wide
        # What was asked for under no_grad stays free of gradients, wherever it is read.
        self.with_grad = torch.is_grad_enabled()
        self.flipped = False

    def compute_shape(self) -> torch.Size:
        batch = broadcast_shapes(self.batch, self.left.shape[:-2], self.column_points.shape[:-2])
        batch = torch.Size((*batch, self.left.shape[-1])) if self.split else batch
        return torch.Size(
            (*batch, self.left.shape[-2] * self.outputs[0], self.column_points.shape[-2] * self.outputs[1])
        )

    def _call(self, diag: bool) -> Any:
        sides = (self.column_points, self.left) if self.flipped else (self.left, self.column_points)
        if self.with_grad or not torch.is_grad_enabled():
            return self._forward(*sides, diag)
        with torch.no_grad():
            return self._forward(*sides, diag).to_dense()

    def _forward(self, left: Tensor, right: Tensor, diag: bool) -> Any:
        if not self.wide:
            return self.forward(left, right, diag, *self.parameters)
        first = left.double() if left.is_floating_point() else left
        second = first if right is left else right.double() if right.is_floating_point() else right
        return self.forward(first, second, diag, *self.parameters, wide=True)

    def compute_dense(self) -> Tensor:
        matrix = as_covariance(self._call(diag=False)).to_dense()
        return self._checked(matrix.transpose(-1, -2) if self.flipped else matrix, self.shape)

    def compute_diagonal(self) -> Tensor:
        count = self.left.shape[-2]
        if not capturing() and count > sizes.DIAGONAL_BLOCK_POINTS and self._ignores_diag():
            return map_blocks(self._diagonal_block, self.tensors(), count, sizes.DIAGONAL_BLOCK_POINTS, dim=-1)
        found, shape = self._call(diag=True), self.shape
        if not isinstance(found, Tensor):
            found = as_covariance(found).diagonal()
        elif found.dim() == len(shape):  # the whole matrix, or its diagonal as a column or a row
            found = self._checked(found, shape)
            found = diagonal_of(torch.broadcast_tensors(found, found.transpose(-1, -2))[0])
        return self._checked(found, shape[:-1])

    def _ignores_diag(self) -> bool:
        pair: Any = self.take_points(slice(2), slice(2))
        try:
            with torch.no_grad():
                found = pair._call(diag=True)
        except RuntimeError:  # it has an argument for each point, so it cannot be split anyway
            return False
        return isinstance(found, Tensor) and found.dim() == pair.dim()

    def _diagonal_block(self, rows: slice, *tensors: Tensor) -> Tensor:
        return self.with_tensors(tensors).take_points(rows, rows).diagonal()  # type: ignore[attr-defined]

    def _checked(self, found: Tensor, shape: torch.Size) -> Tensor:
        if not capturing() and (
            found.dim() > len(shape)
            or any(a not in (1, b) for a, b in zip(found.shape[::-1], shape[::-1], strict=False))
        ):
            raise ShapeError(
                f"{self.name}.forward returned shape {tuple(found.shape)} where {tuple(shape)} was expected.\n"
                "Declare batched parameters with batch_shape=, and several outputs with num_outputs_per_input."
            )
        return cast(found, self.result)

    def take_points(self, rows: Span, columns: Span) -> Covariance:
        """`submatrix`, counting points and not their outputs."""
        return super().submatrix(rows, columns)

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        if self.outputs == (1, 1):
            return self.take_points(rows, columns)
        if capturing() or not all(isinstance(span, slice) and span.step in (None, 1) for span in (rows, columns)):
            return Dense(self.to_dense()).submatrix(rows, columns)
        # Evaluate the points that the spans touch, and trim what is left over at the ends.
        (first, top), (second, side) = map(_covering, (rows, columns), self.matrix_shape, self.outputs)
        points = self.take_points(first, second)
        exact = points.matrix_shape == (top.stop - top.start, side.stop - side.start)
        return points if exact else Dense(points.to_dense()[..., top, side])

    @property
    def mT(self) -> Covariance:
        if self.right is None:
            return self.replace(flipped=not self.flipped)
        return self.replace(left=self.right, right=self.left, outputs=self.outputs[::-1], flipped=not self.flipped)

    def _kind(self) -> str:
        return self.name

    @property
    def dtype(self) -> torch.dtype:
        return self.result

    @property
    def requires_grad(self) -> bool:
        return self.with_grad and super().requires_grad

    def converted_like(self, like: Tensor) -> Covariance:
        # The kernel's own parameters stay as they are, so its inputs must too.
        return (
            self.replace(result=like.dtype) if like.device == self.device else Dense(cast_like(self.to_dense(), like))
        )

    def detach(self) -> Self:
        return self.map_tensors(Tensor.detach).replace(with_grad=False)

    def cross_with(self, anchor: Any) -> Self:
        paired = super().cross_with(anchor)
        if self.left.dtype == anchor.inputs.dtype:
            return paired
        dtype = torch.promote_types(self.left.dtype, anchor.inputs.dtype)
        sides = {"left": cast(self.left, dtype), "right": cast(anchor.inputs, dtype)}
        return paired.replace(**sides, result=torch.promote_types(dtype, self.result))
