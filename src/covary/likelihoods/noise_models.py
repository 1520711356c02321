"""The noise of a Gaussian likelihood. Each model turns the ``shape`` of a mean into a covariance to add."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary import settings
from covary._runtime.capture import capturing, unwrapped
from covary._runtime.checks import all_finite, nan_is_missing, require_finite
from covary._runtime.overrides import has_custom_call, is_built_in
from covary._runtime.tensors import as_points, as_tensor, exact_constant, promoted
from covary.constraints import Interval, default_noise_floor
from covary.covariance import Covariance, Diagonal
from covary.errors import ExportError, GPInputWarning, NumericalWarning, OutOfBoundsError, ShapeError
from covary.module import Constrained, Module
from covary.priors import Prior

__all__ = ["FixedGaussianNoise", "HeteroskedasticNoise", "HomoskedasticNoise", "MultitaskHomoskedasticNoise", "Noise"]


class Noise(Module):
    """The base of noise models. ``forward(*inputs, shape=)`` gives the lazy covariance to add to a mean of that shape.

    Attributes:
        noise_needs_inputs: Whether the noise may depend on the points, which callers must then pass along.
    """

    noise_needs_inputs = True


def is_custom(noise_model: torch.nn.Module) -> bool:
    """Whether a noise model may do anything that a built-in one does not."""
    return not is_built_in(type(noise_model)) or has_custom_call(noise_model)


def reads_inputs(noise_model: torch.nn.Module) -> bool:
    return getattr(noise_model, "noise_needs_inputs", True) or has_custom_call(noise_model)


class HomoskedasticNoise(Noise):
    """``noise I``, with one learned variance ``noise [*batch, 1]``.

    Args:
        noise_prior: A prior on ``noise``.
        noise_constraint: Its constraint, by default above 1e-4, a bound that `fit` moves to the targets' units.
        batch_shape: The shape of a batch of independent parameters.
        num_tasks: More than 1 gives a variance for each task, as in `MultitaskHomoskedasticNoise`.
    """

    noise_needs_inputs = False
    noise = Constrained()
    raw_noise: Tensor
    num_tasks = 1

    def __init__(
        self,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
        num_tasks: int = 1,
    ) -> None:
        super().__init__()
        self.batch_shape, self.num_tasks = torch.Size(batch_shape), num_tasks
        constraint = default_noise_floor() if noise_constraint is None else noise_constraint
        self.register_constrained_parameter("noise", (*batch_shape, num_tasks), noise_prior, constraint)

    def forward(self, *params: Any, shape: Sequence[int] | None = None, **kwargs: Any) -> Covariance:
        count = _count(params, shape)
        if kwargs.get("noise") is not None:
            return known_noise(kwargs["noise"], count)
        return _broadcast_diagonal(self.noise.unsqueeze(-1) if self._covary_per_task else self.noise, count)

    @property
    def _covary_per_task(self) -> bool:
        """Whether the covariance has a dimension for the tasks."""
        return self.num_tasks > 1


_HomoskedasticNoiseBase = HomoskedasticNoise


class MultitaskHomoskedasticNoise(HomoskedasticNoise):
    """One learned variance for each task, ``noise [*batch, t]``. Its covariance is ``[*batch, t, n, n]``.

    Args:
        num_tasks: t.
        noise_prior: A prior on ``noise``.
        noise_constraint: Its constraint, by default above 1e-4, a bound that `fit` moves to the targets' units.
        batch_shape: The shape of a batch of independent parameters.
    """

    def __init__(
        self,
        num_tasks: int,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
    ) -> None:
        super().__init__(noise_prior, noise_constraint, batch_shape, num_tasks)

    @property
    def _covary_per_task(self) -> bool:
        return True


class HeteroskedasticNoise(Noise):
    """Variances that change from point to point: another GP's predicted mean, under a constraint.

    The likelihood then needs the points: ``objective(model(x), y, x)`` and ``likelihood(model(x), x)``.

    Args:
        noise_model: An exact or a variational GP, which always predicts as it does in eval mode.
        noise_indices: The output to use, if that GP has several.
        noise_constraint: Its transform takes the mean to a variance. By default it is 1e-4 plus the softplus.
    """

    def __init__(self, noise_model: Any, noise_indices: Any = None, noise_constraint: Interval | None = None) -> None:
        super().__init__()
        self.noise_model, self._noise_indices = noise_model, noise_indices
        self._noise_constraint = default_noise_floor() if noise_constraint is None else noise_constraint

    def forward(
        self,
        *params: Any,
        batch_shape: Sequence[int] | None = None,
        shape: Sequence[int] | None = None,
        noise: Tensor | None = None,
        **kwargs: Any,
    ) -> Covariance:
        if noise is not None:
            return known_noise(noise, noise.shape[-1] if shape is None else shape[-1])
        inputs = params[0] if len(params) == 1 and isinstance(params[0], tuple | list) else params
        if not inputs:
            raise ValueError(
                "HeteroskedasticNoise needs the points: call likelihood(model(x), x) or objective(model(x), y, x)."
            )
        mean = _predict_in_eval_mode(self.noise_model, inputs).mean
        mean = mean if self._noise_indices is None else mean[..., self._noise_indices]
        if shape is not None and not capturing() and mean.shape[-1] != shape[-1]:
            raise ShapeError(
                f"There are {shape[-1]} points, but the noise model's mean has shape {tuple(mean.shape)}.\n"
                "Give the likelihood the same inputs as the model, and choose among outputs with noise_indices."
            )
        return Diagonal(self._noise_constraint.transform(mean))


class FixedGaussianNoise(Noise):
    """``diag(noise)``, for known variances.

    Args:
        noise: ``[..., n]``, one variance for each training point. It is not saved in the state dict.

    Attributes:
        relative_floor: The least noise, as a share of the function's variance. It is 0, which costs nothing, if no
            variance is near zero.
    """

    noise_needs_inputs = False
    noise: Tensor
    relative_floor = 0.0

    def __init__(self, noise: Tensor) -> None:
        super().__init__()
        self.set_noise(noise)

    def set_noise(self, noise: Any) -> None:
        """Replace the known variances with ``noise [..., n]``, none of which may be negative."""
        noise = as_tensor(noise)
        noise = torch.atleast_1d(noise if noise.is_floating_point() else noise.to(torch.get_default_dtype()))
        _require_variances(noise)
        floor = settings.min_fixed_noise.value(noise.dtype)
        small = (noise < floor) & noise.isfinite()
        if not small.any():
            self.relative_floor = 0.0
        elif settings.explicit(settings.min_fixed_noise, noise.dtype) is None:
            # It stays as it is through casts, which must not change the model.
            self.relative_floor = self.relative_floor or (1e-10 if noise.dtype == torch.float64 else 1e-6)
        else:
            message = f"Rounded very small noise values up to {floor:g} (settings.min_fixed_noise)."
            warnings.warn(message, NumericalWarning, stacklevel=4)
            noise, self.relative_floor = noise.masked_fill(small, floor), 0.0
        self.register_buffer("noise", noise, persistent=False)

    def floored(self, noise: Covariance, variance: Tensor) -> Covariance:
        """A likelihood's noise, with no variance below `relative_floor` times the function's."""
        floor = variance * exact_constant(self.relative_floor, variance)
        if isinstance(noise, Diagonal):
            return Diagonal(torch.maximum(*promoted(noise.tensor, floor)))
        return noise + Diagonal((floor - noise.diagonal()).clamp_min(0))

    def forward(
        self,
        *params: Any,
        shape: Sequence[int] | None = None,
        noise: Tensor | None = None,
        at_training_inputs: bool | None = None,
        **kwargs: Any,
    ) -> Covariance:
        count = _count(params, shape)
        if noise is not None:
            return known_noise(noise, count)
        # Only if no model has said whether these are the training points does an equal count decide it.
        if at_training_inputs or (at_training_inputs is None and (capturing() or self.noise.shape[-1] == count)):
            return known_noise(self.noise, count)
        if not capturing():
            message = "The known noise belongs to the training points, so none was added here. Pass noise= for these."
            warnings.warn(message, GPInputWarning, stacklevel=2)
        return _broadcast_diagonal(self.noise.new_zeros(1), count)


def _require_variances(noise: Tensor) -> None:
    negative = (noise < 0) & noise.isfinite()
    if negative.any():
        smallest = noise.where(negative, 0).min().item()
        raise OutOfBoundsError(f"The known noise is a variance, but its smallest value is {smallest:g}.")


def _count(params: Sequence[Any], shape: Sequence[int] | None) -> int:
    if shape is not None:
        return shape[-1]
    return as_points(params[0] if isinstance(params[0], Tensor) else params[0][0]).shape[-2]


def _broadcast_diagonal(noise: Tensor, count: int) -> Covariance:
    return Diagonal(noise.expand(*noise.shape[:-1], count))


def known_noise(noise: Tensor, count: int) -> Covariance:
    """``diag(noise)`` for ``count`` points, after checking the shape and values of ``noise [..., n]``."""
    if not capturing():
        if noise.dim() and noise.shape[-1] != count:
            raise ShapeError(
                f"The known noise has shape {tuple(noise.shape)}, but there are {count} points.\n"
                "Give one variance for each point, through likelihood.noise or the noise= argument."
            )
        # A missing target's noise may be missing too. Any other NaN is still caught by the factorisation.
        checked = (noise.masked_fill(noise.isnan(), 0) if nan_is_missing() else noise).detach()
        if not all_finite(checked.sqrt()):  # one device sync finds both NaN and negative values
            require_finite({"noise": checked}, "Drop those rows.")
            _require_variances(unwrapped(checked))
    return _broadcast_diagonal(noise, count)


def _predict_in_eval_mode(noise_model: Any, inputs: Sequence[Tensor]) -> Any:
    training = [module for module in noise_model.modules() if module.training]
    if training and capturing():
        raise ExportError(
            "A graph would hold the noise model's posterior constant, so it could not train it.\n"
            "To capture predictions, call likelihood.eval() first."
        )
    try:
        for module in training:
            module.training = False
        with settings.debug(False):
            return noise_model(*inputs)
    finally:
        for module in training:
            module.training = True
