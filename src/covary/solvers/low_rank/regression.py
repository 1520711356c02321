"""Bayesian linear regression in whitened form, to which every low-rank likelihood reduces.

For ``t = A w + e`` with standard normal w and e, let ``L L^T = I + A^T A``. The posterior mean of w is
``u = (L L^T)^-1 A^T t``, and

    log p(t) = -(|t - A u|^2 + |u|^2 + n log(2 pi)) / 2 - log |L|

That is a sum of squares, where the textbook form subtracts large numbers.
"""

import math
from typing import NamedTuple

from torch import Tensor

from covary import linalg
from covary._runtime.tensors import identity_like

_LOG_2PI = math.log(2 * math.pi)


class Regression(NamedTuple):
    """The solved regression."""

    factor: Tensor
    """L, ``[..., m, m]``."""
    weights: Tensor
    """u, ``[..., m, 1]``."""
    misfit: Tensor
    """``t - A u``, ``[..., n, 1]``."""

    def log_evidence(self, normalizer: Tensor | float = _LOG_2PI) -> Tensor:
        """``log p(t)``, ``[...]``. With the mean of ``log(2 pi d)`` as ``normalizer``, it is that of ``sqrt(d) t``."""
        quadratic = self.misfit.square().sum((-2, -1)) + self.weights.square().sum((-2, -1))
        half_logdet = self.factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return -0.5 * (quadratic + self.misfit.shape[-2] * normalizer) - half_logdet


def regress(features: Tensor, target: Tensor) -> Regression:
    """Solve it for ``A = features [..., n, m]`` and ``t = target [..., n, 1]``."""
    gram = features.mT @ features
    factor = linalg.cholesky(gram + identity_like(gram))
    # As rows, a batch of residuals meets an unbatched A in one product, without copies of it.
    weights = linalg.solve_factored(factor, (target.mT @ features).mT)
    return Regression(factor, weights, target - (weights.mT @ features.mT).mT)
