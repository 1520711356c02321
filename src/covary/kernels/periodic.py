"""Periodic and spectral mixture kernels."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from covary._runtime.overrides import is_overridden
from covary._runtime.tensors import exact_constant, feature_count, to_float64_if_supported
from covary.constraints import Interval
from covary.covariance import Covariance, Formula, Pairs, Profile
from covary.kernels.base import Kernel, active_features, ard_shape, checked_leaf, require_features
from covary.kernels.elementary import decay, of_distance
from covary.kernels.spectrum import resolution, spectral_peaks
from covary.kernels.stationary import Stationary
from covary.module import Constrained
from covary.priors import Prior


class PeriodicKernel(Kernel):
    """``k = exp(-2 sum_d sin^2(pi (x_d - x'_d) / period_length_d) / lengthscale_d)``.

    As in GPyTorch, the lengthscale is not squared. Both hyperparameters are ``[*batch, 1, ard_num_dims or 1]``.

    Args:
        period_length_prior: A prior on ``period_length``.
        period_length_constraint: Its constraint, by default positive.
        **kwargs: The arguments of `Kernel`.

    Examples:
        >>> import torch
        >>> from covary.kernels import PeriodicKernel
        >>> kernel = PeriodicKernel().initialize(period_length=7.0)
        >>> round(kernel(torch.tensor([0.0, 14.0])).to_dense()[0, 1].item(), 4)
        1.0
    """

    has_lengthscale = True
    period_length = Constrained()

    def __init__(
        self,
        period_length_prior: Prior | None = None,
        period_length_constraint: Interval | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.register_constrained_parameter(
            "period_length", ard_shape(self), period_length_prior, period_length_constraint
        )

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        period, *residue = _with_residue(self, "period_length")
        return checked_leaf(self, Formula(_periodic, left, right, period, self.lengthscale, *residue), params)


def _with_residue(kernel: Kernel, name: str) -> list[Tensor]:
    """A period or frequency and, in float32, what its constraint's transform rounded off. Each period adds that up."""
    value, raw = getattr(kernel, name), getattr(kernel, f"raw_{name}")
    constraint = getattr(kernel, f"raw_{name}_constraint", None)
    if value.dtype != torch.float32 or constraint is None or value.dim() != raw.dim():
        return [value]
    rounded = value.detach()
    residue = (constraint.transform(to_float64_if_supported(raw.detach())) - rounded).to(value.dtype)
    # Any more than rounding means that a subclass defines the value in its own way.
    return [value, torch.where(residue.abs() < 1e-6 * rounded.abs(), residue, 0)]


def _exact(value: Tensor, residue: Tensor | None) -> Tensor:
    wide = to_float64_if_supported(value)
    return wide if residue is None else wide + residue


def _in_turns(pairs: Pairs, frequency: Tensor) -> Pairs:
    """Each point's phase in turns, less the whole ones. In float32 those would take the digits of the rest."""
    left, right = to_float64_if_supported(pairs.left), to_float64_if_supported(pairs.right)
    origin = right if pairs.matched else right[..., :1, :].sum(-2, keepdim=True)  # a sum, as there may be no points
    turns = [(side - origin) * frequency for side in (left, right)]
    first, second = ((each - each.round()).to(pairs.left.dtype) for each in turns)
    return Pairs(first, second, pairs.matched)


def _phases(pairs: Pairs, period: Tensor, residue: Tensor | None) -> tuple[Pairs, Tensor]:
    """Points and a period whose gaps have the same phases, and keep their digits."""
    period = _exact(period, residue)
    if pairs.left.dtype == torch.float64:
        return pairs, period
    return _in_turns(pairs, period.reciprocal()), torch.ones_like(period, dtype=pairs.left.dtype)


def _periodic(pairs: Pairs, period: Tensor, lengthscale: Tensor, residue: Tensor | None = None) -> Tensor:
    pairs, period = _phases(pairs, period, residue)
    return decay(pairs.sum_over_gaps(_periodic_term, exact_constant(math.pi, period) / period, -2 / lengthscale))


def _periodic_term(gap: Tensor, rate: Tensor, weight: Tensor) -> Tensor:
    return torch.sin(gap * rate).square() * weight


class CosineKernel(Stationary):
    """``k = cos(pi |x - x'| / period_length)``, which is a valid covariance for one feature only.

    Args:
        period_length_prior: A prior on ``period_length [*batch, 1, 1]``, which is half the period.
        period_length_constraint: Its constraint, by default positive.
        **kwargs: The arguments of `Kernel`.
    """

    has_lengthscale = False
    is_stationary = True
    period_length = Constrained()

    def __init__(
        self,
        period_length_prior: Prior | None = None,
        period_length_constraint: Interval | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.register_constrained_parameter(
            "period_length", (*self._batch_shape, 1, 1), period_length_prior, period_length_constraint
        )

    def _covary_profile(self, dimensions: int) -> Profile:
        return Profile(_cosine_of_distance)

    def _covary_scales(self) -> tuple[Tensor, ...]:
        return (self.period_length,)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        if is_overridden(self, "covar_dist") or (feature_count(left) > 1 and not params.get("last_dim_is_batch")):
            return super().build_covariance(left, right, params)
        return checked_leaf(self, Formula(_cosine, left, right, *_with_residue(self, "period_length")), params)


def _cosine(pairs: Pairs, half_period: Tensor, residue: Tensor | None = None) -> Tensor:
    pairs, period = _phases(pairs, 2 * half_period, None if residue is None else 2 * residue)
    rate = exact_constant(2 * math.pi, period) / period
    return pairs.sum_over_gaps(lambda gap, rate: torch.cos(gap * rate), rate)  # there is only one


def _cosine_of_distance(r2: Tensor) -> Tensor:
    return of_distance(torch.cos, exact_constant(math.pi**2, r2) * r2, curvature=(-1, 2))


class SpectralMixtureKernel(Kernel):
    """``k = prod_d sum_q w_q exp(-2 (pi t_d s_qd)^2) cos(2 pi t_d m_qd)``, with ``t = x - x'``.

    The likelihood has many local optima in m, so call `initialize_from_data_empspect` before training by hand.

    Args:
        num_mixtures: Q, the number of Gaussian components of the spectral density.
        ard_num_dims: d, the number of features.
        batch_shape: The shape of a batch of independent parameters.
        mixture_scales_prior: A prior on s, ``mixture_scales [*batch, Q, 1, d]``.
        mixture_scales_constraint: Its constraint, by default positive.
        mixture_means_prior: A prior on the frequencies m, ``mixture_means [*batch, Q, 1, d]``.
        mixture_means_constraint: Its constraint, by default positive.
        mixture_weights_prior: A prior on w, ``mixture_weights [*batch, Q]``.
        mixture_weights_constraint: Its constraint, by default positive.
        **kwargs: The arguments of `Kernel`.
    """

    is_stationary = True
    mixture_weights = Constrained()
    mixture_means = Constrained()
    mixture_scales = Constrained()

    def __init__(
        self,
        num_mixtures: int | None = None,
        ard_num_dims: int = 1,
        batch_shape: Sequence[int] = (),
        mixture_scales_prior: Prior | None = None,
        mixture_scales_constraint: Interval | None = None,
        mixture_means_prior: Prior | None = None,
        mixture_means_constraint: Interval | None = None,
        mixture_weights_prior: Prior | None = None,
        mixture_weights_constraint: Interval | None = None,
        **kwargs: Any,
    ) -> None:
        if num_mixtures is None:
            raise RuntimeError("SpectralMixtureKernel needs num_mixtures.")
        super().__init__(ard_num_dims=ard_num_dims, batch_shape=batch_shape, **kwargs)
        self.num_mixtures = num_mixtures
        mixtures = (*batch_shape, num_mixtures)
        self.register_constrained_parameter(
            "mixture_weights", mixtures, mixture_weights_prior, mixture_weights_constraint
        )
        self.register_constrained_parameter(
            "mixture_means", (*mixtures, 1, ard_num_dims), mixture_means_prior, mixture_means_constraint
        )
        self.register_constrained_parameter(
            "mixture_scales", (*mixtures, 1, ard_num_dims), mixture_scales_prior, mixture_scales_constraint
        )

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        require_features(self, left, self.ard_num_dims)
        means, *residue = (part.squeeze(-2) for part in _with_residue(self, "mixture_means"))
        mixture = self.mixture_weights.unsqueeze(-1), means, self.mixture_scales.squeeze(-2), *residue
        return checked_leaf(self, Formula(_spectral_mixture, left, right, *mixture), params)

    def initialize_from_data(self, train_x: Tensor, train_y: Tensor, **kwargs: Any) -> None:
        """Draw frequencies up to the highest that the inputs resolve, and lengthscales of the order of their range.

        Args:
            train_x: ``[..., n, d]``.
            train_y: ``[..., n]``, whose standard deviation the weights share.
        """
        finest, span = resolution(active_features(self, train_x).to(self.mixture_means))
        self.mixture_scales = 1 / (torch.randn_like(self.mixture_scales) * span).abs()
        self.mixture_means = torch.rand_like(self.mixture_means) * 0.5 / finest
        self.mixture_weights = train_y.std().nan_to_num(1.0) / self.num_mixtures

    def initialize_from_data_empspect(self, train_x: Tensor, train_y: Tensor) -> None:
        """Put the components on the strongest peaks of the periodogram of ``train_y [n]`` at ``train_x [n, d]``."""
        x = active_features(self, train_x)
        frequencies, widths, shares = spectral_peaks(x, train_y, self.num_mixtures)
        self.mixture_means, self.mixture_scales = frequencies.unsqueeze(-2), widths.unsqueeze(-2)
        self.mixture_weights = shares * train_y.var().nan_to_num(1.0).item() ** (1 / x.shape[-1])


def _spectral_mixture(
    pairs: Pairs, weights: Tensor, means: Tensor, scales: Tensor, residue: Tensor | None = None
) -> Tensor:
    two_pi, frequencies = exact_constant(2 * math.pi, means), _exact(means, residue).unsqueeze(-2)
    each = Pairs(pairs.left.unsqueeze(-3), pairs.right.unsqueeze(-3), pairs.matched)  # for each component
    if means.dtype == torch.float64:
        phases = (gap * rate for gap, rate in each.gaps(two_pi * frequencies))
    else:
        phases = (gap * two_pi for (gap,) in _in_turns(each, frequencies).gaps())
    factors = []
    for (gap, weight, scale), phase in zip(pairs.gaps(weights, two_pi * scales), phases, strict=True):
        envelope = decay(-0.5 * (gap.unsqueeze(-3) * scale[..., None]).square())
        factors.append((weight[..., None] * envelope * torch.cos(phase)).sum(-3))
    return reduce(operator.mul, factors)
