"""Low-rank approximations of a kernel with m features, under which n points cost O(n m^2)."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from covary import settings
from covary._runtime.capture import capturing, static_shape, uncaptured
from covary._runtime.checks import require_one_device
from covary._runtime.tensors import (
    as_points,
    broadcast_shapes,
    exact_constant,
    feature_count,
    has_float64,
    widest_dtype,
)
from covary.covariance import Covariance, Root, as_covariance
from covary.covariance.features import Mapped, Nystrom
from covary.distributions import MultivariateNormal
from covary.errors import ShapeError
from covary.kernels.base import Kernel, checked_leaf
from covary.kernels.trace_term import TERM_NAME, TraceTerm


class InducingPointKernel(Kernel):
    """``Q = Kxz Kzz^-1 Kzx``: sparse GP regression, with the inducing points z as parameters.

    In training mode it adds Titsias's trace term, of the model's whole covariance, to the objective. In eval mode,
    under `settings.sgpr_diagonal_correction`, each point has the base kernel's own variance.

    Args:
        base_kernel: K.
        inducing_points: ``[..., m, d]`` or ``[m]``, which are copied.
        likelihood: The model's Gaussian likelihood.
        active_dims: The columns of the input that the kernel sees. The inducing points have only those.

    Examples:
        >>> import torch
        >>> from covary import kernels, likelihoods
        >>> x = torch.rand(100, 2)
        >>> kernel = kernels.InducingPointKernel(kernels.RBFKernel(), x[:10], likelihoods.GaussianLikelihood())
        >>> kernel(x).shape, kernel.inducing_points.shape
        (torch.Size([100, 100]), torch.Size([10, 2]))
    """

    _covary_lazy_forward = True
    _covary_approximates = True  # False in the copy from which the trace term reads K

    def __init__(
        self, base_kernel: Kernel, inducing_points: Tensor, likelihood: Any, active_dims: tuple[int, ...] | None = None
    ) -> None:
        super().__init__(active_dims=active_dims)
        if not hasattr(likelihood, "noise_covariance_for"):
            raise TypeError(f"InducingPointKernel needs a Gaussian likelihood, not {type(likelihood).__name__}.")
        points = as_points(inducing_points).detach().clone()
        if not points.shape[-2]:
            raise ShapeError(f"InducingPointKernel needs an inducing point or more, but got {tuple(points.shape)}.")
        self._batch_shape = points.shape[:-2]
        self.base_kernel, self.likelihood = base_kernel, likelihood
        self.inducing_points = torch.nn.Parameter(
            points if points.is_floating_point() else points.to(base_kernel.dtype)
        )
        self.register_added_loss_term(TERM_NAME)
        self._covary_frozen_correction: bool | None = None

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> Any:
        return self.base_kernel.num_outputs_per_input(x1, x2)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not self.training:
            self.update_added_loss_term(TERM_NAME, None)  # it belongs to the last training step
        return self

    def _covary_corrects_diagonal(self) -> bool:
        """`settings.sgpr_diagonal_correction`, or its value when the kernel was frozen."""
        return (
            settings.sgpr_diagonal_correction.on()
            if self._covary_frozen_correction is None
            else self._covary_frozen_correction
        )

    def _covary_freeze(self) -> None:
        super()._covary_freeze()
        self._covary_frozen_correction = self._covary_corrects_diagonal()

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        if not self._covary_approximates:
            return as_covariance(self.base_kernel(left, right, **params))
        # A prediction is read later, and must not change if the points do in between.
        points = self.inducing_points if self.training else self.inducing_points.clone()
        require_one_device({"the inputs": left, "the inducing points": points})
        if not capturing() and left.shape[-1] != points.shape[-1]:
            raise ShapeError(
                f"The inducing points have shape {tuple(points.shape)}, but the inputs have {left.shape[-1]} "
                f"feature(s).\nPass them as [..., points, {left.shape[-1]}]."
            )
        own = as_covariance(self.base_kernel(left, **params))
        if self.training and right is None and _can_widen(own, left, points):
            result = _nystrom_in_float64(self, left, points, params)
        else:
            inducing = as_covariance(self.base_kernel(points, **params))
            result = _nystrom(self, left, points, inducing, params)
            corrected = right is None and not self.training and self._covary_corrects_diagonal()
            result = replace(result, own=own if corrected else None, exact=own if self.training else None)
        if self.training:
            zero = own.zero_scalar().expand(own.shape[-1])
            sides = MultivariateNormal(zero, own), MultivariateNormal(zero, result)
            self.update_added_loss_term(TERM_NAME, TraceTerm(*sides, self.likelihood))
        return (
            result
            if right is None
            else Root(result.feature_matrix(), _nystrom(self, right, points, result.inducing, params).feature_matrix())
        )


def _can_widen(own: Covariance, x: Tensor, points: Tensor) -> bool:
    """Whether this is a float32 step, with a base kernel whose blocks can be taken from one call."""
    if not (x.dtype == points.dtype == own.dtype == torch.float32 and torch.is_grad_enabled()) or capturing():
        return False
    same_rows = own.shape[-1] == x.shape[-2] and x.dim() <= points.dim()
    return same_rows and has_float64(x.device) and all(leaf.is_tileable for leaf in own.leaves())


class RFFKernel(Kernel):
    """Random Fourier features of the RBF kernel: ``k = mean_i cos(w_i . (x - x') / lengthscale)``, of rank 2 D.

    Args:
        num_samples: D, the number of frequencies ``w_i ~ N(0, I)``, kept in ``randn_weights [*batch, d, D]``.
        num_dims: d, to draw them at once. Otherwise they are drawn at the first call.
        **kwargs: The arguments of `Kernel`.
    """

    has_lengthscale = True
    _covary_lazy_forward = True
    randn_weights: Tensor

    def __init__(self, num_samples: int, num_dims: int | None = None, **kwargs: Any) -> None:
        if num_samples < 1:
            raise ValueError(f"num_samples must be at least 1, not {num_samples}.")
        super().__init__(**kwargs)
        self.num_samples = num_samples
        if num_dims is not None:
            self._covary_draw_frequencies(num_dims)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        saved = state_dict.get(f"{prefix}randn_weights")
        if saved is not None and "randn_weights" not in self._buffers:
            self.register_buffer("randn_weights", self.lengthscale.new_zeros(*saved.shape[:-1], self.num_samples))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _covary_draw_frequencies(self, dimensions: int) -> None:
        with uncaptured(), torch.inference_mode(False):
            weights = self.get_parameter("raw_lengthscale").new_empty(*self._batch_shape, dimensions, self.num_samples)
            self.register_buffer("randn_weights", weights.normal_())

    def _covary_batched_tensors(self) -> list[Tensor]:
        return [*super()._covary_batched_tensors(), *([self.randn_weights] if "randn_weights" in self._buffers else [])]

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        if "randn_weights" not in self._buffers:
            self._covary_draw_frequencies(feature_count(left))
        drawn = static_shape(self.randn_weights)[-2]
        if not capturing() and left.shape[-1] != drawn:
            raise ShapeError(
                f"RFFKernel drew its frequencies for {drawn} feature(s), but got {left.shape[-1]}.\n"
                "Give num_dims the number of features that it sees, after active_dims."
            )
        frequencies = self.randn_weights.transpose(-1, -2).clone()
        leaf = Mapped(_fourier, 2 * self.num_samples, left, right, frequencies, self.lengthscale)
        return checked_leaf(self, leaf, params)


def _fourier(points: Tensor, frequencies: Tensor, lengthscale: Tensor) -> Tensor:
    phase = points @ (frequencies / lengthscale).transpose(-1, -2)
    return torch.cat([phase.cos(), phase.sin()], -1) * exact_constant(static_shape(frequencies)[-2] ** -0.5, phase)


def _nystrom(
    kernel: InducingPointKernel, x: Tensor, points: Tensor, inducing: Covariance, params: dict[str, Any]
) -> Nystrom:
    """``Kxz Kzz^-1 Kzx``, given ``inducing``, which is Kzz."""
    cross = as_covariance(kernel.base_kernel(x, points, **params))
    return Nystrom(cross, inducing, None, widest_dtype(cross.dtype, inducing.dtype))


def _nystrom_in_float64(kernel: InducingPointKernel, x: Tensor, points: Tensor, params: dict[str, Any]) -> Nystrom:
    """Kzz, Kxz and Kxx over the same float64 tensors, so that their gradients cancel before they are rounded."""
    batch, count = broadcast_shapes(x.shape[:-2], points.shape[:-2]), points.shape[-2]
    joined = torch.cat([side.expand(*batch, -1, -1) for side in (points, x)], -2)
    take = as_covariance(kernel.base_kernel(joined, **params)).double().submatrix
    inducing, rest = slice(0, count), slice(count, None)
    return Nystrom(take(rest, inducing), take(inducing, inducing), None, torch.float32, exact=take(rest, rest))
