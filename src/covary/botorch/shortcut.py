"""A fast path for the joint posterior of a few points under one radial kernel.

Optimizing an acquisition function asks for it hundreds of times. At a few hundred observations, building and pairing
covariance expressions would cost several times the arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from covary import settings
from covary._runtime import sizes
from covary._runtime.capture import needs_plain_autograd
from covary._runtime.checks import all_finite
from covary._runtime.overrides import runs_no_user_code
from covary._runtime.tensors import broadcast_shapes
from covary.botorch.standard import StandardGP
from covary.covariance import Constant, Covariance, Dense, Product, Radial
from covary.distributions import MultivariateNormal
from covary.linalg import ClosedForm
from covary.means import ConstantMean
from covary.models import ExactGP, SaasGP
from covary.models.exact_conditioning import ExactConditioning, has_data
from covary.posterior import Posterior
from covary.posterior.pairing import Route
from covary.posterior.prior import prior_at
from covary.solvers.conditionals.dense import DenseConditional

_precomputed: WeakKeyDictionary[Posterior, _Precomputed | None] = WeakKeyDictionary()


def predicted(model: torch.nn.Module, x: Tensor) -> MultivariateNormal | None:
    """``model(x)``, or None if the fast path does not apply. The general path then gives the result or the error."""
    if not isinstance(model, ExactGP) or type(model).__call__ is not ExactGP.__call__ or needs_plain_autograd():
        return None
    if settings.prior_mode.on() or settings.skip_posterior_variances.on() or not has_data(model):
        return None
    current = model._covary_cache.current(ExactConditioning(model, {}))
    if current is None or not current.is_replayable():
        return None
    posterior = current.posterior
    if posterior not in _precomputed:
        with torch.inference_mode(False), torch.no_grad():
            _precomputed[posterior] = _Precomputed.of(model, posterior)
    precomputed = _precomputed[posterior]
    if precomputed is None or not precomputed.applies_to(x):
        return None
    if precomputed.constant is not None:
        mean, covariance = _Moments.apply(precomputed, x)
    else:
        prior = prior_at(model, x)
        leaf, _ = scaled_radial(prior.lazy_covariance)
        if leaf is None:
            return None
        shift, covariance = _Moments.apply(precomputed, leaf.left)
        mean = prior.loc + shift
    if not (all_finite(mean.detach()) and all_finite(x.detach())):
        return None
    mean, covariance = current.linked(mean, covariance, x)
    return MultivariateNormal(mean, Dense(covariance))


def scaled_radial(covariance: Covariance) -> tuple[Radial | None, Tensor | float]:
    """The leaf and the outputscale of a covariance that is a scaled radial kernel. Otherwise the leaf is None."""
    if type(covariance) is not Product:
        return covariance if type(covariance) is Radial else None, 1.0
    inner, *factors = covariance.parts
    if any(type(factor) is not Constant for factor in factors):
        return None, 1.0
    leaf, scale = scaled_radial(inner)
    return leaf, math.prod((factor.compute_dense() for factor in factors), start=scale)


class _Precomputed:
    """The parts of a prediction that do not depend on the test points."""

    @classmethod
    def of(cls, model: ExactGP, posterior: Posterior) -> _Precomputed | None:
        weights, (x, *others) = posterior.conditional, posterior.train_inputs
        if (
            posterior.route is not Route.PAIRED
            or posterior.observed is not None
            or type(weights) is not DenseConditional
        ):
            return None
        prior = prior_at(model, x, *others)
        leaf, scale = scaled_radial(prior.lazy_covariance)
        if (
            leaf is None
            or leaf.profile.slope is None
            or not 0 < weights.count <= sizes.SHORTCUT_MAX_OBSERVATIONS
            or others
        ):
            return None
        if not x.dtype == leaf.dtype == weights.alpha.dtype:
            return None
        # Only of our own models is it known that forward does nothing else, wherever the points lie.
        is_plain = type(model) in (StandardGP, SaasGP) and type(model.mean_module) is ConstantMean and leaf.left is x
        is_plain = is_plain and runs_no_user_code(model)
        return cls(x, leaf, scale, weights, prior.loc[..., :1].clone() if is_plain else None)

    def __init__(self, x: Tensor, leaf: Radial, scale: Any, weights: DenseConditional, constant: Tensor | None) -> None:
        self.like, self.constant, self.scale = (x.shape[-1], x.dtype, x.device), constant, scale
        self.profile, self.lengthscale = leaf.profile, leaf.parameters[0].detach()
        self.points, self.center = leaf.left, leaf.prepared().center
        if self.center is not None:
            self.scaled = (self.points - self.center) / self.lengthscale
            self.norms = self.scaled.square().sum(-1).unsqueeze(-2)
            self.scaled_t = self.scaled.mT
        rows = [*(pad(panel, (0, weights.count - panel.shape[-1])) for panel in weights.factors), weights.alpha.mT]
        batch = broadcast_shapes(*[row.shape[:-2] for row in rows])
        # [..., n + 1, n]: one product with the correlations gives both their whitened form and the mean's shift.
        self.rows = torch.cat([row.expand(*batch, -1, -1) for row in rows], -2) * scale
        self.rows_t = self.rows.mT
        self.width = self.rows[..., 0].numel() * (self.points.shape[-1] if self.center is None else 1)

    def applies_to(self, x: Tensor) -> bool:
        few = (
            x.dim() > 1
            and x.shape[-2] <= sizes.SHORTCUT_MAX_POINTS
            and x.shape[:-1].numel() * self.width <= sizes.SHORTCUT_MAX_ENTRIES
        )
        return few and (x.shape[-1], x.dtype, x.device) == self.like

    def moments(self, features: Tensor, profile: Callable[[Tensor], Tensor]) -> tuple[Any, ...]:
        """``k alpha [..., q]``, the posterior covariance ``[..., q, q]``, and then what their gradient needs."""
        if self.center is None:
            cross = self._scaled_differences(features, self.points)
            r2 = (cross * cross).sum(-1)
        else:
            cross = (features - self.center) / self.lengthscale
            r2 = torch.add(self.norms, _batched_matmul(cross, self.scaled_t), alpha=-2).add_(
                (cross * cross).sum(-1, True)
            )
        both = _batched_matmul(profile(r2), self.rows_t)
        shift, whitened = both.select(-1, -1), both[..., :-1]
        if features.shape[-2] == 1:
            return shift, self.scale - (whitened * whitened).sum(-1, keepdim=True), whitened, cross, None
        own = self._scaled_differences(features, features)
        return shift, profile((own * own).sum(-1)) * self.scale - whitened @ whitened.mT, whitened, cross, own

    def _scaled_differences(self, left: Tensor, right: Tensor) -> Tensor:
        return (left.unsqueeze(-2) - right.unsqueeze(-3)) / self.lengthscale.unsqueeze(-2)


class _Moments(ClosedForm):
    """`_Precomputed.moments` plus any constant mean, with the gradient in the test features in closed form."""

    @staticmethod
    def reference(precomputed: Any, features: Tensor) -> tuple[Tensor, Tensor]:
        shift, covariance, *_ = precomputed.moments(features, precomputed.profile.value)
        return shift if precomputed.constant is None else precomputed.constant + shift, covariance

    @staticmethod
    def forward(ctx: Any, precomputed: Any, features: Tensor) -> tuple[Tensor, Tensor]:
        slopes = []

        def profile(r2: Tensor) -> Tensor:
            value, slope, ctx.factor = precomputed.profile.slope(r2)
            slopes.append(slope)
            return value

        shift, covariance, *intermediates = precomputed.moments(features, profile)
        ctx.save_for_backward(*intermediates, *slopes)
        return shift.clone() if precomputed.constant is None else precomputed.constant + shift, covariance

    @staticmethod
    def backward(ctx: Any, upstream: Any, inputs: Sequence[Tensor], saved: Sequence[Any]) -> list[Tensor]:
        precomputed, (by_shift, by_covariance), (whitened, cross, own, *slopes) = ctx.fixed, upstream, saved
        both_sides = by_covariance + by_covariance.mT
        weight = _batched_matmul(
            torch.cat([-both_sides @ whitened, by_shift.unsqueeze(-1)], -1), precomputed.rows
        ).mul_(slopes[0])
        # `weight` is the gradient in each squared distance, whose own gradient is along the pair's difference.
        if precomputed.center is None:
            gradient = (weight.unsqueeze(-1) * cross).sum(-2)
        else:
            gradient = cross * weight.sum(-1, keepdim=True) - _batched_matmul(weight, precomputed.scaled)
        if own is not None:
            gradient += ((both_sides * slopes[1] * precomputed.scale).unsqueeze(-1) * own).sum(-2)
        return [gradient.mul_(2 * ctx.factor).div_(precomputed.lengthscale)]


def _batched_matmul(left: Tensor, right: Tensor) -> Tensor:
    # matmul would copy a batch of matrices on the right for each member of a larger batch on the left.
    return left @ right if right.dim() == 2 else torch.einsum("...ij,...jk->...ik", left, right)
