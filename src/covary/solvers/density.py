"""The Gaussian log density from a dense factor, with its gradient in closed form.

With ``alpha = K^-1 r`` and ``W = (alpha alpha^T - K^-1) / 2``, the gradient is ``sum(W * dK)``. The factor is
built, inverted and contracted in one n x n matrix, at n^3 operations in all.
"""

import math
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._capture import plain_autograd
from covary.covariance import Covariance
from covary.solvers.tiles import Tiles, prepared


def log_density(covariance: Covariance, columns: Tensor, precision: torch.dtype) -> Tensor:
    """The log density ``[..., s]`` of each of the ``columns [..., n, s]``, which share the covariance's batch."""
    if plain_autograd():
        return _by_autograd(covariance, columns)
    covariance = prepared(covariance)
    return _LogDensity.apply(covariance, precision, torch.is_grad_enabled(), columns, *covariance._tensors())


def _from_factor(factor: Tensor, whitened: Tensor) -> Tensor:
    normaliser = (factor.diagonal(dim1=-2, dim2=-1).log() + 0.5 * math.log(2 * math.pi)).sum(-1, keepdim=True)
    return -0.5 * whitened.square().sum(-2) - normaliser


def _by_autograd(covariance: Covariance, columns: Tensor) -> Tensor:
    factor = linalg.cholesky(covariance.to_dense())
    return _from_factor(factor, linalg.solve_lower(factor, columns))


class _LogDensity(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, covariance: Covariance, precision: torch.dtype, with_grad: bool, columns: Tensor, *tensors: Tensor
    ) -> Tensor:
        learns = with_grad and any(tensor.requires_grad for tensor in tensors)
        tiles = Tiles(covariance, learns)
        factor = linalg.cholesky_in_place(tiles.build, precision)
        whitened = linalg.solve_lower(factor, columns)
        result = _from_factor(factor, whitened)
        if with_grad:
            alpha = torch.linalg.solve_triangular(factor.mT, whitened, upper=True)
            # Saved tensors are freed by the backward pass; attributes would live as long as the loss does.
            ctx.save_for_backward(linalg.invert_lower_(factor) if learns else None, alpha, columns, *tensors)
            ctx.template, ctx.kept = covariance._map(lambda tensor: tensor.new_empty(0)), tiles if tiles.kept else None
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        root, alpha, columns, *tensors = ctx.saved_tensors

        def rebuilt(*tensors: Tensor) -> Covariance:
            remaining = iter(tensors)
            return ctx.template._map(lambda _: next(remaining))

        if linalg.must_replay(upstream):
            found = linalg.replay(lambda c, *rest: _by_autograd(rebuilt(*rest), c), (columns, *tensors), upstream)
            return None, None, None, *found
        weighted = alpha * upstream.unsqueeze(-2)
        if root is None:
            return None, None, None, -weighted, *[None] * len(tensors)
        half, scale = 0.5 * weighted, -0.5 * upstream.sum(-1)[..., None, None]

        def panel(rows: slice) -> Tensor:
            # L^-1 is zero above the diagonal, so the rows above this panel add nothing to K^-1.
            below = root[..., rows.start :, : rows.stop]
            left, right = (below[..., rows] * scale).mT, alpha[..., : rows.stop, :].mT
            result = left @ below
            return (
                result.addcmul_(half[..., rows, :], right)
                if alpha.shape[-1] == 1
                else result.add_(half[..., rows, :] @ right)
            )

        tiles, ctx.kept = ctx.kept or Tiles(rebuilt(*tensors), with_gradient=True), None
        return None, None, None, -weighted, *tiles.gradients(panel)
