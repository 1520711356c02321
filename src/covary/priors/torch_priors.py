"""Priors whose densities are torch's. Whatever torch would derive once is derived on each use, so none goes stale."""

import math

import torch
from torch import Tensor, distributions

from covary._runtime.tensors import exact_constant
from covary.priors.prior import Prior, Transform, require_support, store_parameters

Value = float | Tensor


class NormalPrior(Prior, distributions.Normal):
    """``p(x) ∝ exp(-((x - loc) / scale)^2 / 2)``, for each entry.

    Args:
        loc: The mean: a number, or a tensor that broadcasts against the hyperparameter.
        scale: The standard deviation, likewise.
        validate_args: Accepted for compatibility.
        transform: A function of the hyperparameter, to which the prior then applies.
    """

    def __init__(self, loc: Value, scale: Value, validate_args: bool = False, transform: Transform | None = None):
        store_parameters(self, transform, loc=loc, scale=scale)


class GammaPrior(Prior, distributions.Gamma):
    """``p(x) ∝ x^(concentration - 1) exp(-rate x)`` for ``x > 0``, with the mean ``concentration / rate``.

    Args:
        concentration: The shape: a positive number, or a tensor that broadcasts against the hyperparameter.
        rate: The inverse scale, likewise.
        validate_args: Accepted for compatibility.
        transform: A function of the hyperparameter, to which the prior then applies.
    """

    def __init__(
        self, concentration: Value, rate: Value, validate_args: bool = False, transform: Transform | None = None
    ):
        store_parameters(self, transform, concentration=concentration, rate=rate)


class UniformPrior(Prior, distributions.Uniform):
    """``p(x) = 1 / (b - a)`` from ``a`` to ``b``, both included. A value outside raises `OutOfBoundsError`.

    Args:
        a: The lower end: a number, or a tensor that broadcasts against the hyperparameter.
        b: The upper end, likewise.
        validate_args: Accepted for compatibility.
        transform: A function of the hyperparameter, to which the prior then applies.
    """

    def __init__(self, a: Value, b: Value, validate_args: bool | None = None, transform: Transform | None = None):
        store_parameters(self, transform, low=a, high=b, saved=False)  # GPyTorch's files have no keys for these
        if not (self.low < self.high).all():
            raise ValueError(f"The interval from {a} to {b} is empty.")

    def log_prob(self, x: Tensor) -> Tensor:
        # Torch leaves out the upper end, where an optimizer with bounds may well stop.
        value = self.transform(x)
        require_support(self, value)
        return 0 * value - torch.log(self.high - self.low)


class LogNormalPrior(Prior, distributions.LogNormal):
    """``log x ~ N(loc, scale^2)``, so the median is ``exp(loc)``.

    Args:
        loc: The mean of ``log x``: a number, or a tensor that broadcasts against the hyperparameter.
        scale: Its standard deviation, likewise.
        validate_args: Accepted for compatibility.
        transform: A function of the hyperparameter, to which the prior then applies.
    """

    _buffered_loc: Tensor
    _buffered_scale: Tensor

    def __init__(self, loc: Value, scale: Value, validate_args: bool | None = None, transform: Transform | None = None):
        self.transforms = [distributions.ExpTransform()]
        store_parameters(self, transform, _buffered_loc=loc, _buffered_scale=scale)

    @property
    def base_dist(self) -> distributions.Normal:  # type: ignore[override]
        return distributions.Normal(self._buffered_loc, self._buffered_scale, validate_args=False)

    def log_prob(self, x: Tensor) -> Tensor:
        # Torch's goes through a base distribution and a transform, which takes longer than a small GP's arithmetic.
        value = self.transform(x)
        require_support(self, value)
        logarithm, scale = value.log(), self._buffered_scale
        normalizer = torch.log(scale * exact_constant(math.sqrt(2 * math.pi), scale))
        score = (logarithm - self._buffered_loc) / scale
        return torch.addcmul(-normalizer - logarithm, score, score, value=-0.5)


class _HalfPrior(Prior):
    _covary_unfolded: type[distributions.Normal] | type[distributions.Cauchy]
    _buffered_scale: Tensor

    def __init__(self, scale: Value, validate_args: bool | None = None, transform: Transform | None = None):
        self.transforms = [distributions.AbsTransform()]
        store_parameters(self, transform, _buffered_scale=scale)

    @property
    def base_dist(self) -> distributions.Distribution:
        return self._covary_unfolded(torch.zeros_like(self._buffered_scale), self._buffered_scale, validate_args=False)


class HalfNormalPrior(_HalfPrior, distributions.HalfNormal):  # type: ignore[misc, override]
    """``p(x) ∝ exp(-(x / scale)^2 / 2)`` for ``x >= 0``.

    Args:
        scale: A positive number, or a tensor that broadcasts against the hyperparameter.
        validate_args: Accepted for compatibility.
        transform: A function of the hyperparameter, to which the prior then applies.
    """

    _covary_unfolded = distributions.Normal


class HalfCauchyPrior(_HalfPrior, distributions.HalfCauchy):  # type: ignore[misc, override]
    """``p(x) ∝ 1 / (1 + (x / scale)^2)`` for ``x >= 0``, whose median is ``scale``.

    Args:
        scale: A positive number, or a tensor that broadcasts against the hyperparameter.
        validate_args: Accepted for compatibility.
        transform: A function of the hyperparameter, to which the prior then applies.
    """

    _covary_unfolded = distributions.Cauchy


class MultivariateNormalPrior(Prior, distributions.MultivariateNormal):
    """``N(loc, covariance_matrix)`` over the last dimension of the hyperparameter. Give one of the three matrices.

    Args:
        loc: The mean, ``[..., k]``.
        covariance_matrix: ``[..., k, k]``.
        precision_matrix: Its inverse.
        scale_tril: Its lower Cholesky factor.
        validate_args: Accepted for compatibility.
        transform: A function of the hyperparameter, to which the prior then applies.
    """

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool = False,
        transform: Transform | None = None,
    ):
        normal = distributions.MultivariateNormal(loc, covariance_matrix, precision_matrix, scale_tril)
        factor = normal._unbroadcasted_scale_tril
        store_parameters(
            self, transform, normal.batch_shape, normal.event_shape, loc=normal.loc, _unbroadcasted_scale_tril=factor
        )

    @property
    def scale_tril(self) -> Tensor:
        return self._unbroadcasted_scale_tril.expand(*self.loc.shape, -1)

    @property
    def covariance_matrix(self) -> Tensor:
        return self.scale_tril @ self.scale_tril.mT

    @property
    def precision_matrix(self) -> Tensor:
        return torch.cholesky_inverse(self.scale_tril)
