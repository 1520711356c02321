"""What a layer returns, and how values are drawn from it: at random, or from fixed base samples in a graph."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Self

from torch import Tensor

from covary._runtime.capture import static_shape
from covary.covariance import Covariance
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.likelihoods.draws import base_samples

# How many columns of the base samples this pass has used, so that no two layers share one. None draws at random.
_used: ContextVar[int | None] = ContextVar("covary.base_samples", default=None)


@contextmanager
def fixed_draws() -> Iterator[None]:
    """Make one pass through the layers draw the same values as every other, whatever the points."""
    if _used.get() is not None:  # a deep GP inside another
        yield
        return
    token = _used.set(0)
    try:
        yield
    finally:
        _used.reset(token)


def marginal_draws(output: MultivariateNormal, sample_shape: Sequence[int] = ()) -> Tensor:
    """``[*sample_shape, S, ..., n]`` or ``[..., n, t]``, with each entry drawn from its own marginal."""
    mean, used = output.mean, _used.get()
    if used is None:
        return mean + output.stddev * mean.new_empty((*sample_shape, *mean.shape)).normal_()
    # Points share the base samples, so that a graph takes any number of them.
    leading, width = (*sample_shape, static_shape(mean)[0]), output.outputs_per_point
    draws = base_samples(math.prod(leading), [used + width], mean)[:, used:]
    _used.set(used + width)
    return mean + output.stddev * draws.reshape(*leading, *[1] * (mean.dim() - 2), width)


class LayerNormal(MultivariateNormal):
    """A layer's one output. A model that samples it by hand, as a skip connection does, follows `fixed_draws` too."""

    def rsample(self, sample_shape: Sequence[int] = (), base_samples: Tensor | None = None) -> Tensor:
        if base_samples is None and _used.get() is not None:
            return marginal_draws(self, sample_shape)
        return super().rsample(sample_shape, base_samples)


class LayerMultitaskNormal(LayerNormal, MultitaskMultivariateNormal):
    """A layer's several outputs, which do not covary."""

    def in_other_layout(self) -> Self:
        if not self._interleaved:
            return super().in_other_layout()
        # Reordering the covariance copies its features t times, and the next layer reads only the moments.
        other = object.__new__(type(self))
        vars(other).update(vars(self), loc=self.mean.transpose(-1, -2).flatten(-2), _interleaved=False)
        other._covary_interleaved = self
        del other.lazy_covariance
        return other

    @cached_property
    def lazy_covariance(self) -> Covariance:  # type: ignore[override]
        return MultitaskMultivariateNormal.in_other_layout(self.as_interleaved()).lazy_covariance
