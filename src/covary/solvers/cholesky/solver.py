"""The dense solver (Rasmussen and Williams 2006, Algorithm 2.1). This file picks the precision and handles batches.

On the CPU, the loops of `compiled` give the log density of built-in kernels. `density.py` gives any other, in torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.capture import capturing, needs_plain_autograd
from covary._runtime.tensors import (
    broadcast_shapes,
    cast,
    float64_device,
    rounds_products,
    to_float64,
    to_float64_if_supported,
    widest_dtype,
)
from covary.covariance import Covariance
from covary.solvers.cholesky.density import by_autograd, log_density
from covary.solvers.compiled.density import compiled_log_density
from covary.solvers.conditionals.dense import DenseConditional, row_panels
from covary.solvers.conditionals.factored import posterior_needs_float64
from covary.solvers.protocol import Conditional, Solver
from covary.solvers.rounding import in_float64
from covary.solvers.tiles import lower_triangle, prepared

# Peak memory in n x n matrices, by whether the model is float64. Conditioning holds the factor and its panels, and a
# float32 copy of those if it casts them down. Autograd holds far more.
_COPIES = {True: 1.6, False: 1.9}
_RECORDED_COPIES = 3, 7


@dataclass(frozen=True)
class Cholesky(Solver):
    r"""Dense Cholesky factorization: exact for any covariance, in $O(n^3)$ time and one n x n matrix.

    $$K = L L^T, \qquad \log p(r) = -\tfrac12 |L^{-1} r|^2 - \sum_i \log L_{ii} - \tfrac n2 \log 2\pi$$

    A float32 log density is computed again in float64 if its rounding error is estimated to be too large. Conditioning
    always factorizes in float64.

    Examples:
        >>> import covary
        >>> kernel, x, y = covary.kernels.RBFKernel(), torch.linspace(0, 1, 20), torch.linspace(0, 1, 20).sin()
        >>> covariance = kernel(x).add_jitter(0.01)
        >>> Cholesky().log_density(covariance, y).shape
        torch.Size([])
        >>> test = torch.tensor([0.5])
        >>> mean, _ = Cholesky().condition(covariance, y).predict(kernel(test), kernel(test, x))
        >>> round(mean.item(), 1)
        0.5
    """

    def log_density(self, covariance: Covariance, residual: Tensor) -> Tensor:
        dtype = residual.dtype if residual.dtype == torch.float64 else widest_dtype(covariance.dtype, residual.dtype)
        narrow = cast(residual, dtype)
        if (found := compiled_log_density(covariance, narrow, _by_autograd)) is not None:
            return found
        precision = covariance.dtype
        if dtype == torch.float64:
            return self._log_density(covariance, narrow, precision)
        if capturing():  # a graph cannot check its own precision
            wide = to_float64_if_supported(narrow)
            return cast(self._log_density(covariance, wide, precision), dtype)
        if not rounds_products(narrow):
            with suppress(linalg.NeedsFloat64):
                return self._log_density(covariance, narrow, precision)
        wide = to_float64(residual)
        return self._log_density(in_float64(covariance, wide), wide, precision).to(dtype).to(residual.device)

    def _log_density(self, covariance: Covariance, residual: Tensor, precision: torch.dtype) -> Tensor:
        """Computed in the residual's dtype. ``precision`` is the model's own, which sets the size of any jitter."""
        if any(leaf.dtype != residual.dtype for leaf in covariance.leaves()):
            covariance = covariance.to(residual.dtype)
        own = covariance.batch_shape
        batch = broadcast_shapes(own, residual.shape[:-1])
        if not batch:
            return log_density(covariance, residual.unsqueeze(-1), precision).squeeze(-1)
        # Leading dimensions that the covariance lacks are samples, which share one factor as its columns.
        samples, shared = batch[: len(batch) - len(own)], batch[len(batch) - len(own) :]
        if not capturing() and shared != own:
            covariance = covariance.expand(*shared, -1, -1)
        full = residual.expand(*batch, -1)
        columns = full.flatten(0, len(samples) - 1).movedim(0, -1) if samples else full.unsqueeze(-1)
        return log_density(covariance, columns, precision).movedim(-1, 0).reshape(batch)

    def condition(self, covariance: Covariance, residual: Tensor) -> Conditional:
        dtype, device = torch.promote_types(covariance.dtype, residual.dtype), residual.device
        column = residual.to(float64_device(device)).double().unsqueeze(-1)
        wide = covariance.to(column)
        differentiable = torch.is_grad_enabled() or needs_plain_autograd()
        if differentiable:
            factor = linalg.cholesky(wide.to_dense_checked(*_RECORDED_COPIES))
        else:
            factor = linalg.cholesky_in_place(
                partial(lower_triangle, prepared(wide, _COPIES[dtype == wide.dtype])), covariance.dtype
            )
        alpha = linalg.solve_factored(factor, column)
        least = factor.diagonal(dim1=-2, dim2=-1).amin(-1).square()
        needs_float64 = posterior_needs_float64(wide.diagonal().amax(-1), least, alpha, column)
        inverse = linalg.invert_lower(factor) if differentiable else linalg.invert_lower_(factor)
        like = column if needs_float64 else residual.new_empty((), dtype=dtype)
        return DenseConditional(alpha.to(like), [panel.to(like) for panel in row_panels(inverse)], needs_float64)


def _by_autograd(covariance: Covariance, residual: Tensor) -> Tensor:
    return by_autograd(covariance, residual.unsqueeze(-1)).squeeze(-1)


class DenseHigherOrder(linalg.ClosedForm):
    """Passes another solver's log density ``total`` through, as ``apply(covariance, total, residual, *tensors)``.

    First derivatives come from that solver's own graph, and higher ones from the dense Cholesky factor.
    """

    @staticmethod
    def reference(covariance: Covariance, total: Tensor, residual: Tensor, *tensors: Tensor) -> Tensor:
        return Cholesky().log_density(covariance.with_tensors(tensors), residual)

    @staticmethod
    def forward(ctx: Any, covariance: Covariance, total: Tensor, *inputs: Tensor) -> Tensor:
        return total.clone()

    @staticmethod
    def backward(
        ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        return upstream, *[None] * (len(inputs) - 1)
