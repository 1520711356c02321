"""Kernels that map their inputs to another space, and compare them there."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covary._runtime.capture import capturing, unwrapped
from covary._runtime.tensors import exact_constant, feature_count, promoted
from covary.constraints import Interval, Positive
from covary.covariance import Covariance, Formula, Pairs, Product, Root, as_covariance
from covary.errors import OutOfBoundsError, ShapeError
from covary.kernels.base import Kernel, active_features, ard_shape, require_all_features
from covary.kernels.spectrum import resolution, spectral_peaks
from covary.module import Constrained
from covary.priors import Prior

_MAX_PEAKS = 8


class ArcKernel(Kernel):
    """``k = base_kernel(g(x), g(x'))``, for conditional search spaces (Swersky and others, 2014).

    g takes an active feature to ``radius * (sin, cos)(pi angle x / lengthscale)``, and an inactive one to the origin.

    Args:
        base_kernel: If it has a lengthscale, that is fixed at 1, since ``radius`` scales the distances.
        delta_func: From inputs ``[..., n, d]`` to 1 where an entry is active and 0 elsewhere. By default, all 1.
        angle_prior: A prior on ``angle [*batch, 1, d or 1]``, which lies between 0.1 and 0.9.
        radius_prior: A prior on ``radius [*batch, 1, d or 1]``.
        **kwargs: The arguments of `Kernel`.
    """

    has_lengthscale = True
    angle = Constrained()
    radius = Constrained()

    def __init__(
        self,
        base_kernel: Kernel,
        delta_func: Callable[[Tensor], Tensor] | None = None,
        angle_prior: Prior | None = None,
        radius_prior: Prior | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.delta_func = torch.ones_like if delta_func is None else delta_func
        self.register_constrained_parameter("angle", ard_shape(self), angle_prior, Interval(0.1, 0.9))
        self.register_constrained_parameter("radius", ard_shape(self), radius_prior)
        self.base_kernel = base_kernel
        if base_kernel.has_lengthscale:
            base_kernel.initialize(lengthscale=1).get_parameter("raw_lengthscale").requires_grad_(False)

    def embedding(self, x: Tensor) -> Tensor:
        """g, from ``x [..., n, d]`` to ``[..., n, 2 d]``."""
        reach = self.radius * self.delta_func(x)
        x, rate = promoted(x, self.angle / self.lengthscale)
        phase = x * (rate * exact_constant(math.pi, rate))
        return torch.cat([reach * phase.sin(), reach * phase.cos()], -1)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        require_all_features(self, left, params)
        return as_covariance(self.base_kernel(self.embedding(left), None if right is None else self.embedding(right)))


class CylindricalKernel(Kernel):
    """``k = radial_base_kernel(kuma(|x|), kuma(|x'|)) sum_p angular_weights_p cos^p(x, x')`` (Oh and others, 2018).

    Inputs must lie in the unit ball.

    Args:
        num_angular_weights: P, the number of powers p, from 0. ``angular_weights`` is ``[*batch, P]``.
        radial_base_kernel: The kernel between warped radii.
        eps: Keeps the radius and its warping differentiable at the center and on the sphere.
        angular_weights_prior: A prior on ``angular_weights``.
        angular_weights_constraint: Its constraint, by default positive.
        alpha_prior: A prior on ``alpha``.
        alpha_constraint: Its constraint, by default positive.
        beta_prior: A prior on ``beta``.
        beta_constraint: Its constraint, by default positive.
        **kwargs: The arguments of `Kernel`.
    """

    angular_weights = Constrained()
    alpha = Constrained()
    beta = Constrained()

    def __init__(
        self,
        num_angular_weights: int,
        radial_base_kernel: Kernel,
        eps: float = 1e-6,
        angular_weights_prior: Prior | None = None,
        angular_weights_constraint: Interval | None = None,
        alpha_prior: Prior | None = None,
        alpha_constraint: Interval | None = None,
        beta_prior: Prior | None = None,
        beta_constraint: Interval | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_angular_weights, self.radial_base_kernel, self.eps = num_angular_weights, radial_base_kernel, eps
        batch = self._batch_shape = self.batch_shape
        self.register_constrained_parameter(
            "angular_weights", (*batch, num_angular_weights), angular_weights_prior, angular_weights_constraint
        )
        self.register_constrained_parameter("alpha", (*batch, 1), alpha_prior, alpha_constraint)
        self.register_constrained_parameter("beta", (*batch, 1), beta_prior, beta_constraint)

    def kuma(self, x: Tensor) -> Tensor:
        """``1 - (1 + eps - x^alpha)^beta``: the Kumaraswamy distribution function of radii ``x [..., n, 1]``."""
        x, alpha, beta = promoted(x, self.alpha.unsqueeze(-1), self.beta.unsqueeze(-1))
        return 1 - (exact_constant(1 + self.eps, x) - x.pow(alpha)).pow(beta)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        require_all_features(self, left, params)
        direction, radius = _polar(self, left)
        other_direction, other_radius = (None, None) if right is None else _polar(self, right)
        angular = Formula(_power_series, direction, other_direction, self.angular_weights.unsqueeze(-2))
        return Product.of(as_covariance(self.radial_base_kernel(radius, other_radius, **params)), angular)


def _power_series(pairs: Pairs, weights: Tensor) -> Tensor:
    cosine, total = pairs.inner(), pairs.zeros()
    for weight in reversed(weights.unsqueeze(-1).unbind(-2)):
        total = total * cosine + weight
    return total


class SpectralDeltaKernel(Kernel):
    """``k = mean_s cos(2 pi Z_s . (x - x') / lengthscale)``, of rank 2 S, with a learned ``Z [*batch, S, d]``.

    Args:
        num_dims: d, the number of features.
        num_deltas: S, the number of frequencies.
        Z_constraint: The constraint on Z, by default positive.
        batch_shape: The shape of a batch of independent parameters.
        **kwargs: The arguments of `Kernel`.
    """

    has_lengthscale = True
    _covary_lazy_forward = True
    Z = Constrained()

    def __init__(
        self,
        num_dims: int,
        num_deltas: int = 128,
        Z_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(batch_shape=batch_shape, **kwargs)
        self.num_dims, self.num_deltas = num_dims, num_deltas
        self.register_default_parameter("raw_Z", torch.rand(*self._batch_shape, num_deltas, num_dims))
        self.register_constraint("raw_Z", Positive() if Z_constraint is None else Z_constraint)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        require_all_features(self, left, params)
        if feature_count(left) != self.num_dims:
            raise ShapeError(
                f"SpectralDeltaKernel has num_dims={self.num_dims}, but got {feature_count(left)} features."
            )
        return Root(_fourier_features(self, left), None if right is None else _fourier_features(self, right))

    def initialize_from_data(self, train_x: Tensor, train_y: Tensor) -> None:
        """Draw Z around the periodogram's peaks for ``train_y [n]`` at ``train_x [n, d]``, in proportion to power."""
        centers, widths, shares = spectral_peaks(
            active_features(self, train_x), train_y, min(self.num_deltas, _MAX_PEAKS)
        )
        peak = torch.multinomial(shares.nan_to_num(1.0), self.num_deltas, replacement=True)
        self.Z = torch.normal(centers[peak], widths[peak]).abs().to(self.Z) * self.lengthscale

    def initialize_from_data_simple(self, train_x: Tensor, train_y: Tensor, **kwargs: Any) -> None:
        """Draw Z uniformly, up to the highest frequency that ``train_x [n, d]`` resolves. ``train_y`` is unused."""
        finest, _ = resolution(active_features(self, train_x).to(self.Z))
        self.Z = torch.rand_like(self.Z) * 0.5 / finest * self.lengthscale


def _polar(kernel: CylindricalKernel, x: Tensor) -> tuple[Tensor, Tensor]:
    """The direction ``[..., n, d]`` of each point, and its warped radius ``[..., n, 1]``."""
    radius = (x + (x == 0).to(x.dtype) * exact_constant(kernel.eps, x)).square().sum(-1, keepdim=True).sqrt()
    # Points that were normalised onto the sphere may be a rounding error outside it.
    if not capturing() and (unwrapped(radius) > 1 + 1e-6).any():
        raise OutOfBoundsError(
            f"CylindricalKernel needs inputs in the unit ball, but one has the norm {unwrapped(radius).max():g}.\n"
            "Centre the inputs, and divide them by their largest possible norm."
        )
    return x / radius, kernel.kuma(radius.clamp_max(1))


def _fourier_features(kernel: SpectralDeltaKernel, x: Tensor) -> Tensor:
    x, frequencies = promoted(x, kernel.Z / kernel.lengthscale)
    phase = x @ (frequencies * exact_constant(2 * math.pi, x)).transpose(-1, -2)
    return torch.cat([phase.cos(), phase.sin()], -1) * exact_constant(kernel.num_deltas**-0.5, x)
