"""The Woodbury solver, for ``F F^T + diag(d)`` with m features.

Write ``f = F w`` with ``w ~ N(0, I)``, and ``A = F / sqrt(d)``. That is the linear regression of `regression.py`, whose
m x m precision ``I + A^T A = L L^T`` is the only matrix factorized.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.capture import capturing, needs_plain_autograd, static_shape, unwrapped
from covary._runtime.speculation import read_flag
from covary._runtime.tensors import (
    broadcast_shapes,
    cast,
    cast_like,
    float64_device,
    identity_like,
    promoted,
    to_float64,
    widest_dtype,
)
from covary.covariance import Covariance, Diagonal, Reduced, Root, Sum
from covary.covariance.features import has_exact_kernel
from covary.covariance.low_rank import has_real_root, rank, split
from covary.covariance.structure import Structure, analyze
from covary.errors import NotPSDError
from covary.solvers.conditionals.factored import FactoredConditional, Whitener
from covary.solvers.low_rank import collapsed
from covary.solvers.low_rank.regression import Regression, regress
from covary.solvers.protocol import Conditional, Solver, Traits
from covary.solvers.rounding import bound_suits_float32

_EPS32 = torch.finfo(torch.float32).eps
_NOISE_RANGE = 1e10  # beyond this, the quietest points round the others out of A^T A


@dataclass(frozen=True)
class LowRank(Solver):
    """The Woodbury identity: exact for m features plus noise, in $O(n m^2)$ time and $O(n m)$ memory.

    $$(F F^T + D)^{-1} = D^{-1} - D^{-1} F (I + F^T D^{-1} F)^{-1} F^T D^{-1}$$

    It takes sums, products and multiples of low-rank terms, such as `InducingPointKernel`, `RFFKernel` and
    `LinearKernel` give. The noise D must be diagonal and positive. It is chosen automatically when m is below n.

    Examples:
        >>> import covary
        >>> covariance, y = covary.kernels.LinearKernel()(torch.rand(50, 3)).add_jitter(0.1), torch.randn(50)
        >>> dense = covary.solvers.Cholesky().log_density(covariance, y)
        >>> torch.allclose(LowRank().log_density(covariance, y), dense, rtol=1e-3)
        True
    """

    def accepts(self, structure: Structure) -> bool:
        """Whether it is quicker than the dense solver for this covariance, and as accurate."""
        covariance, width = structure.covariance, structure.rank
        if not width or capturing() or width >= covariance.shape[-1] or not has_real_root(covariance):
            return False
        noises = [part.tensor for part in Sum.of(covariance).parts if isinstance(part, Diagonal)]
        if not noises:
            return False
        noise = sum(noises[1:], noises[0])
        return not read_flag(unwrapped(noise.amin(-1) * _NOISE_RANGE <= noise.amax(-1)).any())

    def log_density(self, covariance: Covariance, residual: Tensor) -> Tensor:
        dtype = widest_dtype(covariance.dtype, residual.dtype)
        device, residual = residual.device, cast(residual, dtype)
        if dtype == torch.float32 and not _inducing_points_suit_float32(covariance):
            residual = to_float64(residual)
        if (quick := collapsed.log_density(covariance, residual)) is not None:
            return cast(quick, dtype)
        scaled, noise_std, target = scaled_features(covariance, residual)
        if scaled.dtype != torch.float64 and (
            capturing()
            or not read_flag(unwrapped(linalg.float32_suffices(scaled.detach().norm(dim=-1).square())).all())
        ):
            scaled, noise_std, target = (to_float64(t) for t in (scaled, noise_std, target))
        # A batch of residuals that share A would each get a copy of its gradient.
        by_hand = (
            not needs_plain_autograd() and broadcast_shapes(scaled.shape[:-2], target.shape[:-2]) == scaled.shape[:-2]
        )
        evidence = _Evidence.apply(None, scaled, target) if by_hand else regress(scaled, target).log_evidence()
        result = cast(evidence - noise_std.log().sum((-2, -1)), dtype)
        return result if result.device == device else result.to(device)

    def condition(self, covariance: Covariance, residual: Tensor) -> Conditional:
        like = residual.new_empty((), dtype=widest_dtype(covariance.dtype, residual.dtype))
        scaled, noise_std, target = scaled_features(covariance, to_float64(residual))
        return _FunctionSpace(scaled, noise_std, regress(scaled, target), like)


def _inducing_points_suit_float32(covariance: Covariance) -> bool:
    """Decided before the features are computed. The trace term decides alike, and so can reuse them."""

    def exact(leaf: Any) -> Covariance:
        return leaf.exact if has_exact_kernel(leaf) else leaf

    parts = Sum.of(covariance).parts
    priors = [part.map_leaves(exact) for part in parts if any(map(has_exact_kernel, part.leaves()))]
    noises = [part for part in parts if isinstance(part, Diagonal)]
    return not (priors and noises) or bound_suits_float32(priors, Sum.of(*noises))


def scaled_features(covariance: Covariance, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``A [..., n, m]``, ``sqrt(d) [..., n, 1]`` and ``residual / sqrt(d) [..., n, 1]``, in the residual's dtype."""
    if not rank(covariance):
        raise ValueError(
            "solvers.LowRank needs a covariance made of low-rank terms and noise, as InducingPointKernel, RFFKernel "
            "and LinearKernel give.\nLeave solver= out, and one that suits the model is chosen."
        )
    if covariance.device != residual.device or any(leaf.dtype != residual.dtype for leaf in covariance.leaves()):
        covariance = covariance.to(residual)
    root, diagonal = split(covariance)
    assert root is not None
    if diagonal is None or not (
        capturing() or (has_real_root(covariance) and read_flag(~unwrapped(diagonal <= 0).any(), usually=True))
    ):
        raise NotPSDError(
            "solvers.LowRank needs positive noise at every point, and no subtracted term.\n"
            "Leave solver= out, and the dense solver takes over where it must."
        )
    noise_std = diagonal.sqrt().unsqueeze(-1)
    return root / noise_std, noise_std, residual.unsqueeze(-1) / noise_std


