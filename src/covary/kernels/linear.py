"""Kernels that are inner products of finitely many features."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary._runtime.overrides import is_overridden
from covary._runtime.tensors import eye, feature_count
from covary.constraints import Interval, Positive
from covary.covariance import Covariance, Formula, Pairs, Root, Sum, as_covariance
from covary.covariance.pairwise import Labeled
from covary.covariance.task_lookup import lookup_tasks
from covary.kernels.base import Kernel, ard_shape, checked_leaf
from covary.module import Constrained
from covary.priors import Prior


class LinearKernel(Kernel):
    """``k = sum_d variance_d x_d x'_d``: Bayesian linear regression through the origin.

    Args:
        ard_num_dims: d, to give each feature its own variance. ``variance`` is ``[*batch, 1, d or 1]``.
        variance_prior: A prior on ``variance``.
        variance_constraint: Its constraint, by default positive.
        **kwargs: The arguments of `Kernel`.
    """

    variance = Constrained()
    _covary_lazy_forward = True

    def __init__(
        self,
        ard_num_dims: int | None = None,
        variance_prior: Prior | None = None,
        variance_constraint: Interval | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(ard_num_dims=ard_num_dims, **kwargs)
        self.register_constrained_parameter("variance", ard_shape(self), variance_prior, variance_constraint)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        return checked_leaf(self, Formula(Pairs.inner, left, right, self.variance), params)


class PolynomialKernel(Kernel):
    """``k = (x . x' + offset)^power``, with a learned ``offset [*batch, 1]``.

    Args:
        power: The degree.
        offset_prior: A prior on ``offset``.
        offset_constraint: Its constraint, by default positive.
        **kwargs: The arguments of `Kernel`.
    """

    offset = Constrained()

    def __init__(
        self, power: int, offset_prior: Prior | None = None, offset_constraint: Interval | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.power = power.item() if isinstance(power, Tensor) else power
        self.register_constrained_parameter("offset", (*self._batch_shape, 1), offset_prior, offset_constraint)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        return checked_leaf(
            self, Formula(partial(_polynomial, self.power), left, right, self.offset.unsqueeze(-1)), params
        )


def _polynomial(power: float, pairs: Pairs, offset: Tensor) -> Tensor:
    return (pairs.inner() + offset) ** power


class ConstantKernel(Kernel):
    """``k = constant``, with a learned ``constant [*batch, 1]``: the variance of an unknown level.

    Args:
        batch_shape: The shape of a batch of independent parameters.
        constant_prior: A prior on ``constant``.
        constant_constraint: Its constraint, by default positive.
        active_dims: The columns of the input that the kernel sees.
    """

    constant = Constrained()

    def __init__(
        self,
        batch_shape: Sequence[int] | None = None,
        constant_prior: Prior | None = None,
        constant_constraint: Interval | None = None,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        super().__init__(batch_shape=batch_shape, active_dims=active_dims)
        self.register_constrained_parameter("constant", (*self._batch_shape, 1), constant_prior, constant_constraint)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        return checked_leaf(self, Formula(_constant, left, right, self.constant.unsqueeze(-1)), params)


def _constant(pairs: Pairs, constant: Tensor) -> Tensor:
    return pairs.zeros() + constant


class IndexKernel(Kernel):
    """``k(i, j) = (F F^T + diag(var))[i, j]``, for task numbers ``[..., n, 1]``.

    Args:
        num_tasks: t. ``var`` is ``[*batch, t]``.
        rank: r. F is ``covar_factor [*batch, t, r]``.
        prior: A prior over the whole t x t matrix.
        var_constraint: The constraint on ``var``, by default positive.
        **kwargs: The arguments of `Kernel`.
    """

    var = Constrained()
    covar_factor: Tensor

    def __init__(
        self,
        num_tasks: int,
        rank: int = 1,
        prior: Prior | None = None,
        var_constraint: Interval | None = None,
        **kwargs: Any,
    ) -> None:
        if rank > num_tasks:
            raise RuntimeError(f"The rank, {rank}, cannot exceed the number of tasks, {num_tasks}.")
        super().__init__(**kwargs)
        self.register_default_parameter("covar_factor", torch.randn(*self._batch_shape, num_tasks, rank))
        self.register_default_parameter("raw_var", torch.randn(*self._batch_shape, num_tasks))
        if prior is not None:
            self.register_prior("IndexKernelPrior", prior, _task_covariance)
        self.register_constraint("raw_var", Positive() if var_constraint is None else var_constraint)

    @property
    def covar_matrix(self) -> Covariance:
        """The lazy ``[*batch, t, t]`` covariance between tasks."""
        return Root(self.covar_factor).add_diagonal(self.var)

    def _eval_covar_matrix(self) -> Tensor:
        # A subclass that overrides both members builds each on the plain matrix, or one on the other.
        own = is_overridden(self, "_eval_covar_matrix")
        return (Root(self.covar_factor).add_diagonal(self.var) if own else as_covariance(self.covar_matrix)).to_dense()

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        matrix = _task_entries(self, left, right)
        return matrix.unsqueeze(-3) if params.get("last_dim_is_batch") else matrix


def _quadratic_form(pairs: Pairs, matrix: Tensor) -> Tensor:
    return pairs._replace(left=pairs.left @ matrix).inner()


def _task_covariance(kernel: IndexKernel) -> Tensor:
    return kernel._eval_covar_matrix()


def _task_entries(kernel: IndexKernel, left: Tensor, right: Tensor | None) -> Covariance:
    """The task covariance at these task numbers, as a low-rank part plus a part that is nonzero for equal tasks."""
    if is_overridden(kernel, "_eval_covar_matrix") or is_overridden(kernel, "covar_matrix"):
        return _matrix_entries(as_covariance(_task_covariance(kernel)).to_dense(), left, right)
    var = kernel.var
    table = torch.cat([torch.ones_like(var).cumsum(-1).unsqueeze(-1), var.unsqueeze(-1), kernel.covar_factor], -1)
    rows = [lookup_tasks(table, tasks, "IndexKernel") for tasks in ([left] if right is None else [left, right])]
    shared, own = [row[..., 2:] for row in rows], [row[..., :2] for row in rows]
    return Sum(Formula(Pairs.inner, *shared), Labeled(feature_count(var), *own))


def _matrix_entries(matrix: Tensor, left: Tensor, right: Tensor | None) -> Covariance:
    """The entries of any t x t matrix, as a quadratic form in one-hot rows."""
    identity = eye(feature_count(matrix), matrix)
    columns = None if right is None else lookup_tasks(identity, right, "IndexKernel")
    return Formula(_quadratic_form, lookup_tasks(identity, left, "IndexKernel"), columns, matrix)
