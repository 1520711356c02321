"""How a member's latent function f becomes an observation. The same code runs in Python and in exported files."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from covary._runtime.capture import capturing
from covary._runtime.tensors import constant_like
from covary.warps import BoxCox, Log, Warp

# The trapezoid rule for a standard normal. Its nodes are closer than Gauss-Hermite's, which matters at a bound.
NODES = np.arange(-40, 41) / 4
WEIGHTS = np.exp(-(NODES**2) / 2) / np.exp(-(NODES**2) / 2).sum()
_ORDERS = 16  # of the Hermite polynomials in a covariance
_LARGEST = 1e150  # its square is finite
LARGEST_WARPED = 1e100  # of the targets, whose predictions through a warp are capped
_FAR = 1e9  # a finite stand-in for infinity on the latent scale


class Support(NamedTuple):
    """The values that a target can take: those from ``lower`` to ``upper``, and perhaps only ``whole`` numbers."""

    lower: float = -math.inf
    upper: float = math.inf
    whole: bool = False

    @property
    def is_bounded(self) -> bool:
        return math.isfinite(self.lower) or math.isfinite(self.upper)

    def is_piled(self, y: Tensor) -> bool:
        """Whether a quarter of the targets ``y [n]`` lie on a bound."""
        return bool(4 * ((y == self.lower) | (y == self.upper)).sum() >= len(y))

    def clipped(self, y: Tensor) -> Tensor:
        """The nearest values within the bounds."""
        if math.isfinite(self.lower):
            y = y.maximum(constant_like([self.lower], y))
        return y.minimum(constant_like([self.upper], y)) if math.isfinite(self.upper) else y

    def nearest(self, y: Tensor) -> Tensor:
        """The nearest possible values."""
        return self.clipped((y + 0.5).floor() if self.whole else y)


UNBOUNDED = Support()


class Observation(torch.nn.Module):
    """The base of observation models. Their constructors take their ``buffers`` by name, as a model file has them."""

    def __init__(self, **buffers: Any) -> None:
        super().__init__()
        for name, value in buffers.items():
            device = value.device if isinstance(value, Tensor) else None  # or it would move to the default device
            tensor = None if value is None else torch.as_tensor(value, dtype=torch.float64, device=device)
            self.register_buffer(name, None if tensor is None else tensor.detach().clone())


class Link(Observation):
    """The base of a classifier's observation models."""

    def forward(self, mean: Tensor, variance: Tensor) -> Tensor:
        """The probabilities ``[m, classes]``, from latent moments ``[classes, m]``, or ``[m]`` for two classes."""
        raise NotImplementedError


