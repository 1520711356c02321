"""The joint posterior of a few points under one scaled radial kernel, as a single autograd node.

A controller or an acquisition function asks for it hundreds of times. At a few hundred observations, pairing and
evaluating covariance expressions would cost several times the arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from covary._runtime import sizes
from covary._runtime.capture import is_plain_eager
from covary._runtime.tensors import broadcast_shapes, cast, cast_like, diagonal_of, float64_device, rounds_products
from covary.covariance import Anchor, Covariance, Dense, Leaf, Profile, Span
from covary.covariance.distance import zero_clamped_slopes
from covary.covariance.leaf import same_span
from covary.covariance.reduced import floor_variance
from covary.covariance.structure import scaled_radial
from covary.linalg import ClosedForm
from covary.solvers import Conditional
from covary.solvers.conditionals.dense import DenseConditional


class Evaluated(Leaf):
    """A posterior covariance ``tensor [..., q, q]``, whose variances are floored in the units of ``prior [..., 1]``.

    The dtype of ``prior`` is that in which the entries were computed, and so decides the floor.
    """

    is_tileable = False

    def __init__(self, tensor: Tensor, prior: Tensor) -> None:
        self.tensor, self.prior = tensor, prior

    def compute_shape(self) -> torch.Size:
        return self.tensor.shape

    def compute_dense(self) -> Tensor:
        return self.tensor

    def compute_diagonal(self) -> Tensor:
        return cast(floor_variance(cast(diagonal_of(self.tensor), self.prior.dtype), self.prior), self.tensor.dtype)

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        block = self.tensor[..., rows, :][..., columns]
        return Evaluated(block, self.prior) if same_span(rows, columns) else Dense(block)

    def tensors(self) -> list[Tensor]:
        return [self.tensor, self.prior]

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        return Evaluated(change(self.tensor), change(self.prior))

    def converted_like(self, like: Tensor) -> Covariance:
        has_float64 = float64_device(like.device) == like.device
        return Evaluated(cast_like(self.tensor, like), self.prior.to(like.device, None if has_float64 else like.dtype))


class ScaledRadial(NamedTuple):
    """``scale * profile(|(a - b) / lengthscale|^2)``, where the profile has a slope."""

    profile: Any
    lengthscale: Tensor
    scale: Tensor | None


class FusedMoments:
    """A dense posterior over one radial leaf, with the features ``points [..., n, d]`` of its observations."""

    @classmethod
    def of(cls, conditional: Conditional, anchors: Sequence[Anchor]) -> FusedMoments | None:
        """None unless the posterior is of that form, and small."""
        kinds = [anchor.kind for anchor in anchors]
        if type(conditional) is not DenseConditional or kinds[:1] != ["Radial"] or {*kinds[1:]} - {"Constant"}:
            return None
        points = anchors[0].inputs
        if (
            points is None
            or not points.is_floating_point()
            or not points.is_cpu  # its checks would each stall a GPU
            or not 0 < conditional.count <= sizes.FUSED_MAX_OBSERVATIONS
        ):
            return None
        batches = [panel.shape[:-2] for panel in conditional.factors]
        if not batches or broadcast_shapes(*batches, conditional.alpha.shape[:-2]) != broadcast_shapes(*batches):
            return None  # a batch of targets shares one covariance
        return cls(conditional, points, anchors[0].center, len(kinds))

    def __init__(self, conditional: DenseConditional, points: Tensor, center: Tensor | None, leaves: int) -> None:
        self.conditional, self.points, self.center, self.leaves = conditional, points, center, leaves
        self.batch = broadcast_shapes(*[t.shape[:-2] for t in (points, conditional.alpha, *conditional.factors)])
        self.weights: _Weights | None = None

    def _are_few(self, x: Tensor) -> bool:
        """Whether these test features ``[..., q, d]`` are few enough."""
        sides = zip_longest(x.shape[-3::-1], self.batch[::-1], fillvalue=1)
        # Zero if the batches do not broadcast.
        count, rows = (
            self.conditional.count,
            x.shape[-2] * math.prod([a * b if 1 in (a, b) else a * (a == b) for a, b in sides]),
        )
        # Differences take a pass for each feature, at a fraction of a matrix product's speed.
        width = count + (16 * self.points.shape[-1] if self.center is None else 0)
        return x.shape[-2] <= sizes.FUSED_MAX_POINTS and 0 < rows * count * width <= sizes.FUSED_MAX_PRODUCTS

    def kernel_of(self, prior: Covariance) -> tuple[Tensor, ScaledRadial] | None:
        """The test features and their kernel, or None if the prior is of another form."""
        leaf, scale = scaled_radial(prior)
        if leaf is None or leaf.right is not None or leaf.profile.slope is None or len(leaf.parameters) > 1:
            return None
        kernel = ScaledRadial(leaf.profile, leaf.parameters[0], scale if isinstance(scale, Tensor) else None)
        return (leaf.left, kernel) if len([*prior.leaves()]) == self.leaves else None

    def moments(self, features: Tensor, kernel: ScaledRadial) -> tuple[Tensor, Covariance] | None:
        """`Conditional.predict`, differentiable in the test features alone. None if the general path must serve."""
        (profile, lengthscale, scale), points, alpha = kernel, self.points, self.conditional.alpha
        if has_torch_function((features, lengthscale)) or not is_plain_eager():
            return None
        if (features.shape[-1], features.device) != (points.shape[-1], points.device) or rounds_products(alpha):
            return None
        if any(t is not None and t.dtype != points.dtype for t in (features, lengthscale, scale)):
            return None
        if (alpha.dtype != points.dtype and not self.conditional.needs_float64) or not self._are_few(features):
            return None
        weights = self.weights
        if weights is None:
            with torch.inference_mode(False), torch.no_grad():
                weights = self.weights = self._weights(lengthscale, scale)
        # A forward may choose its hyperparameters by its inputs.
        if not (_equal(lengthscale, weights.given[0]) and _equal(scale, weights.given[1])):
            return None
        wide, fixed = cast(features, alpha.dtype), (weights, profile)
        if torch.is_grad_enabled() and features.requires_grad:
            shift, covariance = _Moments.apply(fixed, wide)
        else:
            shift, covariance, *_ = weights.moments(wide, lambda r2: profile.slope(r2)[0])
        return cast(shift, points.dtype), Evaluated(cast(covariance, points.dtype), weights.prior)

    def _weights(self, lengthscale: Tensor, scale: Tensor | None) -> _Weights:
        alpha, count = self.conditional.alpha, self.conditional.count
        given = lengthscale.clone(), None if scale is None else scale.clone()
        amplitude = lengthscale.new_ones(1, 1) if given[1] is None else given[1]
        rows = alpha.new_zeros(*broadcast_shapes(self.batch, amplitude.shape[:-2]), count + 1, count)
        start = 0
        for panel in (*self.conditional.factors, alpha.mT):
            rows[..., start : start + panel.shape[-2], : panel.shape[-1]] = panel
            start += panel.shape[-2]
        points, inverse = cast(self.points, alpha.dtype), cast(given[0], alpha.dtype).reciprocal()
        center = scaled = norms = None
        if self.center is not None:
            center = cast(self.center, alpha.dtype)
            scaled = (points - center) * inverse
            norms = scaled.square().sum(-1).unsqueeze(-2)
        wide = cast(amplitude, alpha.dtype)
        return _Weights(given, wide[..., 0], wide, inverse, rows.mul_(wide), points, center, scaled, norms)


def _equal(found: Tensor | None, expected: Tensor | None) -> bool:
    return found is expected if found is None or expected is None else torch.equal(found, expected)


class _Weights(NamedTuple):
    """The parts of a prediction that do not depend on the test points."""

    given: tuple[Tensor, Tensor | None]
    """The lengthscale and any outputscale that they were computed for."""
    prior: Tensor
    scale: Tensor
    inverse_lengthscale: Tensor
    rows: Tensor
    """``[..., n + 1, n]``: ``L^-1`` over ``alpha^T``, scaled. One product gives the whitened form and the shift."""
    points: Tensor
    center: Any
    """The `expansion_center`, with the points around it in lengthscales and their squared norms; or all None."""
    scaled: Any
    norms: Any

    def moments(self, features: Tensor, profile: Callable[[Tensor], Tensor]) -> tuple[Any, ...]:
        """``k alpha [..., q]``, the posterior covariance ``[..., q, q]``, and then what their gradient needs."""
        if self.center is None:
            cross = self._scaled_differences(features, self.points)
            r2 = (cross * cross).sum(-1)
        else:
            cross = (features - self.center) * self.inverse_lengthscale
            r2 = torch.add(self.norms, _matmul(cross, self.scaled.mT), alpha=-2).add_((cross * cross).sum(-1, True))
        both = _matmul(profile(r2), self.rows.mT)
        shift, whitened = both.select(-1, -1), both[..., :-1]
        if features.shape[-2] == 1:
            return shift, self.scale - (whitened * whitened).sum(-1, keepdim=True), whitened, cross, None
        own = self._scaled_differences(features, features)
        return shift, profile((own * own).sum(-1)) * self.scale - whitened @ whitened.mT, whitened, cross, own

    def _scaled_differences(self, left: Tensor, right: Tensor) -> Tensor:
        return (left.unsqueeze(-2) - right.unsqueeze(-3)) * self.inverse_lengthscale.unsqueeze(-2)


class _Moments(ClosedForm):
    """`_Weights.moments`, with the gradient in the test features in closed form."""

    @staticmethod
    def reference(fixed: tuple[_Weights, Profile], features: Tensor) -> tuple[Tensor, ...]:
        return fixed[0].moments(features, fixed[1].value)[:2]

    @staticmethod
    def forward(ctx: Any, fixed: Any, features: Tensor) -> tuple[Tensor, Tensor]:
        slopes = []

        def profile(r2: Tensor) -> Tensor:
            value, slope, ctx.factor = fixed[1].slope(r2)
            slopes.append(slope)
            return value

        shift, covariance, *intermediates = fixed[0].moments(features, profile)
        ctx.save_for_backward(*intermediates, *slopes)
        return shift.clone(), covariance

    @staticmethod
    def backward(ctx: Any, upstream: Any, inputs: Sequence[Tensor], saved: Sequence[Any]) -> list[Tensor]:
        (weights, _), (by_shift, by_covariance), (whitened, cross, own, *slopes) = ctx.fixed, upstream, saved
        both_sides = by_covariance + by_covariance.mT
        by_whitened = both_sides * whitened if own is None else both_sides @ whitened
        # Minus the gradient in each squared distance, whose own gradient is along the pair's difference.
        weight = _matmul(torch.cat([by_whitened, -by_shift.unsqueeze(-1)], -1), weights.rows)
        if weights.center is None:
            gradient = (weight.mul_(zero_clamped_slopes(slopes[0])).unsqueeze(-1) * cross).sum(-2)
        else:
            gradient = cross * weight.mul_(slopes[0]).sum(-1, keepdim=True) - _matmul(weight, weights.scaled)
        if own is not None:
            gradient -= ((both_sides * zero_clamped_slopes(slopes[1]) * weights.scale).unsqueeze(-1) * own).sum(-2)
        return [gradient.mul_(weights.inverse_lengthscale).mul_(-2 * ctx.factor)]


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    # matmul would copy a batch of matrices on the right for each member of a larger batch on the left.
    return left @ right if right.dim() == 2 else torch.einsum("...ij,...jk->...ik", left, right)
