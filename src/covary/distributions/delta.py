"""A point mass."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import constraints, register_kl

from covary.distributions.base import Distribution
from covary.distributions.multivariate_normal import MultivariateNormal
from covary.errors import ShapeError


class Delta(Distribution):
    """A point mass: ``log_prob(x)`` is ``log_density`` at ``x == v``, and minus infinity elsewhere.

    Args:
        v: ``[*batch, *event]``, the mean and every sample.
        log_density: A number, or ``[*batch]``.
        event_dim: How many of the last dimensions of ``v`` make up one event.
        validate_args: Whether torch validates the arguments.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"v": constraints.real, "log_density": constraints.real}
    has_rsample = True

    def __init__(
        self, v: Tensor, log_density: Tensor | float = 0.0, event_dim: int = 0, validate_args: bool | None = None
    ) -> None:
        if not 0 <= event_dim <= v.dim():
            raise ShapeError(f"event_dim must be between 0 and the {v.dim()} dimension(s) of v, not {event_dim}.")
        batch, event = v.shape[: v.dim() - event_dim], v.shape[v.dim() - event_dim :]
        if not isinstance(log_density, Tensor):
            log_density = v.new_full(batch, log_density)
        elif log_density.shape != batch:
            raise ShapeError(f"log_density must have the batch shape {tuple(batch)}, not {tuple(log_density.shape)}.")
        self.v, self.log_density = v, log_density
        super().__init__(batch, event, validate_args=bool(validate_args))

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, len(self.event_shape))

    @property
    def mean(self) -> Tensor:
        return self.v

    @property
    def variance(self) -> Tensor:
        return torch.zeros_like(self.v)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Delta":
        batch = tuple(batch_shape)
        return Delta(self.v.expand((*batch, *self.event_shape)), self.log_density.expand(batch), len(self.event_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.v.expand((*sample_shape, *self.v.shape))

    def log_prob(self, x: Tensor) -> Tensor:
        hit = x == self.v
        for _ in self.event_shape:
            hit = hit.all(-1)
        return torch.where(hit, self.log_density, -torch.inf)


@register_kl(Delta, MultivariateNormal)
def _point_against_normal(point: Delta, normal: MultivariateNormal) -> Tensor:
    # The divergence is infinite. Without the constant that makes it so, maximising an ELBO is MAP estimation.
    return -normal.log_prob(point.v)
