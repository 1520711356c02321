"""Predictions that need float64, for a model on a device without it. They are kept and computed on the CPU."""

import torch
from torch import Tensor

from covary._runtime.tensors import cast_like, float64_device, has_float64
from covary.covariance import Covariance
from covary.covariance.downcast import Downcast
from covary.solvers.protocol import Conditional, Solver


def condition_on_host(solver: Solver, covariance: Covariance, residual: Tensor) -> Conditional:
    """``solver.condition``, on the nearest device that has float64, for predictions on the residual's."""
    host = float64_device(residual.device)
    if host == residual.device:
        return solver.condition(covariance, residual)
    return place_conditional(solver.condition(covariance.to(host), residual.to(host)), residual.device)


def place_conditional(conditional: Conditional, device: torch.device) -> Conditional:
    """A conditional from ``float64_device(device)``, for predictions on ``device``. It is never rounded to fit."""
    if has_float64(device):
        return conditional
    is_wide = any(buffer.dtype == torch.float64 for buffer in conditional.buffers())
    return OnHost(conditional) if is_wide else conditional.to(device)


class OnHost(Conditional):
    """Brings the test points' covariances to the ``inner`` conditional's buffers, and its results back."""

    def __init__(self, inner: Conditional) -> None:
        super().__init__()
        self.inner, self.needs_float64, self.traits = inner, inner.needs_float64, inner.traits

    @property
    def host(self) -> torch.device:
        return next(self.inner.buffers()).device

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        if prior.device == self.host:  # a frozen predictor has been moved as a whole
            return self.inner.predict(prior, cross)
        shift, covariance = self.inner.predict(prior.to(self.host), cross.to(self.host))
        like = prior.zero_scalar()
        return cast_like(shift, like), Downcast(covariance, like)

    def with_observations(self, covariance: Covariance, residual: Tensor) -> Conditional | None:
        extended = self.inner.with_observations(covariance.to(self.host), residual.to(self.host))
        return None if extended is None else place_conditional(extended, residual.device)

    def for_mean(self) -> Conditional:
        return OnHost(self.inner.for_mean())

    def for_paired(self, prior: Covariance) -> Conditional:
        return place_conditional(self.inner.for_paired(prior.to(self.host)), prior.device)
