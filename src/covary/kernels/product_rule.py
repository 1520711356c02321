"""Sums and products of kernels whose rows are a function's value and derivatives."""

from __future__ import annotations

from collections.abc import Iterable
from math import comb
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from covary._runtime.binding import descendants
from covary._runtime.capture import capturing, static_shape
from covary._runtime.tensors import broadcast_shapes
from covary.covariance import as_covariance
from covary.errors import ShapeError

if TYPE_CHECKING:
    from covary.kernels.base import Kernel

Layout = tuple[int, tuple[int, ...]]
"""The order of a kernel's derivatives, and the columns along which they are taken."""


def has_derivatives(kernel: Kernel) -> bool:
    """Whether the kernel, or any inside it, has rows for derivatives."""
    return any(hasattr(type(part), "_covary_order") for part in descendants(kernel))


def require_same_derivatives(parts: list[Kernel], columns: int) -> set[Layout | None]:
    """Raise unless the rows mean the same in every part that has derivatives. Returns the layouts of all."""
    layouts = {layout for part in parts for layout in _layouts(part, list(range(columns)))}
    if len(layouts - {None}) > 1:
        raise ShapeError(
            f"{_names(parts)} cannot be combined, because their rows stand for different derivatives.\n"
            "Give each the same order of derivatives and the same active_dims."
        )
    return layouts


def common_order(factors: list[Kernel], columns: int) -> int:
    """The highest derivative in the rows of every factor of a product."""
    layout, *others = require_same_derivatives(factors, columns)
    if layout is None or others:
        raise ShapeError(
            f"The product rule needs derivatives from each of {_names(factors)}.\nUse a kernel such as RBFKernelGrad "
            "for every factor, ScaleKernel for a constant, and any MultitaskKernel around the product."
        )
    return layout[0]


def _names(kernels: list[Kernel]) -> str:
    return " and ".join(type(kernel).__name__ for kernel in kernels)


def _layouts(kernel: Any, columns: list[int], select: bool = True) -> list[Layout | None]:
    """The `Layout` of each derivative kernel inside this one, and None for each other kernel."""
    if select and kernel.active_dims is not None and not capturing():
        columns = [columns[i] for i in kernel.active_dims.reshape(-1).tolist()]
    if hasattr(type(kernel), "_covary_order"):
        return [(kernel._covary_order, () if capturing() else tuple(columns))]
    if hasattr(kernel, "_covary_node"):
        return [layout for part in kernel.kernels for layout in _layouts(part, columns)]
    if hasattr(kernel, "base_kernel"):  # a ScaleKernel has taken over its base's active_dims
        return _layouts(kernel.base_kernel, columns, select=not hasattr(kernel, "raw_outputscale"))
    return [None]


def _by_pair(covariance: Any, outputs: int) -> Tensor:
    """``[..., n, m, outputs, outputs]``."""
    matrix = as_covariance(covariance).to_dense()
    *batch, rows, columns = matrix.shape
    return matrix.reshape(*batch, rows // outputs, outputs, columns // outputs, outputs).transpose(-3, -2)


def _leibniz(first: Tensor, second: Tensor, size: int, order: int) -> Tensor:
    """The blocks of a product, from those of its factors over ``size`` features."""
    spans = [slice(0, 1), *(slice(1 + k * size, 1 + (k + 1) * size) for k in range(order))]

    def block(p: int, q: int) -> Tensor:
        terms = [
            comb(p, i) * comb(q, j) * first[..., spans[i], spans[j]] * second[..., spans[p - i], spans[q - j]]
            for i in range(p + 1)
            for j in range(q + 1)
        ]
        return sum(terms[1:], terms[0])

    return torch.cat([torch.cat([block(p, q) for q in range(order + 1)], -1) for p in range(order + 1)], -2)


def product_with_derivatives(
    factors: Iterable[Any],
    order: int,
    outputs: int,
    batch: torch.Size,
    x1: Tensor,
    x2: Tensor,
    diag: bool,
    params: dict[str, Any],
) -> Tensor:
    """The product's ``[..., n outputs, m outputs]`` matrix, or its diagonal. ``batch`` is that of the parameters."""
    if diag:  # each point is a member of a new first batch dimension
        rank = len(broadcast_shapes(batch, static_shape(x1)[:-2], static_shape(x2)[:-2]))
        x1, x2 = (x[(None,) * (rank + 3 - x.dim())].transpose(0, -2) for x in (x1, x2))
    result, *others = (_by_pair(factor(x1, x2, **params), outputs) for factor in factors)
    for other in others:
        result = _leibniz(result, other, (outputs - 1) // order, order)
    if diag:
        variances = torch.stack([result[..., 0, i, i] for i in range(outputs)], -1)
        return variances.transpose(0, -2)[0].flatten(-2)
    return result.transpose(-3, -2).flatten(-2).flatten(-3, -2)
