"""Squared distances in lengthscales, by differences or by one matrix product, and their gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary._runtime.capture import capturing, needs_plain_autograd, unwrapped
from covary._runtime.speculation import read_flag
from covary._runtime.tensors import cast, common_dtype, exact_product, feature_count
from covary._runtime.workspace import pooled_matmul, pooled_mul, pooled_out
from covary.covariance.pairwise import Pairs
from covary.linalg import ClosedForm

Slope = Callable[[Tensor], tuple[Tensor, Tensor, float]]
"""From ``r2``, which it may overwrite, to ``(k, s, c)`` with ``dk / dr2 = c * s`` and s not negative. It may be k."""


def expansion_center(points: Tensor, lengthscale: Tensor, rough: bool) -> Tensor | None:
    """The point around which to expand ``|a - b|^2`` into a matrix product, or None to take differences.

    The product is quicker, but is off by about ``eps |a|^2``. That is too much for a kernel with a kink at zero, and
    for points many lengthscales from their center. With few features, differences are as quick.
    """
    proposed = proposed_center(points, lengthscale, rough)
    return proposed[0] if proposed is not None and read_flag(unwrapped(proposed[1]).all()) else None


def proposed_center(points: Tensor, lengthscale: Tensor, rough: bool) -> tuple[Tensor, Tensor] | None:
    """`expansion_center` without a device read: the center, and a flag that is true if the points are near enough."""
    limit = max_expandable_r2(feature_count(points), rough, common_dtype(points, lengthscale))
    if limit < 0 or capturing() or not points.numel() or not points.is_floating_point():
        return None
    with torch.no_grad():
        points = cast(points, common_dtype(points, lengthscale))
        center = points.mean(-2, keepdim=True)
        radius = torch.linalg.vector_norm((points - center) / lengthscale, dim=-1).max()
    return center, radius <= math.sqrt(limit)


def max_expandable_r2(count: int, rough: bool, dtype: torch.dtype) -> float:
    """The largest squared distance from the center at which the matrix product is accurate enough; -1 for none."""
    return -1 if rough or count <= 2 else max(count, 8) * (256 if dtype == torch.float64 else 8)


def _identity(r2: Tensor) -> Tensor:
    return r2


def squared_distance(
    pairs: Pairs,
    lengthscale: Tensor,
    center: Tensor | None,
    profile: Callable[[Tensor], Tensor] = _identity,
    slope: Slope | None = None,
) -> Tensor:
    """``profile(r2)`` with ``r2 = |(a - b) / lengthscale|^2``, for each of the ``pairs``.

    Args:
        pairs: The points a and b.
        lengthscale: ``[..., 1, d or 1]``.
        center: The `expansion_center` ``[..., 1, d]``, or None to take differences.
        profile: A function of ``r2``, entry by entry.
        slope: The profile with its derivative. Given that, the backward pass keeps only one matrix.

    Returns:
        ``[..., n, m]``, or ``[..., n, 1]`` if the pairs are matched.
    """
    if pairs.matched:
        return profile(((pairs.left - pairs.right) / lengthscale).square().sum(-1, keepdim=True))
    inputs = pairs.left, pairs.right, lengthscale
    if needs_plain_autograd():
        return profile(_distance(*inputs, center))
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        r2 = _distance(*inputs, center)
        return profile(r2) if slope is None else slope(r2)[0]  # which works in place
    if slope is None:
        return profile(_Distance.apply((center, _identity, None), *inputs))
    return _Distance.apply((center, profile, slope), *inputs)


def _distance(left: Tensor, right: Tensor, lengthscale: Tensor, center: Tensor | None) -> Tensor:
    if center is None:
        return r2_by_differences(left, right, lengthscale)
    return _by_product(augmented(left, right, lengthscale, center), right is left)


def r2_by_differences(left: Tensor, right: Tensor, lengthscale: Tensor) -> Tensor:
    """The scaled squared distances ``[..., n, m]``, summed one feature at a time."""
    pairs, total = Pairs(left, right, matched=False), None
    # Scaling after subtracting keeps every digit that the inputs have.
    if pairs.features_at_once() > 1:
        return pairs.sum_over_gaps(lambda gap, scale: (gap * scale).square(), lengthscale.reciprocal())
    for gap, scale in pairs.gaps(lengthscale.reciprocal()):
        gap = gap * scale
        total = gap * gap if total is None else torch.addcmul(total, gap, gap)
    return pairs.inner() if total is None else total


def augmented(left: Tensor, right: Tensor, lengthscale: Tensor, center: Tensor) -> tuple[Tensor, Tensor]:
    """``[a, |a|^2, 1]`` and ``[-2 b, 1, |b|^2]`` for the scaled points, whose inner products are ``r2``."""
    a = (left - center) / lengthscale
    b = a if right is left else (right - center) / lengthscale

    def extras(z: Tensor) -> tuple[Tensor, Tensor]:
        norm = (z * z).sum(-1, keepdim=True)
        return norm, torch.ones_like(norm)

    a_norm, a_one = extras(a)
    b_norm, b_one = (a_norm, a_one) if b is a else extras(b)
    return torch.cat([a, a_norm, a_one], -1), torch.cat([b * -2, b_one, b_norm], -1)


def _by_product(sides: Sequence[Tensor], symmetric: bool) -> Tensor:
    total = pooled_matmul(sides[0], sides[1].transpose(-1, -2))
    if symmetric and not needs_plain_autograd():
        total.diagonal(dim1=-2, dim2=-1).zero_()
    return total


def zero_clamped_slopes(slope: Tensor) -> Tensor:
    """Set the slopes of clamped, far-apart pairs to zero, since their huge differences would multiply them."""
    return torch.threshold(slope, 1e-60 if slope.dtype == torch.float64 else 1e-15, 0, out=pooled_out(slope))


class Moments(NamedTuple):
    """With ``z = (a - b) / lengthscale`` for each pair: the sums of ``weight * z^2``, and of ``weight * z``."""

    squares: Tensor
    by_row: Tensor | None = None
    by_column: Tensor | None = None

    def gradients(self, factor: Tensor | float, lengthscale: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor]:
        """The gradients of ``factor * sum(weight * r2)`` in a, b and the lengthscale, not summed to their shapes."""
        scale = factor * -2 / lengthscale
        if self.by_row is None or self.by_column is None:
            return None, None, self.squares * scale
        return self.by_row * -scale, self.by_column * scale, self.squares * scale


def moments_by_differences(
    weight: Tensor, left: Tensor, right: Tensor, lengthscale: Tensor, with_input_gradient: bool
) -> Moments:
    """The `Moments` of ``weight [..., n, m]``, a few features at a time. Only input gradients need the sums of z."""
    squares, by_row, by_column = [], [], []
    pairs = Pairs(left, right, matched=False)
    for gap, scale in pairs.stacked_gaps(max(pairs.features_at_once(), 1), lengthscale.reciprocal()):
        gap = gap * scale
        weighted = pooled_mul(weight.unsqueeze(-3), gap)
        if with_input_gradient:
            by_row.append(weighted.sum(-1))
            by_column.append(weighted.sum(-2))
        squares.append(weighted.mul_(gap).sum((-2, -1)).unsqueeze(-1))
    return Moments(*[torch.cat(sums, -2).mT for sums in (squares, by_row, by_column) if sums])


def weighted_sides(weight: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, and for each column, the weighted sum of the other's `augmented` side."""
    return exact_product(weight, second), exact_product(first.mT, weight).mT


