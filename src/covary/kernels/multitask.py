"""Kernels over several tasks at each point. Row ``i * t + a`` is task a at point i."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary.covariance import Covariance, Sum, as_covariance
from covary.covariance.tasks import Kronecker, TaskBlock
from covary.kernels.base import Kernel, active_features
from covary.kernels.linear import IndexKernel
from covary.priors import Prior


class MultitaskKernel(Kernel):
    """``k = data_covar_module(x, x') ⊗ B``, where B is the t x t matrix of the `IndexKernel` ``task_covar_module``.

    The result is ``[..., n t, m t]``, and row ``i * t + a`` is task a at point i.

    Args:
        data_covar_module: The kernel over the points.
        num_tasks: t.
        rank: The rank of F in ``B = F F^T + diag(var)``.
        task_covar_prior: A prior over B.
        **kwargs: The arguments of `Kernel`.

    Examples:
        >>> import torch
        >>> from covary.kernels import MultitaskKernel, RBFKernel
        >>> MultitaskKernel(RBFKernel(), num_tasks=3)(torch.rand(5, 2)).shape
        torch.Size([15, 15])
    """

    _covary_lazy_forward = True

    def __init__(
        self,
        data_covar_module: Kernel,
        num_tasks: int,
        rank: int = 1,
        task_covar_prior: Prior | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.task_covar_module = IndexKernel(num_tasks, rank, task_covar_prior, batch_shape=self._batch_shape)
        self.data_covar_module, self.num_tasks = data_covar_module, num_tasks

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        data = self.data_covar_module
        return self.num_tasks * data.num_outputs_per_input(active_features(data, x1), active_features(data, x2))

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        if params.get("last_dim_is_batch"):
            raise RuntimeError("MultitaskKernel does not take last_dim_is_batch.")
        points = as_covariance(self.data_covar_module(left, right, **params))
        return Kronecker(points, TaskBlock(self.task_covar_module._eval_covar_matrix()))


class LCMKernel(Kernel):
    """The linear model of coregionalization: ``k = sum_q base_kernels[q](x, x') ⊗ B_q``, ``[..., n t, m t]``.

    Each term is a `MultitaskKernel` in ``covar_module_list``.

    Args:
        base_kernels: The kernels over the points.
        num_tasks: t.
        rank: The rank of F in every ``B_q = F F^T + diag(var)``, or one rank for each.
        task_covar_prior: A prior over each ``B_q``.
    """

    _covary_lazy_forward = True

    def __init__(
        self,
        base_kernels: Sequence[Kernel],
        num_tasks: int,
        rank: int | Sequence[int] = 1,
        task_covar_prior: Prior | None = None,
    ) -> None:
        ranks = [rank] * len(base_kernels) if isinstance(rank, int) else rank
        if not base_kernels or len(ranks) != len(base_kernels):
            raise ValueError(
                f"Expected at least one base kernel and a rank for each, not {len(base_kernels)} and {len(ranks)}."
            )
        super().__init__()
        self.num_tasks = num_tasks
        self.covar_module_list = torch.nn.ModuleList(
            MultitaskKernel(base, num_tasks, own_rank, task_covar_prior)
            for base, own_rank in zip(base_kernels, ranks, strict=True)
        )

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return self.covar_module_list[0].num_outputs_per_input(x1, x2)  # type: ignore[operator]

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        return Sum.of(*[kernel(left, right, **params) for kernel in self.covar_module_list])