class _Evidence(linalg.ClosedForm):
    """Its gradient in A is ``misfit weights^T - A (I + A^T A)^-1``: one product, where autograd takes four."""

    @staticmethod
    def reference(fixed: None, scaled: Tensor, target: Tensor) -> Tensor:
        return regress(scaled, target).log_evidence()

    @staticmethod
    def forward(ctx: Any, fixed: None, scaled: Tensor, target: Tensor) -> Tensor:
        fit = regress(scaled, target)
        ctx.save_for_backward(*fit)
        return fit.log_evidence()

    @staticmethod
    def backward(
        ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        scaled, (factor, weights, misfit) = inputs[0], saved
        upstream = -upstream[..., None, None]
        grad_target, inverse = upstream * misfit, linalg.inverse_from_factor_(factor.clone(), whole=True)
        return (scaled @ (upstream * inverse)).addcmul_(grad_target, weights.mT, value=-1), grad_target


class _FunctionSpace(FactoredConditional):
    """The posterior for any cross-covariance with the observations, in O(n m) for each test point.

    Its whitener is Andrews' square root ``S = d^-1/2 (I - A L^-T (L + I)^-1 A^T)`` of ``K^-1``. Unlike Woodbury's
    formula, that does not square the rounding error.
    """

    weights: Tensor
    inverse: Tensor

    def __init__(self, scaled: Tensor, noise_std: Tensor, fit: Regression, like: Tensor) -> None:
        identity = identity_like(fit.factor)
        inverse = linalg.solve_lower(fit.factor, identity).mT
        mixing = inverse @ linalg.solve_lower(fit.factor + identity, identity)
        whitener = Whitener(_AndrewsReduced, [tensor.contiguous() for tensor in (mixing, noise_std, scaled)])
        # Alpha is of the order of 1 / noise, and cancels down to the order of the targets.
        super().__init__((fit.misfit / noise_std).contiguous(), whitener, needs_float64=True)
        self.model_dtype = like.dtype
        self.register_buffer("weights", fit.weights.contiguous())
        self.register_buffer("inverse", inverse.contiguous())

    def for_paired(self, prior: Covariance) -> Conditional:
        _, noise_std, scaled = self.factors
        if rank(prior) != scaled.shape[-1]:  # the noise has features of its own
            return self
        with torch.no_grad():
            # Whether rounding would move a mean by about 0.1% of the signal, or a deviation by 0.1% of the noise's.
            root = scaled * noise_std
            signal, terms = (root @ self.weights).std((-2, -1)), (root.abs() @ self.weights.abs()).amax((-2, -1))
            needs_float64 = bool(unwrapped((_EPS32 * terms > 1e-4 * signal) | _noise_too_low_for_float32(scaled)).any())
        dtype = self.weights.dtype if needs_float64 else self.model_dtype
        return WeightSpace(cast(self.weights, dtype), cast(self.inverse, dtype), scaled.shape[-2], needs_float64)


def _noise_too_low_for_float32(scaled: Tensor) -> Tensor:
    return _EPS32 * scaled.norm(dim=-1).amax(-1) > 1e-3


class _AndrewsReduced(Reduced):
    @staticmethod
    def whiten(cross: Tensor, *panels: Tensor) -> Tensor:
        """``cross S``."""
        cross, mixing, noise_std, scaled = promoted(cross, *panels)
        cross = cross / noise_std.transpose(-1, -2)
        return cross - cross @ scaled @ mixing @ scaled.transpose(-1, -2)


class WeightSpace(Conditional):
    """``w ~ N(weights, weight_root weight_root^T)``. A test point costs O(m^2), whatever n was."""

    traits = Traits(needs_points=False)
    weights: Tensor
    weight_root: Tensor | None

    def __init__(self, weights: Tensor, weight_root: Tensor | None, count: int, needs_float64: bool) -> None:
        super().__init__()
        self.count, self.needs_float64 = count, needs_float64
        self.register_buffer("weights", weights)
        self.register_buffer("weight_root", weight_root)

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        if rank(prior) != static_shape(self.weights)[-2]:
            raise RuntimeError(
                "The model's forward gives another kind of covariance at these points than at the training points.\n"
                "Pass solver=covary.solvers.Cholesky() to the model."
            )
        dtype = prior.dtype if self.needs_float64 else widest_dtype(prior.dtype, self.weights.dtype)
        root, diagonal = split(prior.double() if self.weights.dtype == torch.float64 != prior.dtype else prior)
        assert root is not None
        shift = cast((root @ cast(self.weights, root.dtype)).squeeze(-1), dtype)
        if self.weight_root is None:
            return shift, prior
        # Keep a diagonal even if it is zero: a bare root is sampled from m draws, and callers bring one for each point.
        rest = torch.zeros_like(root[..., 0]) if diagonal is None else diagonal
        return shift, Sum(Root(cast(root @ cast(self.weight_root, root.dtype), dtype)), Diagonal(cast(rest, dtype)))

    def with_observations(self, covariance: Covariance, residual: Tensor) -> Conditional | None:
        """Regress the k new observations, with this as the prior of w: O(m^2 (m + k))."""
        structure = analyze(covariance)
        if self.weight_root is None or structure.rank != self.weights.shape[-2] or not LowRank().accepts(structure):
            return None
        new, device = slice(self.count, None), float64_device(residual.device)
        weights, weight_root, added = (
            t.to(device).double() for t in (self.weights, self.weight_root, residual[..., new])
        )
        scaled, _, target = scaled_features(covariance.submatrix(new, new), added)
        if self.weights.dtype != torch.float64 and _noise_too_low_for_float32(scaled).any():
            return None
        fit = regress(scaled @ weight_root, target - scaled @ weights)
        weights, weight_root = (
            weights + weight_root @ fit.weights,
            linalg.solve_lower(fit.factor, weight_root.mT).mT.contiguous(),
        )
        weights, weight_root = cast_like(weights, self.weights), cast_like(weight_root, self.weights)
        return WeightSpace(weights, weight_root, residual.shape[-1], self.needs_float64)

    def for_mean(self) -> Conditional:
        return WeightSpace(self.weights, None, self.count, self.needs_float64)