def moments_by_product(
    row_sums: Tensor, column_sums: Tensor, sides: Sequence[Tensor], with_input_gradient: bool
) -> Moments:
    """The `Moments`, from the `weighted_sides` of the `augmented` points."""
    a, b = sides[0][..., :-2], sides[1][..., :-2] * -0.5
    by_row = torch.add(a * row_sums[..., -2:-1], row_sums[..., :-2], alpha=0.5)
    by_column = column_sums[..., :-2] - b * column_sums[..., -1:]
    squares = (by_row * a).sum(-2, keepdim=True) - (by_column * b).sum(-2, keepdim=True)
    return Moments(squares, by_row, by_column) if with_input_gradient else Moments(squares)


class _Distance(ClosedForm):
    """``profile(r2)``, for ``fixed = (center, profile, slope)``. Without a slope, the profile is the identity."""

    @staticmethod
    def reference(fixed: Any, left: Tensor, right: Tensor, lengthscale: Tensor) -> Tensor:
        center, profile, _ = fixed
        return profile(_distance(left, right, lengthscale, center))

    @staticmethod
    def forward(ctx: Any, fixed: Any, left: Tensor, right: Tensor, lengthscale: Tensor) -> Tensor:
        center, _, slope = fixed
        sides = () if center is None else augmented(left, right, lengthscale, center)
        r2 = _by_product(sides, right is left) if sides else r2_by_differences(left, right, lengthscale)
        result, slopes, ctx.factor = (r2, None, 1.0) if slope is None else slope(r2)
        ctx.save_for_backward(slopes, *sides)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Any]) -> Sequence[Tensor | None]:
        (left, right, lengthscale), (slopes, *sides) = inputs, saved
        slopes = slopes if sides or slopes is None else zero_clamped_slopes(slopes)
        weight, with_input_gradient = (
            upstream if slopes is None else pooled_mul(upstream, slopes),
            any(ctx.needs_input_grad[1:3]),
        )
        if sides:
            moments = moments_by_product(*weighted_sides(weight, *sides), sides, with_input_gradient)
        else:
            moments = moments_by_differences(weight, left, right, lengthscale, with_input_gradient)
        return moments.gradients(ctx.factor, lengthscale)
