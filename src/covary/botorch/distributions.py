"""Our normals as GPyTorch's, which are the only ones that BoTorch's samplers and transforms accept."""

from __future__ import annotations

from types import EllipsisType
from typing import Any

import torch
from gpytorch import distributions as theirs
from gpytorch.settings import min_variance
from linear_operator.operators import BlockDiagLinearOperator, DenseLinearOperator, LinearOperator
from torch import Tensor

from covary._runtime import sizes
from covary.covariance import Covariance, Root
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal


def to_gpytorch(
    normal: MultivariateNormal, outputs_in_batch: bool, affine: tuple[Tensor, Tensor] | None = None
) -> theirs.MultivariateNormal:
    """The same distribution, laid out as BoTorch's own models lay theirs out, so that a seed gives the same samples.

    ``affine`` is a scale and a shift for each output, which broadcast against the mean.
    """
    mean, covariance, few = normal.mean, normal.lazy_covariance_matrix, normal.loc.shape[-1] <= sizes.BOTORCH_EAGER_ROWS
    multitask = isinstance(normal, MultitaskMultivariateNormal)
    matrix: Any = covariance.to_dense() if few else covariance
    if affine is not None:
        scale, shift = affine
        mean = torch.addcmul(shift, scale, mean)
        if multitask:
            rows = scale.expand_as(mean).flatten(-2).unsqueeze(-1)
            matrix = matrix * (rows * rows.mT if few else Root(rows))
        else:
            matrix = matrix * (scale * scale).unsqueeze(-1)
    operator = (
        matrix if theirs.MultivariateNormal is MultivariateNormal else _Dense(matrix) if few else _Lazy.of(matrix)
    )
    if outputs_in_batch:
        result = _MultitaskNormal(mean.mT, BlockDiagLinearOperator(operator), interleaved=False)
    else:
        result = (_MultitaskNormal if multitask else _Normal)(mean, operator)
    result.unit = None if affine is None else affine[0]
    return result


class _Normal(theirs.MultivariateNormal):
    """GPyTorch's minimum variance suits standardized targets. This scales it down for outcomes of a small ``unit``."""

    unit: Tensor | None = None

    @property
    def variance(self) -> Tensor:
        if self.unit is None:
            return super().variance
        diagonal = self.lazy_covariance_matrix.diagonal(dim1=-1, dim2=-2)
        diagonal = diagonal if diagonal.shape == self.loc.shape else diagonal.expand_as(self.loc)
        floor, unit = min_variance.value(diagonal.dtype), self.unit
        if unit.numel() == 1 and unit.is_cpu and unit.dtype == torch.float64 and not unit.requires_grad:
            return diagonal.clamp_min(floor * min(unit.item() ** 2, 1))  # the same, in four fewer tensor operations
        return diagonal.clamp_min(floor * unit.amin().square().clamp_max(1))


class _MultitaskNormal(theirs.MultitaskMultivariateNormal, _Normal):
    pass


class _Dense(DenseLinearOperator):
    """Gives its last rows without the general indexing's checks. A noisy acquisition function takes them each time."""

    def __getitem__(self, index: Any) -> Any:
        if type(index) is tuple and [type(part) for part in index] == [EllipsisType, slice, slice]:
            return _Dense(self.tensor[index])
        return super().__getitem__(index)


class _Lazy(LinearOperator):
    """A covariance that stays unevaluated, so that the variances of many points do not cost their whole matrix.

    The base class rebuilds an operator from its tensors. It would also move their batch dimensions, which need not be
    those of the result, so each batch operation is handed to the covariance.
    """

    def __init__(self, *tensors: Tensor, template: Covariance) -> None:
        super().__init__(*tensors, template=template)
        same = all(new is old for new, old in zip(tensors, template.tensors(), strict=True))
        self.covariance = template if same else template.with_tensors(tensors)

    @classmethod
    def of(cls, covariance: Covariance) -> _Lazy:
        return cls(*covariance.tensors(), template=covariance)

    @property
    def dtype(self) -> torch.dtype:
        return self.covariance.dtype

    def to_dense(self) -> Tensor:
        return self.covariance.to_dense()

    def _size(self) -> torch.Size:
        return self.covariance.shape

    def _diagonal(self) -> Tensor:
        return self.covariance.diagonal()

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.covariance.matmul(rhs)

    def _transpose_nonbatch(self) -> _Lazy:
        return self.of(self.covariance.mT)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> _Lazy:
        return self.of(self.covariance[(*batch_indices, slice(None), slice(None))].submatrix(row_index, col_index))

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        return self.to_dense()[(*batch_indices, row_index, col_index)]

    def _expand_batch(self, batch_shape: torch.Size) -> _Lazy:
        return self.of(self.covariance.expand(*batch_shape, -1, -1))

    def _permute_batch(self, *dims: int) -> _Lazy:
        return self.of(self.covariance.permute(*dims, len(dims), len(dims) + 1))

    def _unsqueeze_batch(self, dim: int) -> _Lazy:
        return self.of(self.covariance.unsqueeze(dim))
