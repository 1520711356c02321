"""The form that most exact posteriors take.

With ``alpha = K^-1 r``, any W with ``W W^T = K^-1``, and the covariance k between a test point and the observations:

    mean shift = k alpha
    variance   = prior - |k W|^2

Solvers differ only in how they store W and multiply by it.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from covary._runtime.capture import unwrapped
from covary._runtime.tensors import cast
from covary.covariance import Covariance, Reduced
from covary.solvers.conditionals.buffers import buffer_list, register_buffer_list, widen_to_match, with_only_buffers
from covary.solvers.protocol import Conditional


class Whitener(NamedTuple):
    """W, as its stored ``factors`` and the covariance ``node`` whose ``whiten(k, *factors)`` computes ``k W``."""

    node: type[Reduced]
    factors: Sequence[Tensor]


class FactoredConditional(Conditional):
    """A posterior from ``alpha [..., n, 1]`` and a `Whitener`."""

    alpha: Tensor

    def __init__(self, alpha: Tensor, whitener: Whitener, needs_float64: bool) -> None:
        super().__init__()
        self.node, self.needs_float64 = whitener.node, needs_float64
        self.register_buffer("alpha", alpha)
        register_buffer_list(self, "factor", whitener.factors)

    @property
    def factors(self) -> list[Tensor]:
        """The whitener's tensors. After `for_mean` there are none."""
        return buffer_list(self, "factor")

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        dtype = cross.dtype
        prior, cross = self._operands(prior, cross)
        shift, factors = self._mean_shift(cross), self.factors
        dtype = dtype if self.needs_float64 else shift.dtype
        return cast(shift, dtype), self.node(prior, cross, None, factors, dtype) if factors else prior

    def for_mean(self) -> Self:
        return with_only_buffers(self, ["alpha"])

    def _operands(self, prior: Covariance, cross: Covariance) -> tuple[Covariance, Covariance]:
        """The two covariances, in the form in which the mean and the variance both use them."""
        return widen_to_match(self.alpha, prior, cross)

    def _mean_shift(self, cross: Covariance) -> Tensor:
        return cross.matmul(self.alpha).squeeze(-1)


def posterior_needs_float64(signal: Tensor, noise: Tensor, alpha: Tensor, column: Tensor) -> bool:
    """Whether float32 rounding would move a mean by about 0.1% of the targets, or a variance by 1% of the noise.

    The latent variance falls as ``noise / n``, so from 300 points on the bound on the variance tightens. Smooth data
    fits best with a huge amplitude and little noise, and then a prediction is all cancellation.

    Args:
        signal: The largest prior variance, ``[...]``.
        noise: The smallest noise variance or squared pivot, ``[...]``.
        alpha: ``K^-1 column``.
        column: The residual, ``[..., n, k]``.
    """
    rounding = torch.finfo(torch.float32).eps * signal
    in_mean = rounding * alpha.norm(dim=(-2, -1)) > 1e-4 * column.std((-2, -1), correction=0)
    in_variance = rounding > min(1e-3, 0.3 / max(alpha.shape[-2], 1)) * noise
    return bool(unwrapped((in_mean & (alpha.shape[-2] > 1)) | in_variance).any())
