"""Kernels and priors that only converted models have. Each has the name of the class that it replaces."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary import kernels
from covary.covariance import Covariance
from covary.kernels import IndexKernel, Kernel
from covary.module import Constrained
from covary.priors import Prior
from covary.priors.prior import store_parameters


class GridInterpolationKernel(kernels.GridInterpolationKernel):
    """Reproduces GPyTorch's reversed axes, since the source was trained with them.

    Axis i of d gets the lengthscale and the spacing of axis ``d - 1 - i``.
    """

    def _covary_first_rows(self, sizes: Sequence[int], params: dict[str, Any]) -> list[Tensor]:
        return super()._covary_first_rows(sizes[::-1], params)[::-1]


class PositiveIndexKernel(IndexKernel):
    """An `IndexKernel` with a positive factor, whose matrix may be divided by the target task's variance."""

    covar_factor: Any = Constrained()

    def __init__(self, num_tasks: int, target_task_index: int = 0, unit_scale_for_target: bool = True, **kwargs: Any):
        Kernel.__init__(self, **kwargs)
        self.target_task_index, self.unit_scale_for_target = target_task_index, unit_scale_for_target
        self.register_constrained_parameter("var", (*self._batch_shape, num_tasks))
        self.register_constrained_parameter("covar_factor", (*self._batch_shape, num_tasks, num_tasks))

    def _unit(self) -> Tensor:
        """The factor ``[..., 1, 1]`` that makes the target task's variance 1, or else 1."""
        variances = self.covar_factor.square().sum(-1) + self.var
        unit = variances[..., self.target_task_index, None, None]
        return unit.reciprocal() if self.unit_scale_for_target else torch.ones_like(unit)

    @property
    def covar_matrix(self) -> Covariance:
        return super().covar_matrix * self._unit()

    @property
    def correlations(self) -> Tensor:
        """The correlations between tasks, from below the diagonal: ``[..., t (t - 1) / 2]``."""
        matrix = self._eval_covar_matrix()
        deviations = matrix.diagonal(dim1=-2, dim2=-1).sqrt()
        rows, columns = torch.tril_indices(matrix.shape[-1], matrix.shape[-1], -1, device=matrix.device)
        return matrix[..., rows, columns] / (deviations[..., rows] * deviations[..., columns])

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        return super().build_covariance(left, right, params) * self._unit()


class BetaPrior(Prior, torch.distributions.Beta):
    """BoTorch's beta prior, with the same buffer names."""

    _buffered_concentration1: Tensor
    _buffered_concentration0: Tensor
    _mean_carrier_measure = 0.0  # torch's raises, and tracing reads every attribute

    def __init__(self, concentration1: Any, concentration0: Any, transform: Any = None) -> None:
        store_parameters(
            self, transform, _buffered_concentration1=concentration1, _buffered_concentration0=concentration0
        )

    @property
    def _dirichlet(self) -> torch.distributions.Dirichlet:  # type: ignore[override]
        both = torch.stack([self._buffered_concentration1, self._buffered_concentration0], -1)
        return torch.distributions.Dirichlet(both, validate_args=False)
