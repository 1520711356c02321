"""Sparse interpolation weights, and the Toeplitz and Kronecker matrices between them.

A sparse ``[..., n, M]`` matrix is an ``index`` and a ``weight``, both ``[..., n, k]``.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from covary._runtime import sizes
from covary._runtime.capture import capturing, needs_plain_autograd, static_shape
from covary._runtime.tensors import arange_like, broadcast_shapes, feature_count, promoted
from covary.linalg import ClosedForm


def stencil(position: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The four nodes around each ``position [..., n]``, which is measured in cells, and their weights.

    That is cubic convolution (Keys 1981), but in the two outermost cells, where the nearest node takes all.
    """
    first = (position.detach().long() - 1).clamp(0, size - 4)
    t = position - (first + 1).to(position.dtype)
    s = 1 - t
    outer = -t * s
    cubic = 0.5 * torch.stack([outer * s, 2 + t * t * (3 * t - 5), 2 + s * s * (3 * s - 5), outer * t], -1)
    nearest = torch.stack([t <= -0.5, (t > -0.5) & (t < 0), (t > 1) & (t <= 1.5), t > 1.5], -1)
    weight = torch.where(((t < 0) | (t > 1)).unsqueeze(-1), nearest.to(t.dtype), cubic)
    return torch.stack([first + step for step in range(4)], -1), weight


def _in_one_table(index: Tensor, table: Tensor) -> Tensor:
    """``index [..., n, k]`` as rows of ``table [..., M, c]`` with its batch flattened."""
    if table.dim() == 2:
        return index
    corner = table[..., :1, :1]
    return index + arange_like(corner.flatten()).reshape(corner.shape) * static_shape(table)[-2]


def gather_entries(column: Tensor, index: Tensor) -> Tensor:
    """The entries of ``column [..., 1, m]`` at ``index [..., n, k]``."""
    index, flat = _in_one_table(index, column.transpose(-1, -2)), column.flatten()
    return flat[index] if capturing() else flat.index_select(0, index.flatten()).view(index.shape)


