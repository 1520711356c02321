"""Bayesian linear regression in whitened form, to which every low-rank likelihood reduces.

For ``t = A w + e`` with standard normal w and e, let ``L L^T = I + A^T A``. The posterior mean of w is
``u = (L L^T)^-1 A^T t``, and

    log p(t) = -(|t - A u|^2 + |u|^2 + n log(2 pi)) / 2 - log |L|

That is a sum of squares, where the textbook form subtracts large numbers. Rows that are held elsewhere enter through
their `Sums` alone, so the rows can be divided among processes.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from covary import linalg
from covary._runtime.tensors import identity_like

_LOG_2PI = math.log(2 * math.pi)


class Sums(NamedTuple):
    """All that the posterior of w needs from some rows."""

    gram: Tensor
    """``A^T A``, ``[..., m, m]``."""
    projected: Tensor
    """``A^T t``, ``[..., m, 1]``."""

    @classmethod
    def of(cls, features: Tensor, target: Tensor) -> "Sums":
        # As rows, a batch of residuals meets an unbatched A in one product, without copies of it.
        return cls(features.mT @ features, (target.mT @ features).mT)


OtherRows = Callable[[Sums], Sums]
"""From the sums over the rows at hand to those over all the other rows, which are constants."""


class Regression(NamedTuple):
    """The solved regression."""

    factor: Tensor
    """L, ``[..., m, m]``."""
    weights: Tensor
    """u, ``[..., m, 1]``."""
    misfit: Tensor
    """``t - A u``, ``[..., n, 1]``."""

    def log_evidence(self, normalizer: Tensor | float = _LOG_2PI, shards: int = 1) -> Tensor:
        """``log p(t)``, ``[...]``. With the mean of ``log(2 pi d)`` as ``normalizer``, it is that of ``sqrt(d) t``.

        For one of several ``shards`` it is that shard's part: the parts' values add up, and so do their gradients.
        """
        quadratic = self.misfit.square().sum((-2, -1)) + self.weights.square().sum((-2, -1))
        half_logdet = self.factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        value = -0.5 * (quadratic + self.misfit.shape[-2] * normalizer) - half_logdet
        if shards == 1:
            return value
        return value + (1 - 1 / shards) * (0.5 * self.weights.square().sum((-2, -1)) + half_logdet).detach()


def solve_weights(own: Sums, others: OtherRows | None) -> tuple[Tensor, Tensor]:
    """L and u."""
    gram, projected = own if others is None else (a + b.to(a) for a, b in zip(own, others(own), strict=True))
    factor = linalg.cholesky(gram + identity_like(gram))
    weights = linalg.solve_factored(factor, projected)
    # u minimizes the squares of all the rows, so the shards' gradients through it would cancel.
    return factor, weights if others is None else weights.detach()


def regress(features: Tensor, target: Tensor, others: OtherRows | None = None) -> Regression:
    """Solve it for ``A = features [..., n, m]`` and ``t = target [..., n, 1]``, and any ``others``."""
    factor, weights = solve_weights(Sums.of(features, target), others)
    return Regression(factor, weights, target - (weights.mT @ features.mT).mT)
