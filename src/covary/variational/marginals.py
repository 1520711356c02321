"""The means and variances of q(f), which are all that most objectives read, with their gradients in closed form.

With ``A = Kxz L^-T`` and ``S = R R^T - I``, the means move by ``A w`` and the variances by the diagonal of ``A S A^T``.
Its gradient in ``Kxz`` is a multiple of each row of ``A S L^-1``, which is also the way to its value. Those in R and
``Kzz`` follow from one weighted Gram matrix of A. That is 4 n M^2 operations, where the separate products take 6.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.tensors import cast, cast_like
from covary._runtime.workspace import pooled_copy, pooled_empty, pooled_matmul, pooled_mul, pooled_to
from covary.covariance import Covariance, Root, Span
from covary.covariance.leaf import Leaf
from covary.linalg import ClosedForm, panels
from covary.solvers.low_rank.strips import Strips, has_strips
from covary.variational.basis import times_lower, whiten


def applies(cross: Covariance, *tensors: Tensor) -> bool:
    """Whether nothing has a batch, and the points are enough to pay for the further M x M products."""
    wanted = torch.is_grad_enabled() and all(tensor.dim() == 2 for tensor in tensors)
    return wanted and has_strips(cross) and cross.shape[0] >= cross.shape[1]


def projected(
    cross: Covariance, matrix: Tensor, factor: Tensor, mean: Tensor, root: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Covariance]:
    """``A w`` and ``A S A^T``, computed in the dtype of ``cross`` and returned in ``dtype``."""
    cross = cross.prepared()
    mean, root = cast(mean, cross.dtype), cast(root, cross.dtype)
    shift, change = cast(_Marginals.apply((cross, factor.detach()), matrix, mean, root, *cross.tensors()), dtype)
    return shift, VarianceChange(change, cross, matrix, factor, root)


@dataclass(eq=False, repr=False)
class VarianceChange(Leaf):
    """``A S A^T``, whose diagonal is stored. The other entries are computed if they are read."""

    variances: Tensor
    cross: Covariance
    matrix: Tensor
    factor: Tensor
    root: Tensor
    known: dict[bool, Covariance] = field(default_factory=dict)

    is_tileable = False

    def prepared(self) -> Any:
        if (key := torch.is_grad_enabled()) not in self.known:
            basis = whiten(self.cross.to_dense(), self.matrix, self.factor).to(self.variances)
            self.known[key] = Root(times_lower(basis, self.root.to(basis))) - Root(basis)
        return self.known[key]

    def compute_shape(self) -> torch.Size:
        return self.variances.shape * 2

    def compute_diagonal(self) -> Tensor:
        return self.variances

    def compute_dense(self) -> Tensor:
        return self.prepared().compute_dense()

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        return self.prepared().submatrix(rows, columns)

    def has_fast_matmul(self) -> bool:
        return True

    def fast_matmul(self, other: Tensor) -> Tensor:
        return self.prepared().matmul(other)

    def tensors(self) -> list[Tensor]:
        return [self.variances, *self.cross.tensors(), self.matrix, self.factor, self.root]

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        variances, cross = change(self.variances), self.cross.map_tensors(change)
        return VarianceChange(variances, cross, change(self.matrix), change(self.factor), change(self.root))

    def converted_like(self, like: Tensor) -> Covariance:
        if like.device != self.device:
            return self.prepared().to(like)
        return replace(self, variances=cast_like(self.variances, like), known={})


class _Marginals(ClosedForm):
    """``[2, n]``: how far the means and the variances move from the prior's."""

    @staticmethod
    def reference(fixed: Any, matrix: Tensor, mean: Tensor, root: Tensor, *tensors: Tensor) -> Tensor:
        template, _ = fixed
        basis = linalg.solve_lower(linalg.cholesky(matrix).to(mean), template.with_tensors(tensors).to_dense().mT).mT
        return torch.stack([(basis @ mean).squeeze(-1), (basis @ root).square().sum(-1) - basis.square().sum(-1)])

    @staticmethod
    def forward(ctx: Any, fixed: tuple[Covariance, Tensor], *inputs: Tensor) -> Tensor:
        (cross, factor), (_, mean, root, *_) = fixed, inputs
        inverse, excess = pooled_to(linalg.invert_lower_(pooled_copy(factor)), root), panels.squared(root)
        excess.diagonal().sub_(1)
        excess_inverse, strips = panels.with_lower(excess, inverse), Strips(cross)
        result, per_strip = root.new_empty(2, cross.shape[0]), []
        for position, rows in enumerate(strips.spans):
            strip = strips.entries(position, keep=True)
            basis = panels.with_upper(strip, inverse.mT)
            slope = pooled_matmul(basis, excess_inverse)
            result[0, rows], result[1, rows] = basis @ mean[:, 0], pooled_mul(slope, strip).sum(-1)
            per_strip += [basis, slope]
        ctx.save_for_backward(inverse, excess, *per_strip)
        ctx.fixed, ctx.strips = (cross, None), strips
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]) -> Any:
        inverse, excess, *per_strip = saved
        matrix, mean, root, *tensors = inputs
        strips, ctx.strips = ctx.strips or Strips(ctx.fixed[0].with_tensors(tensors)), None
        of_means, doubled, alpha = upstream[0].unsqueeze(-1), 2 * upstream[1].unsqueeze(-1), mean.mT @ inverse
        gram, of_mean = pooled_empty(excess).zero_(), torch.zeros_like(mean)
        for position, (rows, basis, slope) in enumerate(
            zip(strips.spans, per_strip[::2], per_strip[1::2], strict=True)
        ):
            of_mean.addmm_(basis.mT, of_means[rows])
            weights = pooled_mul(basis, doubled[rows])
            panels.lower_half(weights.mT, basis, onto=gram)
            strips.accumulate(position, torch.mul(slope, doubled[rows], out=weights).addcmul_(of_means[rows], alpha))
        panels.mirrored_(gram)
        of_matrix = of_root = None
        if ctx.needs_input_grad[1]:
            moment = panels.lower_half(excess, gram, pooled_mul(mean, of_mean.mT))
            of_matrix = pooled_to(panels.through_whitening(moment, inverse), matrix)
        if ctx.needs_input_grad[3]:
            of_root = panels.lower_half_with_lower(gram, root).tril_()
        return of_matrix, of_mean, of_root, *strips.gradients()
