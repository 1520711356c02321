"""Mean functions, from inputs ``[..., n, d]`` to ``[..., n]``."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary._runtime.capture import capturing
from covary._runtime.checks import require_one_device
from covary._runtime.overrides import warn_of_unknown
from covary._runtime.tensors import as_points, broadcast_shapes, promoted
from covary.constraints import Interval
from covary.errors import ShapeError
from covary.module import Module
from covary.module.base import constrained_value, register_constructor_prior, set_constrained
from covary.priors import Prior

__all__ = [
    "ConstantMean",
    "ConstantMeanGrad",
    "ConstantMeanGradGrad",
    "LinearMean",
    "LinearMeanGrad",
    "LinearMeanGradGrad",
    "Mean",
    "MultitaskMean",
    "ZeroMean",
]

_SET_LATER = "To give a parameter a value, use mean.initialize(...) after building the mean."


class Mean(Module):
    """The base of mean functions. A subclass defines ``forward(x)``, from ``[..., n, d]`` to ``[..., n]``.

    Calling a mean reads a flat ``[n]`` as n points with one feature.
    """

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().__call__(as_points(x), *args, **kwargs)


class ZeroMean(Mean):
    """``m(x) = 0``, of shape ``[..., n]``.

    Args:
        batch_shape: The result's batch dimensions broadcast against this.
    """

    def __init__(self, batch_shape: Sequence[int] = (), **kwargs: Any) -> None:
        super().__init__()
        warn_of_unknown(self, kwargs, "It has no parameters. For a level other than zero, use ConstantMean.")
        self.batch_shape = torch.Size(batch_shape)

    def forward(self, input: Tensor) -> Tensor:
        zeros = torch.zeros_like(input[..., 0], dtype=None if input.is_floating_point() else torch.get_default_dtype())
        return zeros.expand(*broadcast_shapes(self.batch_shape, input.shape[:-2]), -1) if self.batch_shape else zeros


class ConstantMean(Mean):
    """``m(x) = constant``, of shape ``[..., n]``. ``constant [*batch]`` is learned, and starts at 0.

    Args:
        constant_prior: A prior on ``constant``.
        constant_constraint: Its constraint, by default none.
        batch_shape: The shape of a batch of independent constants.

    Examples:
        >>> import torch
        >>> from covary.means import ConstantMean
        >>> mean = ConstantMean()
        >>> mean.constant = 1.5
        >>> mean(torch.rand(3, 2)).tolist()
        [1.5, 1.5, 1.5]
    """

    def __init__(
        self,
        constant_prior: Prior | None = None,
        constant_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.batch_shape = torch.Size(batch_shape)
        self.register_default_parameter("raw_constant", torch.zeros(self.batch_shape))
        prior = kwargs.pop("prior", None) if constant_prior is None else constant_prior  # the argument's older name
        warn_of_unknown(self, kwargs, _SET_LATER)
        if prior is not None:
            register_constructor_prior(self, "mean_prior", prior, "constant")
        if constant_constraint is not None:
            self.register_constraint("raw_constant", constant_constraint)

    @property
    def constant(self) -> Tensor:
        return self._constant_param(self)

    @constant.setter
    def constant(self, value: Tensor | float) -> None:
        self._constant_closure(self, value)

    # As in GPyTorch, the attribute goes through the prior's closures, and so follows an override of either.

    def _constant_param(self, m: Module) -> Tensor:
        return constrained_value(m, "raw_constant")

    def _constant_closure(self, m: Module, value: Tensor | float) -> None:
        set_constrained(m, "raw_constant", value)

    def forward(self, input: Tensor) -> Tensor:
        constant = self.constant
        require_one_device({"the inputs": input, "the mean's parameters": constant})
        return constant.unsqueeze(-1) + torch.zeros_like(input[..., 0])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}constant" in state_dict:  # older files hold [*batch, 1] under this name
            state_dict[f"{prefix}raw_constant"] = state_dict.pop(f"{prefix}constant").squeeze(-1)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class LinearMean(Mean):
    """``m(x) = x @ weights + bias``, of shape ``[..., n]``. Both parameters start at standard normal draws.

    Args:
        input_size: d, the number of features. ``weights`` is ``[*batch, d, 1]``.
        batch_shape: The shape of a batch of independent parameters.
        bias: Whether to learn ``bias [*batch, 1]``.
    """

    weights: Tensor
    bias: Tensor | None

    def __init__(self, input_size: int, batch_shape: Sequence[int] = (), bias: bool = True) -> None:
        super().__init__()
        self.batch_shape = torch.Size(batch_shape)
        self.register_default_parameter("weights", torch.randn(*batch_shape, input_size, 1))
        if bias:
            self.register_default_parameter("bias", torch.randn(*batch_shape, 1))
        else:
            self.register_parameter("bias", None)

    def forward(self, x: Tensor) -> Tensor:
        require_one_device({"the inputs": x, "the mean's parameters": self.weights})
        if not capturing() and x.shape[-1] != self.weights.shape[-2]:
            raise ShapeError(f"LinearMean was built for {self.weights.shape[-2]} features, but got {x.shape[-1]}.")
        line = torch.matmul(*promoted(x, self.weights)).squeeze(-1)
        return line if self.bias is None else line + self.bias


class MultitaskMean(Mean):
    """``m(x)[..., a] = base_means[a](x)``, of shape ``[..., n, t]``.

    Args:
        base_means: One mean for each task, or a single one, which is copied for each.
        num_tasks: t.
    """

    def __init__(self, base_means: Mean | Sequence[Mean], num_tasks: int) -> None:
        means = [base_means] if isinstance(base_means, torch.nn.Module) else list(base_means)
        if len(means) not in (1, num_tasks):
            raise RuntimeError(f"Expected one base mean, or one for each of the {num_tasks} tasks, not {len(means)}.")
        super().__init__()
        self.num_tasks = num_tasks
        self.base_means = torch.nn.ModuleList(means + [copy.deepcopy(means[0]) for _ in range(num_tasks - len(means))])

    def forward(self, input: Tensor) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*[mean(input) for mean in self.base_means]), -1)


class ConstantMeanGrad(Mean):
    """A constant and its gradient: ``m(x) = (constant, 0, ..., 0)``, of shape ``[..., n, 1 + d]``.

    Args:
        prior: A prior on ``constant [*batch, 1]``.
        batch_shape: The shape of a batch of independent constants.
    """

    _covary_order = 1
    constant: Tensor

    def __init__(self, prior: Prior | None = None, batch_shape: Sequence[int] = (), **kwargs: Any) -> None:
        super().__init__()
        self.batch_shape = torch.Size(batch_shape)
        warn_of_unknown(self, kwargs, _SET_LATER)
        self.register_default_parameter("constant", torch.zeros(*batch_shape, 1))
        if prior is not None:
            self.register_prior("mean_prior", prior, "constant")

    def forward(self, input: Tensor) -> Tensor:
        zeros = torch.zeros_like(input) + torch.zeros_like(self.constant).unsqueeze(-1)
        return torch.cat([zeros[..., :1] + self.constant.unsqueeze(-1), *[zeros] * self._covary_order], -1)


class ConstantMeanGradGrad(ConstantMeanGrad):
    """`ConstantMeanGrad` with d zero second derivatives, of shape ``[..., n, 1 + 2 d]``.

    Args:
        prior: A prior on ``constant [*batch, 1]``.
        batch_shape: The shape of a batch of independent constants.
    """

    _covary_order = 2


class LinearMeanGrad(LinearMean):
    """`LinearMean` and its gradient: ``m(x) = (x @ weights + bias, weights)``, of shape ``[..., n, 1 + d]``.

    Args:
        input_size: d, the number of features.
        batch_shape: The shape of a batch of independent parameters.
        bias: Whether to learn ``bias [*batch, 1]``.
    """

    _covary_order = 1

    def forward(self, x: Tensor) -> Tensor:
        value = super().forward(x).unsqueeze(-1)
        slope = torch.zeros_like(value) + self.weights.transpose(-1, -2)
        return torch.cat([value, slope, *[torch.zeros_like(slope)] * (self._covary_order - 1)], -1)


class LinearMeanGradGrad(LinearMeanGrad):
    """`LinearMeanGrad` with d zero second derivatives, of shape ``[..., n, 1 + 2 d]``.

    Args:
        input_size: d, the number of features.
        batch_shape: The shape of a batch of independent parameters.
        bias: Whether to learn ``bias [*batch, 1]``.
    """

    _covary_order = 2
