"""Unbounded coordinates for correlation and covariance matrices, with their Jacobians."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints, transform_to

from covary import linalg
from covary._runtime.capture import static_shape


class CovarianceMatrices(constraints.Constraint):
    """Positive definite matrices, which a sampler reaches through their correlations and their ``deviations``."""

    event_dim = 2

    def __init__(self, deviations: constraints.Constraint | None) -> None:
        self.deviations = deviations
        """None stands for ones, which leaves the correlation matrices."""

    def check(self, value: Tensor) -> Tensor:
        return constraints.positive_definite.check(value)


def log_det_of_squaring(matrix: Tensor, with_deviations: bool) -> Tensor:
    """``log |d matrix / d (L, s)|`` for ``matrix = diag(s) L L^T diag(s)``, where the rows of L have unit length."""
    size, deviations = matrix.shape[-1], matrix.diagonal(dim1=-2, dim2=-1).sqrt()
    pivots = linalg.cholesky(matrix).diagonal(dim1=-2, dim2=-1) / deviations
    result = ((size - torch.ones_like(pivots).cumsum(-1)) * pivots.log()).sum(-1)
    return result + size * (math.log(2) + deviations.log().sum(-1)) if with_deviations else result


class _ToMatrices(Transform):
    """To a matrix, from ``n (n - 1) / 2`` coordinates for the correlations, then n for any standard deviations."""

    bijective = True
    domain = constraints.real_vector

    def __init__(self, matrices: CovarianceMatrices) -> None:
        super().__init__()
        self.codomain, self.to_factor = matrices, biject_to(constraints.corr_cholesky)
        self.to_deviations = None if matrices.deviations is None else biject_to(matrices.deviations)

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        size = self.forward_shape(static_shape(x))[-1]
        return x[..., : size * (size - 1) // 2], x[..., size * (size - 1) // 2 :]

    def _call(self, x: Tensor) -> Tensor:
        angles, scales = self._split(x)
        factor: Any = self.to_factor(angles)
        factor = factor if self.to_deviations is None else factor * self.to_deviations(scales)[..., None]
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Any:
        deviations = y.diagonal(dim1=-2, dim2=-1).sqrt()
        angles: Any = self.to_factor.inv(linalg.cholesky(y) / deviations.unsqueeze(-1))
        return angles if self.to_deviations is None else torch.cat([angles, self.to_deviations.inv(deviations)], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        angles, scales = self._split(x)
        result = self.to_factor.log_abs_det_jacobian(angles, self.to_factor(angles))
        if self.to_deviations is not None:
            result = result + self.to_deviations.log_abs_det_jacobian(scales, self.to_deviations(scales)).sum(-1)
        return result + log_det_of_squaring(y, self.to_deviations is not None)

    def forward_shape(self, shape: Any) -> Any:
        size = math.isqrt(2 * shape[-1]) + (self.to_deviations is None)
        return torch.Size((*shape[:-1], size, size))

    def inverse_shape(self, shape: Any) -> Any:
        return torch.Size((*shape[:-2], shape[-1] * (shape[-1] + (-1 if self.to_deviations is None else 1)) // 2))


biject_to.register(CovarianceMatrices, _ToMatrices)
transform_to.register(CovarianceMatrices, _ToMatrices)