def sparse_matmul(index: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    """``W @ table [..., M, c]``, which is ``[..., n, c]``."""
    weight, table = promoted(weight, table)
    index, rows = _in_one_table(index, table), table.flatten(0, -2)
    if needs_plain_autograd():
        return _Gather.reference(index, weight, rows)
    index, weight = torch.broadcast_tensors(index, weight)
    found = _Gather.apply(index.flatten(0, -2), weight.flatten(0, -2), rows.contiguous())
    return found.view(*index.shape[:-1], rows.shape[-1])


def sampled_matmul(index: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The entries of ``left [n, c] @ right [M, c]^T`` at ``index [n, k]``, without gradients."""
    with torch.inference_mode(False), torch.enable_grad():  # torch offers this product only as a gradient
        weight = left.new_zeros(index.shape).requires_grad_()
        return torch.autograd.grad(
            embedding_bag(index, right.detach(), mode="sum", per_sample_weights=weight), weight, left
        )[0]


class _Gather(ClosedForm):
    """``W @ rows`` by ``embedding_bag``, whose own gradient cannot be differentiated again."""

    @staticmethod
    def reference(index: Tensor, weight: Tensor, rows: Tensor) -> Tensor:
        return (weight.unsqueeze(-2) @ rows[index]).squeeze(-2)

    @staticmethod
    def forward(ctx: Any, index: Tensor, weight: Tensor, rows: Tensor) -> Tensor:
        return embedding_bag(index, rows.detach(), mode="sum", per_sample_weights=weight.detach())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor | None]:
        index, (weight, rows), (_, for_weight, for_rows) = ctx.fixed, inputs, ctx.needs_input_grad
        of_weight = sampled_matmul(index, upstream, rows) if for_weight else None
        return [of_weight, sparse_transposed_matmul(index, weight, upstream, len(rows)) if for_rows else None]


def sparse_transposed_matmul(
    index: Tensor, weight: Tensor, values: Tensor, size: int, cache: dict[Any, Any] | None = None
) -> Tensor:
    """``W^T @ values [..., n, c]``, which is ``[..., size, c]``. ``cache`` serves further calls with this W."""
    weight, values = promoted(weight, values)
    batch = broadcast_shapes(index.shape[:-2], weight.shape[:-2], values.shape[:-2])
    result = values.new_zeros(*batch, size, values.shape[-1])
    index, weight = torch.broadcast_tensors(_in_one_table(index, result), weight)
    rows, values = result.flatten(0, -2), values.expand(*batch, -1, -1).flatten(0, -2)
    index, weight = index.flatten(0, -2), weight.flatten(0, -2)
    if values.shape[-1] == 1:
        return rows.flatten().index_add(0, index.flatten(), (weight * values).flatten()).view(result.shape)
    if needs_plain_autograd() or (torch.is_grad_enabled() and (weight.requires_grad or values.requires_grad)):
        for nodes, share in zip(index.unbind(-1), weight.unsqueeze(-1).unbind(-2), strict=True):
            rows = rows.index_add(0, nodes, values * share)
        return rows.view(result.shape)
    # Sorted by node it is a gather too, which is several times as quick.
    cache, key = {} if cache is None else cache, (batch, weight.dtype)
    if key not in cache:
        nodes, order = index.flatten().sort(stable=True)
        cache[key] = (
            order // index.shape[-1],
            torch.searchsorted(nodes, arange_like(rows[:, 0])),
            weight.flatten()[order],
        )
    points, starts, shares = cache[key]
    rows = embedding_bag(points, values.contiguous(), starts, mode="sum", per_sample_weights=shares)
    return rows.view(result.shape)


def factor_matrix(factor: Tensor) -> Tensor:
    """A factor's matrix. A factor is ``[..., m, m]``, or the ``[..., 1, m]`` first row of a symmetric Toeplitz one."""
    if static_shape(factor)[-2] == feature_count(factor):
        return factor
    nodes = arange_like(factor.flatten()[: feature_count(factor)])
    return gather_entries(factor, (nodes.unsqueeze(-1) - nodes).abs())


def _factor_times(factor: Tensor, other: Tensor) -> Tensor:
    size = feature_count(factor)
    if static_shape(factor)[-2] == size or size < sizes.TOEPLITZ_FFT_SIZE:
        return factor_matrix(factor) @ other
    length = 2 ** math.ceil(math.log2(2 * size))
    circle = torch.cat([pad(factor, (0, length - 2 * size + 1)), factor[..., 1:].flip(-1)], -1)
    return torch.fft.irfft(torch.fft.rfft(circle).real * torch.fft.rfft(other.mT, length), length)[..., :size].mT


def kronecker_matmul(factors: Sequence[Tensor], other: Tensor) -> Tensor:
    """``(factors[0] ⊗ factors[1] ⊗ ...) @ other [..., M, c]``."""
    other, *factors = promoted(other, *factors)
    size = math.prod(map(feature_count, factors))
    for factor in factors:  # each takes the slowest dimension, and leaves it as the fastest
        other = _factor_times(factor, other.reshape(*other.shape[:-2], feature_count(factor), -1)).transpose(-1, -2)
    return other.reshape(*other.shape[:-2], -1, size).transpose(-1, -2)


class Axis(NamedTuple):
    """One grid axis of ``W factor W^T``: the ``nodes`` and ``weight [..., n, k]`` of W, and the axis's factor.

    Each point's nodes are consecutive. If the factor is a square matrix, every point touches all its nodes.
    """

    nodes: Tensor
    weight: Tensor
    factor: Tensor

    def diagonal(self) -> Tensor:
        """The diagonal ``[..., n]`` of ``W factor W^T``."""
        width = feature_count(self.weight)
        weight, corner = promoted(self.weight, factor_matrix(self.factor[..., :width]))
        return (weight @ corner * weight).sum(-1)


def grid_weights(stencils: Sequence[tuple[Tensor, Tensor]], sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The weights on a grid from those along each of its axes, of which the first varies most slowly."""
    index, weight = stencils[0]
    for (nodes, share), size in zip(stencils[1:], sizes[1:], strict=True):
        index = (index.unsqueeze(-1) * size + nodes.unsqueeze(-2)).flatten(-2)
        weight = (weight.unsqueeze(-1) * share.unsqueeze(-2)).flatten(-2)
    return index, weight
