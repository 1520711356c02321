"""``K^-1`` as an operator, and solves with it that have derivatives of every order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covary._runtime.entry import keeps_settings
from covary.covariance import Covariance, KernelCall
from covary.linalg import KeptInputs, replay
from covary.solvers.products import tiled
from covary.solvers.protocol import Solver


class Inverse(torch.nn.Module):
    """``forward(covariance, rhs [..., n, c])`` gives ``K^-1 rhs``. It is called without gradients."""

    is_exact = False
    """Whether its solutions are right to rounding, so that no residual need be computed."""

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.detach().contiguous().clone())

    def bilinear(self, covariance: Covariance, sides: tuple[Tensor, Tensor], solved: tuple[Tensor, Tensor]) -> Tensor:
        """A number with the gradient in K of ``trace(a^T K^-1 b)``, given ``sides`` a and b, and their solutions."""
        return -(solved[0] * tiled(covariance).matmul(solved[1])).sum()


class StoredInverse(Inverse):
    """The inverse of a matrix that has been factorized already."""

    is_exact = True

    def __init__(self, solve: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.solve = solve

    def forward(self, covariance: Covariance, rhs: Tensor) -> Tensor:
        return self.solve(rhs)


class DensityInverse(Inverse):
    """``K^-1 r`` as minus the gradient in r of a solver's log density. Each column costs one evaluation."""

    is_exact = True

    def __init__(self, solver: Solver) -> None:
        super().__init__()
        self.solver = solver

    def forward(self, covariance: Covariance, rhs: Tensor) -> Tensor:
        batch = torch.broadcast_shapes(covariance.batch_shape, rhs.shape[:-2])
        with torch.enable_grad():
            residuals = rhs.detach().expand(*batch, -1, -1).movedim(-1, 0).contiguous().requires_grad_()
            total = self.solver.log_density(covariance, residuals).sum()
            return -torch.autograd.grad(total, residuals)[0].movedim(0, -1)

    def bilinear(self, covariance: Covariance, sides: tuple[Tensor, Tensor], solved: tuple[Tensor, Tensor]) -> Tensor:
        # By polarization. Sides of equal weight under K^-1 keep the difference from cancelling.
        a, b = (side.movedim(-1, 0) for side in torch.broadcast_tensors(*sides))
        first, second = (
            (side * s).detach().sum(-2).abs().sqrt().movedim(-1, 0) for side, s in zip(sides, solved, strict=True)
        )
        scale = torch.where(first * second > 0, second / first, 1.0)
        scaled = a * scale.unsqueeze(-1)
        minus, plus = self.solver.log_density(covariance, torch.stack([scaled - b, scaled + b]))
        return ((minus - plus) / (2 * scale)).sum()


def has_hidden_gradient(covariance: Covariance) -> bool:
    """Whether a user's kernel reads a tensor that needs a gradient, and that is not among the covariance's own."""
    calls = (leaf for leaf in covariance.leaves() if isinstance(leaf, KernelCall))
    return torch.is_grad_enabled() and any(
        call.map_tensors(Tensor.detach).compute_diagonal().requires_grad for call in calls
    )


def solve(inverse: Inverse, covariance: Covariance, rhs: Tensor) -> Tensor:
    """``K^-1 rhs``, differentiable in both."""
    if not torch.is_grad_enabled():
        return inverse(covariance.detach(), rhs).detach()
    return _Solve.apply(inverse, covariance, rhs, *covariance.tensors())


@keeps_settings
class _Solve(torch.autograd.Function):
    """For ``s = K^-1 b``, the gradient in b is another solve, and in K it is ``-(K^-1 upstream) s^T``."""

    @staticmethod
    def forward(ctx: Any, inverse: Inverse, covariance: Covariance, rhs: Tensor, *tensors: Tensor) -> Tensor:
        solved = inverse(covariance.detach(), rhs.detach()).detach()
        ctx.inverse, ctx.covariance, ctx.inputs = inverse, covariance, KeptInputs(rhs, *tensors)
        ctx.save_for_backward(solved)
        return solved

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inverse, covariance, (rhs, *inputs) = ctx.inverse, ctx.covariance, ctx.inputs.unchanged()
        grad_rhs = solve(inverse, covariance, upstream)
        if not any(ctx.needs_input_grad[3:]):
            return None, None, grad_rhs, *[None] * len(inputs)
        (solved,) = ctx.saved_tensors
        if not torch.is_grad_enabled():
            rhs, solved = rhs.detach(), solved.detach()

        def form(*tensors: Tensor) -> Tensor:
            return inverse.bilinear(covariance.with_tensors(tensors), (upstream, rhs), (grad_rhs, solved))

        return None, None, grad_rhs, *replay(form, inputs, solved.new_ones(()))