class Normal(Observation):
    r"""A target that is normal after a warp g, or whose noise there is a mixture of normals.

    $$g(y) = \text{level} + \text{spread} \, (f + e), \qquad e \sim \sum_k \text{shares}_k N(0, \text{scales}_k \, v)$$

    At the features u, ``v = noise * exp(s)``. The exponent s is the sum of those of these that are given, clipped to
    ``limits``: ``u @ slopes``, ``mean_slope * E[f]`` and ``sum_j heights_j exp(-|(u - centers_j) * rates|^2 / 2)``.

    Data says nothing about g far beyond its range, where a logarithm would turn a large variance into an absurd mean.
    So above a ``knee``, which is ``(y, g(y), g'(y))``, g goes on as its tangent.

    In the methods, ``mean``, ``variance`` and ``noise`` are those of f and e, each ``[..., m]``. A ``noise`` of None
    leaves e out.
    """

    level: Tensor
    spread: Tensor
    noise: Tensor
    slopes: Tensor | None
    mean_slope: Tensor | None
    centers: Tensor | None
    rates: Tensor
    heights: Tensor
    limits: Tensor | None
    scales: Tensor | None
    shares: Tensor
    knee: Tensor | None

    def __init__(
        self,
        level: Any,
        spread: Any,
        noise: Any,
        warp: Any = None,
        *,
        slopes: Any = None,
        mean_slope: Any = None,
        centers: Any = None,
        rates: Any = None,
        heights: Any = None,
        limits: Any = None,
        scales: Any = None,
        shares: Any = None,
        knee: Any = None,
    ) -> None:
        exponent = {"slopes": slopes, "mean_slope": mean_slope, "centers": centers, "rates": rates, "heights": heights}
        tails = {"scales": scales, "shares": shares, "knee": knee}
        super().__init__(level=level, spread=spread, noise=noise, **exponent, limits=limits, **tails)
        self.warp = None if warp is None else warp.double().requires_grad_(False)

    def noise_at(self, features: Tensor, mean: Tensor) -> Tensor:
        """v, at ``features [..., m, d]``."""
        exponent = torch.zeros_like(mean)
        if self.slopes is not None:
            exponent = exponent + features @ self.slopes
        if self.mean_slope is not None:
            exponent = exponent + self.mean_slope * mean
        if self.centers is not None:
            points, centers = features * self.rates, self.centers * self.rates
            squares = points.square().sum(-1, keepdim=True) + centers.square().sum(-1)
            exponent = exponent + (points @ centers.T - squares / 2).exp() @ self.heights
        if self.limits is not None:
            exponent = exponent.maximum(self.limits[0]).minimum(self.limits[1])
        return self.noise * exponent.exp()

    def target(self, latent: Tensor) -> Tensor:
        """y, where ``f + e`` is ``latent``."""
        z = self.level + self.spread * latent
        if self.warp is None:
            return z
        if self.knee is None:
            y = self.warp.inverse(z)
        else:
            y = self.warp.inverse(z.minimum(self.knee[1])) + (z - self.knee[1]).clamp_min(0) / self.knee[2]
        return y if capturing() else y.clamp(-_LARGEST, _LARGEST)

    def warped(self, y: Tensor) -> Tensor:
        """g(y)."""
        if self.warp is None:
            return y
        if self.knee is None:
            return self.warp(y)
        return self.warp(y.minimum(self.knee[0])) + (y - self.knee[0]).clamp_min(0) * self.knee[2]

    def log_slope(self, y: Tensor) -> Tensor:
        """log g'(y)."""
        if self.warp is None:
            return torch.zeros_like(y)
        return self.warp.log_slope(y if self.knee is None else y.minimum(self.knee[0]))

    def _components(self, variance: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """The variances ``[..., m, k]`` of the normals that ``f + e`` is a mixture of, and their weights ``[k]``."""
        if noise is None or self.scales is None:
            return (variance if noise is None else variance + noise).unsqueeze(-1), constant_like([1.0], variance)
        return variance.unsqueeze(-1) + noise.unsqueeze(-1) * self.scales, self.shares

    def _at_nodes(self, mean: Tensor, variances: Tensor, support: Support) -> Tensor:
        """y ``[..., m, k, nodes]``."""
        steps = _deviation(variances).unsqueeze(-1) * constant_like(NODES.tolist(), mean)
        return support.clipped(self.target(mean[..., None, None] + steps))

    def is_linear(self, support: Support) -> bool:
        """Whether the mean of y follows from the mean of f alone."""
        return self.warp is None and not support.is_bounded

    def moments(self, mean: Tensor, variance: Tensor, noise: Tensor | None, support: Support) -> tuple[Tensor, Tensor]:
        """The mean and the variance of y."""
        variances, shares = self._components(variance, noise)
        if self.is_linear(support):
            return self.target(mean), (variances * shares).sum(-1) * self.spread.square()
        values, weights = self._at_nodes(mean, variances, support), constant_like(WEIGHTS.tolist(), mean)
        average = values @ weights @ shares
        return average, (values - average[..., None, None]).square() @ weights @ shares

    def covariance(self, mean: Tensor, covariance: Tensor, variance: Tensor, noise: Tensor, support: Support) -> Tensor:
        """That of y between different observations, from the ``covariance [m, m]`` of f. Its diagonal is not y's.

        By Mehler's formula it is ``sum_p a_ip a_jp r_ij^p``. Here r is the correlation of f, and a are the coefficients
        of ``E[y | f]`` in orthonormal Hermite polynomials.
        """
        if self.is_linear(support):
            return covariance * self.spread * self.spread
        variances, shares = self._components(variance, noise)
        values, deviation = self._at_nodes(mean, variances, support), _deviation(variance)
        values = values - support.clipped(self.target(mean))[..., None, None]
        ratios = deviation.unsqueeze(-1) / _deviation(variances)
        correlation = (covariance / deviation.unsqueeze(-1) / deviation.unsqueeze(-2)).clamp(-1, 1)
        orders = np.arange(1, _ORDERS + 1)
        norms = np.sqrt(orders).cumprod()
        rule = np.polynomial.hermite_e.hermevander(NODES, _ORDERS)[:, 1:] * WEIGHTS[:, None] / norms
        coefficients = values @ constant_like(rule.ravel().tolist(), mean).reshape(rule.shape)
        damping = (ratios.log().unsqueeze(-1) * constant_like(orders.tolist(), mean)).exp()  # due to the noise
        total = torch.zeros_like(covariance)
        for column in reversed((coefficients * damping * shares.unsqueeze(-1)).sum(-2, keepdim=True).unbind(-1)):
            total = correlation * (total + column * column.transpose(-1, -2))
        return total

    def quantile_bounds(
        self, scores: Tensor, mean: Tensor, variance: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Bounds ``[..., m, q]`` on the quantiles at the normal ``scores [q]``. They are equal for normal noise."""
        deviations = _deviation(self._components(variance, noise)[0])
        least, most = deviations.amin(-1, keepdim=True) * scores, deviations.amax(-1, keepdim=True) * scores
        return self.target(mean.unsqueeze(-1) + least.minimum(most)), self.target(
            mean.unsqueeze(-1) + least.maximum(most)
        )

    def scores(self, y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """The standard scores ``[..., m, k, q]`` of ``y [..., m, q]`` under each normal, and their weights ``[k]``."""
        variances, shares = self._components(variance, noise)
        gap = (self.warped(y) - self.level) / self.spread - mean.unsqueeze(-1)
        if self.warp is not None:  # outside its domain it gives NaN, and at a bound infinity
            side = (y - self.target(torch.zeros_like(y[..., :1]))).sign()
            gap = torch.where(gap.isnan(), side * _FAR, gap).clamp(-_FAR, _FAR)
        return gap.unsqueeze(-2) * _deviation(variances).reciprocal().unsqueeze(-1), shares

    def noise_draws(self, noise: Tensor, count: int, random: np.random.RandomState) -> Tensor:
        """Draws ``[m, count]`` of e."""
        draws = random.standard_normal((len(noise), count))
        if self.scales is not None:
            draws *= random.choice(self.scales.sqrt().cpu().numpy(), draws.shape, p=self.shares.cpu().numpy())
        return noise.sqrt().unsqueeze(-1) * noise.new_tensor(draws)


def knee_at(y: Tensor, warp: Warp | None) -> Tensor | None:
    """The ``knee`` of a `Normal` at the number y, if the warp is a power or the logarithm."""
    if not isinstance(warp, Log | BoxCox):
        return None
    return torch.cat([y.reshape(1), warp(y.reshape(1)), warp.log_slope(y.reshape(1)).exp()])


def _deviation(variance: Tensor) -> Tensor:
    return variance.clamp_min(1e-30).sqrt()
