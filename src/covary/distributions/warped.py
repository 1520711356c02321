"""The distribution of targets that are normal after a warp."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributions import constraints

from covary._runtime.capture import capturing, unwrapped
from covary._runtime.checks import observed_targets
from covary._runtime.entry import entry_point
from covary._runtime.speculation import read_flag
from covary.distributions.base import Distribution
from covary.distributions.mixture import TWO_SIGMA
from covary.distributions.multivariate_normal import MultivariateNormal
from covary.errors import OutOfBoundsError
from covary.solvers.problem import Problem

if TYPE_CHECKING:  # a warp is a module, and modules import this package
    from covary.warps import Warp


class Warped(Distribution):
    r"""The distribution of y, where $z = g(y)$ is normal. A likelihood with a ``warp`` returns it.

    $$\log p(y) = \log N(g(y) \mid m, K) + \sum_i \log g'(y_i)$$

    `log_prob` and the draws are joint. The moments, `cdf` and the quantiles are each point's own.

    Args:
        base: The normal distribution of z, with a mean ``[..., n]`` or ``[..., n, t]``.
        warp: g.

    Examples:
        >>> from covary.warps import Log
        >>> positive = Warped(MultivariateNormal(torch.zeros(1), torch.eye(1)), Log())
        >>> round(positive.mean.item(), 3), positive.quantile(0.5).item()
        (1.649, 1.0)
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, base: Any, warp: Warp) -> None:
        self.base, self.warp, self._validate_args = base, warp, False

    @cached_property
    def _median(self) -> Tensor:
        return self.warp.inverse(self.base.mean)

    @property
    def _batch_shape(self) -> torch.Size:  # type: ignore[override]
        return self._median.shape[: self._median.dim() - len(self.event_shape)]

    @property
    def _event_shape(self) -> torch.Size:  # type: ignore[override]
        return self.base.event_shape

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, len(self.event_shape))

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        return self.warp.moments(self.base.mean, self.base.variance)

    @property
    def mean(self) -> Tensor:
        """The means, in the targets' units."""
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        """The marginal variances, in the targets' units."""
        return self._moments[1]

    def icdf(self, value: Tensor) -> Tensor:
        """The quantiles at the levels ``value``, which broadcast against the mean."""
        if not capturing() and not ((value > 0) & (value < 1)).all():
            raise ValueError("The level of a quantile must be between 0 and 1.")
        return self.warp.inverse(self.base.mean + self.base.stddev * torch.special.ndtri(value))

    def quantile(self, q: Tensor | Sequence[float] | float) -> Tensor:
        """The value below which the share ``q`` lies. For k levels ``[k]`` the result is ``[k, ...]``."""
        levels = torch.as_tensor(q, dtype=self._median.dtype, device=self._median.device)
        return self.icdf(levels.reshape((*levels.shape, *[1] * self._median.dim())))

    def confidence_region(self) -> tuple[Tensor, Tensor]:
        """The quantiles that for a normal lie two standard deviations from the mean."""
        return self.quantile(TWO_SIGMA), self.quantile(1 - TWO_SIGMA)

    def cdf(self, value: Tensor) -> Tensor:
        """The probability that each target is below ``value``, which may lie outside the warp's domain."""
        median = self._median.detach()
        outside = ~self.warp(value.detach()).isfinite() & ~value.isnan()
        scores = (self.warp(torch.where(outside, median, value)) - self.base.mean) / self.base.stddev
        return torch.where(outside, value > median, torch.special.ndtr(scores))

    def log_prob(self, value: Tensor) -> Tensor:
        """The joint log density ``[...]`` of targets ``value``, in their own units."""
        if isinstance(self.base, MultivariateNormal):
            with entry_point():
                return self.problem_for(value, "The value").log_density()
        z, log_slopes = warped_targets(self.warp, value, None, "The value")
        return self.base.log_prob(z) + self._summed(log_slopes)

    def problem_for(self, targets: Tensor, name: str) -> Problem:
        """The base's problem for the warped ``targets``, with the Jacobian. ``name`` is theirs in an error message."""
        z, log_slopes = warped_targets(self.warp, targets, observed_targets(targets, self.base.mean, name), name)
        problem = self.base.problem_for(z, name)
        problem.log_jacobian = self._summed(log_slopes)
        return problem

    def _summed(self, each: Tensor) -> Tensor:
        return each.flatten(-len(self.event_shape)).sum(-1) if self.event_shape else each

    def rsample(self, sample_shape: Sequence[int] = (), **kwargs: Any) -> Tensor:
        """Differentiable draws ``[*sample_shape, ..., n]``. ``kwargs``, such as ``base_samples``, go to the base."""
        base = self.base if self.base.batch_shape == self.batch_shape else self.base.expand(self.batch_shape)
        return self.warp.inverse(base.rsample(torch.Size(sample_shape), **kwargs))

    def sample(self, sample_shape: Sequence[int] = (), **kwargs: Any) -> Tensor:
        """`rsample` with the same ``sample_shape`` and ``kwargs``, without gradients."""
        with torch.no_grad():
            return self.rsample(sample_shape, **kwargs)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Warped:
        """The distribution broadcast to ``batch_shape``."""
        return Warped(self.base.expand(torch.Size(batch_shape)), self.warp)

    def __repr__(self) -> str:
        return f"Warped({self.base!r}, {type(self.warp).__name__})"


def unwarped(distribution: Any) -> Any:
    """The normal inside a `Warped`, or else the distribution itself."""
    return distribution.base if isinstance(distribution, Warped) else distribution


def warped_targets(warp: Warp, targets: Tensor, observed: Tensor | None, name: str) -> tuple[Tensor, Tensor]:
    """The warped targets and the warp's log slopes, which are NaN and zero where a target is not ``observed``."""
    targets = targets if targets.is_floating_point() else targets * 1.0
    if observed is not None:  # masking the result alone would leave NaN in the gradient
        targets = torch.where(observed, targets, warp.inverse(torch.zeros_like(targets)).detach())
    z, log_slopes = warp(targets), warp.log_slope(targets)
    outside = unwrapped(targets.isfinite() & ~z.isfinite())
    if not capturing() and read_flag(outside.any(), usually=False):
        found = unwrapped(targets.detach().expand_as(z))[outside]
        raise OutOfBoundsError(
            f"{name} must be {warp.domain} under {type(warp).__name__}, but {len(found)} of {outside.numel()} values "
            f"are not: the first is {found[0].item():g}.\nGive the warp a shift or wider bounds, or use SinhArcsinh."
        )
    return (z, log_slopes) if observed is None else (z.where(observed, torch.nan), log_slopes.where(observed, 0))
