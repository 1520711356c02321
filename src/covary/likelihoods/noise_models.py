"""The noise of a Gaussian likelihood. Each model turns the ``shape`` of a mean into a covariance to add."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary import settings
from covary._capture import capturing
from covary._checks import masking, require_finite
from covary._tensors import as_points
from covary.constraints import GreaterThan, Interval
from covary.covariance import Covariance, Diagonal
from covary.errors import GPInputWarning, NumericalWarning, OutOfBoundsError, ShapeError
from covary.module import Constrained, Module
from covary.priors import Prior

__all__ = ["FixedGaussianNoise", "HomoskedasticNoise", "Noise"]


class Noise(Module):
    """The base of noise models."""


class HomoskedasticNoise(Noise):
    """One learned variance, ``noise [*batch, 1]``, by default above 1e-4."""

    noise = Constrained()
    raw_noise: Tensor

    def __init__(
        self,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
        num_tasks: int = 1,
    ) -> None:
        super().__init__()
        self.batch_shape = torch.Size(batch_shape)
        constraint = GreaterThan(1e-4) if noise_constraint is None else noise_constraint
        self._declare_positive("noise", (*batch_shape, num_tasks), noise_prior, constraint)

    def forward(self, *params: Any, shape: Sequence[int] | None = None, **kwargs: Any) -> Covariance:
        count = _count(params, shape)
        given = kwargs.get("noise")
        return _spread(self.noise, count) if given is None else _known(given, count)


class FixedGaussianNoise(Noise):
    """Known variances ``noise [..., n]``, one for each training point."""

    noise: Tensor

    def __init__(self, noise: Tensor) -> None:
        super().__init__()
        self.register_buffer("noise", _floored(noise), persistent=False)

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
            return _known(noise, count)
        # Equal counts are evidence only for a distribution that no model has vouched for either way.
        if at_training_inputs or (at_training_inputs is None and (capturing() or self.noise.shape[-1] == count)):
            return _known(self.noise, count)
        if not capturing():
            message = "The known noise belongs to the training points, so none was added here. Pass noise= for these."
            warnings.warn(message, GPInputWarning, stacklevel=2)
        return _spread(self.noise.new_zeros(1), count)


def _count(params: Sequence[Any], shape: Sequence[int] | None) -> int:
    if shape is not None:
        return shape[-1]
    return as_points(params[0] if isinstance(params[0], Tensor) else params[0][0]).shape[-2]


def _spread(noise: Tensor, count: int) -> Covariance:
    return Diagonal(noise.expand(*noise.shape[:-1], count))


def _known(noise: Tensor, count: int) -> Covariance:
    if not capturing():
        if noise.dim() and noise.shape[-1] != count:
            raise ShapeError(
                f"The known noise has shape {tuple(noise.shape)}, but there are {count} points.\n"
                "Give one variance for each point, through likelihood.noise or the noise= argument."
            )
        # A missing target's noise may be missing too. Any other NaN is still caught by the factorisation.
        require_finite({"noise": noise.masked_fill(noise.isnan(), 0) if masking() else noise}, "Drop those rows.")
    return _spread(noise, count)


def _floored(noise: Any) -> Tensor:
    noise = torch.as_tensor(noise)
    noise = torch.atleast_1d(noise if noise.is_floating_point() else noise.to(torch.get_default_dtype()))
    floor = settings.min_fixed_noise.value(noise.dtype)
    if ((noise < 0) & noise.isfinite()).any():
        raise OutOfBoundsError(f"The known noise is a variance, but its smallest value is {noise.min().item():g}.")
    small = (noise < floor) & noise.isfinite()
    if not small.any():
        return noise
    warnings.warn(
        f"Rounded very small noise values up to {floor:g} (settings.min_fixed_noise).", NumericalWarning, stacklevel=4
    )
    return noise.masked_fill(small, floor)
