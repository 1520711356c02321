"""The density as a product of small conditionals (Vecchia 1988), with its gradient in closed form.

For a point and its neighbours, let ``u`` be 1 at the point and minus the kriging weights at the others, and let ``a``
be the neighbours' ``K^-1 r``. The error ``e = u.r`` has the variance ``v = u^T K u``, and ``de = -a^T dK u``.

`fused.py` does this in compiled code for the built-in kernels. The torch code here serves any kernel on any device.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary import linalg
from covary._runtime import processes
from covary._runtime.capture import needs_plain_autograd, static_shape
from covary.covariance import Covariance
from covary.solvers.cholesky.solver import Cholesky
from covary.solvers.vecchia.fused import Fused, Terms
from covary.solvers.vecchia.gathering import block_size, blocks_among, indexed_by_point


class Conditioning(NamedTuple):
    """Which points depend on which. Indices are rows of the data."""

    first: Tensor
    """The first points in the order. They have too few earlier points, and get one joint density."""
    blocks: Tensor
    """``[b, neighbors + 1]``: each further point after its neighbours, for this process's share of them."""
    weight: float
    """How many points each block stands for. It exceeds one in a minibatch."""

    def terms(self) -> Terms:
        """This process's blocks for the compiled passes, where each of the first points has a short one."""
        if processes.rank_and_size()[0]:
            return [(self.blocks, self.weight)]
        padded = torch.cat([torch.full_like(self.first[1:], -1), self.first]).int()
        return [(padded.unfold(0, len(self.first), 1).contiguous(), 1.0), (self.blocks, self.weight)]


def log_density(covariance: Covariance, residual: Tensor, sets: Conditioning) -> Tensor:
    """The product of the conditionals, over all processes, for a float64 covariance with no batch."""
    fused, with_grad = Fused.of(covariance, static_shape(sets.first)[0]), torch.is_grad_enabled()
    if fused is not None and not (with_grad and any(points.requires_grad for points in fused.description.inputs)):
        return _FusedSum.apply((fused, sets, with_grad), residual, *covariance.tensors())
    covariance = covariance.prepared()
    if needs_plain_autograd():
        return _with_first(covariance, residual, sets, _by_autograd(covariance, residual, sets.blocks))
    rest = _Sum.apply((covariance, sets.blocks, with_grad), residual, *covariance.tensors())
    return _with_first(covariance, residual, sets, rest)


def _with_first(covariance: Covariance, residual: Tensor, sets: Conditioning, rest: Tensor) -> Tensor:
    return Cholesky().log_density(blocks_among(covariance, sets.first), residual[sets.first]) + sets.weight * rest


def _by_autograd(covariance: Covariance, residual: Tensor, blocks: Tensor) -> Tensor:
    index = blocks.long()
    factor = linalg.cholesky(blocks_among(covariance, index).to_dense())
    return _total(factor, linalg.solve_lower(factor, residual[index].unsqueeze(-1)))


def _total(factor: Tensor, whitened: Tensor) -> Tensor:
    constant = static_shape(factor)[0] * math.log(2 * math.pi)
    return -0.5 * (whitened[:, -1].square().sum() + constant) - factor[:, -1, -1].log().sum()


class _FusedSum(linalg.ClosedForm):
    """The whole density and its gradient, from one compiled pass."""

    @staticmethod
    def reference(fixed: Any, residual: Tensor, *tensors: Tensor) -> Tensor:
        covariance, sets = fixed[0].covariance.with_tensors(tensors).prepared(), fixed[1]
        return _with_first(covariance, residual, sets, _by_autograd(covariance, residual, sets.blocks))

    @staticmethod
    def forward(ctx: Any, fixed: Any, *tensors: Tensor) -> Tensor:
        fused, sets, with_grad = fixed
        value, ctx.totals = fused.log_density(tensors[0], sets.terms(), with_grad and any(ctx.needs_input_grad))
        return value

    @staticmethod
    def backward(
        ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        return [None if total is None else upstream * total for total in ctx.totals]


class _Sum(linalg.ClosedForm):
    """It accumulates the gradient during the forward pass, so that no block need be kept for the backward pass."""

    @staticmethod
    def reference(fixed: Any, residual: Tensor, *tensors: Tensor) -> Tensor:
        return _by_autograd(fixed[0].with_tensors(tensors), residual, fixed[1])

    @staticmethod
    def forward(ctx: Any, fixed: Any, *tensors: Tensor) -> Tensor:
        covariance, blocks, with_grad = fixed
        value, device = tensors[0].new_zeros(()), tensors[0].device
        totals = [torch.zeros_like(t) if with_grad and t.requires_grad else None for t in tensors]
        step = block_size(blocks.shape[-1], device)
        with processes.all_reducing([value, *(total for total in totals if total is not None)]), torch.enable_grad():
            for start in range(0, len(blocks), step):
                value += _conditionals(covariance, tensors, totals, blocks[start : start + step].long())
        ctx.totals = totals
        return value

    @staticmethod
    def backward(
        ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        return [None if total is None else upstream * total for total in ctx.totals]


def _conditionals(
    covariance: Covariance, tensors: Sequence[Tensor], totals: list[Tensor | None], index: Tensor
) -> Tensor:
    """The sum of the log densities of the last points in ``index [b, k]``. Its gradients are added to ``totals``."""
    gathered = [True, *indexed_by_point(covariance)]
    pieces = [t.detach()[index] if pointwise else t.detach() for t, pointwise in zip(tensors, gathered, strict=True)]
    learned = [i for i, total in enumerate(totals) if total is not None]
    for i in learned:
        pieces[i].requires_grad_()
    matrix = covariance.with_tensors(pieces[1:]).to_dense()
    with torch.no_grad():
        factor = linalg.cholesky(matrix)
        whitened = linalg.solve_lower(factor, pieces[0].unsqueeze(-1))
        value, error = _total(factor, whitened), whitened[:, -1:]  # in standard deviations
        if not learned:
            return value
        sides = torch.cat([torch.zeros_like(whitened), whitened], -1)
        sides[:, -1, 0], sides[:, -1, 1] = 1, 0
        u, a = torch.linalg.solve_triangular(factor.mT, sides, upper=True).split(1, -1)  # u over the root of v
        slopes = [-(error * u).squeeze(-1), (u * (error.square() - 1) / 2 + a * error) * u.mT]
    for output, slope in zip((pieces[0], matrix), slopes, strict=True):
        if output.requires_grad:
            output.backward(slope, inputs=[pieces[i] for i in learned])
    for total, piece, pointwise in zip(totals, pieces, gathered, strict=True):
        if total is not None and piece.grad is not None:
            total.index_add_(0, index.flatten(), piece.grad.flatten(0, 1)) if pointwise else total.add_(piece.grad)
    return value
