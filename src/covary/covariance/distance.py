"""Squared distances in lengthscales, by differences or by one matrix product, and their gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covary._capture import capturing, plain_autograd, values
from covary._tensors import features
from covary.covariance.pairwise import Pairs
from covary.linalg import must_replay, replay

Slope = Callable[[Tensor], tuple[Tensor, Tensor, float]]
"""From ``r2``, which it may overwrite, to ``(k, s, c)`` with ``dk / dr2 = c * s``."""


def expansion_centre(points: Tensor, lengthscale: Tensor, rough: bool) -> Tensor | None:
    """The point around which to expand ``|a - b|^2`` into a matrix product, or None to take differences.

    The product is quicker, but is off by about ``eps |a|^2``. That is too much for a kernel with a kink at zero, and
    for points many lengthscales from their centre. With few features, differences are as quick.
    """
    count = features(points)
    if rough or count <= 2 or capturing() or not points.numel():
        return None
    points = points.detach().to(torch.promote_types(points.dtype, lengthscale.dtype))
    centre = points.mean(-2, keepdim=True)
    reach = values(((points - centre) / lengthscale.detach()).square().sum(-1)).max().item()
    return centre if reach <= max(count, 8) * (256 if points.dtype == torch.float64 else 8) else None


def squared_distance(
    pairs: Pairs,
    lengthscale: Tensor,
    centre: Tensor | None,
    profile: Callable[[Tensor], Tensor] = lambda r2: r2,
    slope: Slope | None = None,
) -> Tensor:
    """``profile(|(a - b) / lengthscale|^2)``. Give ``slope`` with a profile: it lets the gradient keep one matrix."""
    if pairs.matched:
        return profile(((pairs.left - pairs.right) / lengthscale).square().sum(-1, keepdim=True))
    inputs = pairs.left, pairs.right, lengthscale
    if plain_autograd() or not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        return profile(_distance(*inputs, centre))
    if slope is None:
        return profile(_Distance.apply(*inputs, centre, None, None))
    return _Distance.apply(*inputs, centre, profile, slope)


def _distance(left: Tensor, right: Tensor, lengthscale: Tensor, centre: Tensor | None) -> Tensor:
    if centre is None:
        total = None
        # Scaling after subtracting keeps every digit that the inputs have.
        for gap, scale in Pairs(left, right, matched=False).gaps(lengthscale.reciprocal()):
            gap = gap * scale
            total = gap * gap if total is None else torch.addcmul(total, gap, gap)
        return Pairs(left, right, matched=False).inner() if total is None else total
    a = (left - centre) / lengthscale
    b = a if right is left else (right - centre) / lengthscale
    a2 = a.square().sum(-1, keepdim=True)
    b2 = a2 if right is left else b.square().sum(-1, keepdim=True)
    total = torch.cat([-2 * a, a2, torch.ones_like(a2)], -1) @ torch.cat([b, torch.ones_like(b2), b2], -1).transpose(
        -1, -2
    )
    if right is left and not plain_autograd():
        total.diagonal(dim1=-2, dim2=-1).zero_()
    return total


def _half_gradients(
    weight: Tensor, left: Tensor, right: Tensor, lengthscale: Tensor, centre: Tensor | None, of_points: bool
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """With ``z = (a - b) / lengthscale``: ``weight * z`` summed by rows and by columns, and all of ``weight * z^2``."""
    if centre is None:
        by_row, by_column, squares = [], [], []
        for gap, scale in Pairs(left, right, matched=False).gaps(lengthscale.reciprocal()):
            gap = gap * scale
            weighted = weight * gap
            if of_points:
                by_row.append(weighted.sum(-1))
                by_column.append(weighted.sum(-2))
            squares.append(weighted.mul_(gap).sum((-2, -1), keepdim=True))
        if not of_points:
            return None, None, torch.cat(squares, -1)
        return torch.stack(by_row, -1), torch.stack(by_column, -1), torch.cat(squares, -1)
    a, b = (left - centre) / lengthscale, (right - centre) / lengthscale
    rows = a * weight.sum(-1, keepdim=True) - weight @ b
    columns = weight.mT @ a - b * weight.sum(-2).unsqueeze(-1)
    return rows, columns, (rows * a).sum(-2, keepdim=True) - (columns * b).sum(-2, keepdim=True)


class _Distance(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        left: Tensor,
        right: Tensor,
        lengthscale: Tensor,
        centre: Tensor | None,
        profile: Callable[[Tensor], Tensor] | None,
        slope: Slope | None,
    ) -> Tensor:
        r2 = _distance(left, right, lengthscale, centre)
        result, shape, ctx.factor = (r2, None, 1.0) if slope is None else slope(r2)
        ctx.profile = profile or (lambda r2: r2)
        ctx.save_for_backward(left, right, lengthscale, centre, shape)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        left, right, lengthscale, centre, shape = ctx.saved_tensors
        if must_replay(upstream):
            found = replay(lambda *t: ctx.profile(_distance(*t, centre)), (left, right, lengthscale), upstream)  # type: ignore[call-arg]
            return *found, None, None, None
        wants_left, wants_right, *_ = ctx.needs_input_grad
        weight = upstream if shape is None else upstream * shape
        rows, columns, squares = _half_gradients(weight, left, right, lengthscale, centre, wants_left or wants_right)
        scale = 2 * ctx.factor / lengthscale
        # Autograd sums each of these down to the shape of its input.
        return (
            rows * scale if wants_left else None,
            columns * -scale if wants_right else None,
            squares * -scale,
            None,
            None,
            None,
        )
