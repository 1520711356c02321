"""The log density in SGPR's collapsed bound (Titsias 2009), ``Kxz Kzz^-1 Kzx + diag(d)``, with a closed-form gradient.

Write ``L L^T = Kzz``, ``A = Kxz L^-T / sqrt(d)`` and ``B = I + A^T A``, and let w be the posterior mean of the weights.
The gradient in A is ``misfit w^T - A B^-1``. The objective's trace term adds a multiple of A, so one product with an
m x m matrix carries both back to ``Kxz``, and the gradient in ``Kzz`` follows from ``A^T A``. That is 4 n m^2
operations in all, where autograd takes 12, and A is the only n x m matrix.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.memory import require_memory
from covary._runtime.speculation import read_flag
from covary._runtime.tensors import cast, rounds_products
from covary._runtime.workspace import pooled_empty, pooled_matmul
from covary.covariance import Covariance, Diagonal
from covary.covariance.features import Nystrom, inducing_matrix, whitening_needs_float64
from covary.covariance.structure import analyze
from covary.linalg import panels
from covary.solvers.low_rank.regression import OtherRows, Regression, Sums, regress, solve_weights
from covary.solvers.low_rank.strips import Strips, has_strips


def log_density(
    covariance: Covariance, residual: Tensor, others: OtherRows | None = None, shards: int = 1
) -> Tensor | None:
    """The log density; or None unless it is one such matrix, with noise that is the same everywhere or is not learned.

    It caches the diagonal of ``Kxz Kzz^-1 Kzx`` in the `Nystrom` leaf, where the trace term will look for it. With
    ``others``, it is the part of one of several ``shards``, as in `Regression.log_evidence`.
    """
    structure = analyze(covariance)
    leaf, noises = structure.kernel, structure.noise
    if type(leaf) is not Nystrom or structure.scales or len(noises) != 1 or type(noises[0]) is not Diagonal:
        return None
    noise, dtype = noises[0].tensor, residual.dtype
    if leaf.own is not None or leaf.whitening is not None or not has_strips(leaf.cross) or rounds_products(residual):
        return None
    if leaf.dim() != 2 or not noise.shape == residual.shape == leaf.shape[-1:] or leaf.device != residual.device:
        return None
    noise = noise[:1] if noise.stride() == (0,) else noise
    if (noise.requires_grad and len(noise) > 1) or not read_flag((noise > 0).all()):
        return None
    matrix = inducing_matrix(leaf.inducing)
    inverse = linalg.invert_lower_(linalg.cholesky(matrix.detach()))
    cross = leaf.cross.to(torch.float64 if whitening_needs_float64(matrix, inverse.mT) else dtype).prepared()
    found = _Collapsed.apply((cross, inverse, others, shards), noise.double(), residual, matrix, *cross.tensors())
    leaf.explained[dtype, torch.is_grad_enabled()] = cast(found[1:], dtype)
    return cast(found[0], dtype)


def _outputs(fit: Regression, noise: Tensor, explained: Tensor, shards: int) -> Tensor:
    return torch.cat([fit.log_evidence((2 * math.pi * noise).log().mean(), shards).unsqueeze(0), explained])


class _Collapsed(linalg.ClosedForm):
    """``[1 + n]`` in float64: the log density, and then the diagonal of ``Kxz Kzz^-1 Kzx``."""

    @staticmethod
    def reference(fixed: Any, noise: Tensor, residual: Tensor, matrix: Tensor, *tensors: Tensor) -> Tensor:
        features = linalg.solve_lower(linalg.cholesky(matrix), fixed[0].with_tensors(tensors).to_dense().double().mT).mT
        noise_std = noise.sqrt().unsqueeze(-1)
        return _outputs(
            regress(features / noise_std, residual.unsqueeze(-1) / noise_std, fixed[2]),
            noise,
            features.square().sum(-1),
            fixed[3],
        )

    @staticmethod
    def forward(ctx: Any, fixed: Any, *inputs: Tensor) -> Tensor:
        (cross, inverse, others, shards), (noise, residual, matrix, *_) = fixed, inputs
        strips, like, precision = Strips(cross), cross.zero_scalar(), noise.rsqrt().expand_as(residual).unsqueeze(-1)
        require_memory(cross.numel() * like.itemsize, like.device, "Sparse regression", "Use fewer inducing points.")
        scaled, explained = pooled_empty(like, cross.shape), matrix.new_empty(residual.shape)
        whitening, scale, target = inverse.mT.to(like), precision.to(like), residual.unsqueeze(-1) * precision
        for position, rows in enumerate(strips.spans):
            features = panels.with_upper(strips.entries(position, keep=False), whitening, out=scaled[rows])
            explained[rows] = torch.linalg.vecdot(features, features)
            features.mul_(scale[rows])

        wide = like.dtype if read_flag(linalg.float32_suffices(explained / noise)) else torch.float64
        gram, projected = torch.zeros_like(matrix, dtype=wide), torch.zeros_like(matrix[:, :1])
        for rows in strips.spans:
            strip = cast(scaled[rows], wide)
            panels.lower_half(strip.mT, strip, onto=gram)
            projected += strip.mT @ cast(target[rows], wide)
        gram = panels.mirrored_(gram).double()
        factor, weights = solve_weights(Sums(gram, projected), others)
        # A^T misfit, which over all the rows is w.
        pull = weights if others is None else projected - gram @ weights
        misfit = target - torch.cat([cast(scaled[rows], wide) @ cast(weights, wide) for rows in strips.spans])
        ctx.save_for_backward(scaled, scale, gram, factor, weights, pull, misfit)
        ctx.wide = wide
        return _outputs(Regression(factor, weights, misfit), noise, explained, shards)

    @staticmethod
    def backward(
        ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        (template, inverse, others, _), (scaled, scale, gram, factor, weights, pull, misfit) = ctx.fixed, saved
        noise, residual, _, *tensors = inputs
        grad_density, multiples = upstream[0], 2 * upstream[1:] * noise
        multiple, rounding = multiples.mean(), 8 * torch.finfo(residual.dtype).eps
        if read_flag(((multiples - multiple).abs() > rounding * multiple.abs()).any()):
            return NotImplemented  # the closed form needs the trace term to weigh every point alike
        mixing = linalg.inverse_from_factor_(factor.clone(), whole=True)
        leverage = len(gram) - mixing.trace() if others is None else (mixing * gram).sum()  # tr(B^-1 A^T A)
        grad_noise = 0.5 * grad_density * (misfit.square().sum() - len(misfit) + leverage) / noise[:1]
        mixing.mul_(-grad_density).diagonal().add_(multiple)
        grad_matrix = panels.through_whitening(
            panels.lower_half(mixing, gram, grad_density * weights * pull.mT), inverse
        )
        grad_target = grad_density * misfit
        grad_residual = -grad_target.squeeze(-1) * noise.rsqrt()

        # Where the trace term's multiple of A dominates, its rounding hides that of A B^-1, and float32 will do.
        dtype = scaled.dtype if read_flag(multiple.abs() > 0.5 * grad_density.abs()) else ctx.wide
        to_cross, alpha, grad_target = (
            cast(t, dtype) for t in (panels.with_lower(mixing, inverse), weights.mT @ inverse, grad_target)
        )
        strips = Strips(template.with_tensors(tensors))
        for position, rows in enumerate(strips.spans if any(ctx.needs_input_grad[4:]) else ()):
            grad_strip = (
                pooled_matmul(cast(scaled[rows], dtype), to_cross).addcmul_(grad_target[rows], alpha).mul_(scale[rows])
            )
            strips.accumulate(position, cast(grad_strip, scaled.dtype))
        return grad_noise if len(noise) == 1 else None, grad_residual, grad_matrix, *strips.gradients()
