"""The density of a `SaasGP` in closed form. At its sizes, autograd costs ten times the arithmetic."""

import math
from typing import Any

import numpy as np
import torch

from covary.errors import NotPSDError
from covary.kernels import MaternKernel
from covary.likelihoods import GaussianLikelihood
from covary.models.saas import LEAST_NOISE, NOISE_PRIOR, OUTPUTSCALE_PRIOR, TAU2_SCALE, SaasGP
from covary.sampling.density import Density, LogDensity
from covary.solvers.cholesky.small import evidence


def quickest(density: Density) -> LogDensity:
    """The closed form, if the model is a `SaasGP` that nobody has changed. It differs by a constant."""
    model = density.model
    if not isinstance(model, SaasGP) or density.targets.dim() != 1:
        return density
    closed = _ClosedForm(model)
    # A further prior may be flat wherever the probes fall.
    if closed.size != len(density.start) or len(density.beliefs) != len(density.axes):
        return density
    # Priors, bounds and forward can all be replaced, and each would show in the gradient.
    probes = density.start + np.random.default_rng(0).uniform(-1, 1, (2, closed.size))
    tolerance = 1e-6 if density.axes[0].parameter.dtype == torch.float64 else 1e-3
    try:
        return (
            closed if all(np.allclose(closed(z)[1], density(z)[1], tolerance, tolerance) for z in probes) else density
        )
    except NotPSDError:
        return density


class _ClosedForm:
    """Over log noise above its floor (unless known), mean, log outputscale, log tau2 and each log rho."""

    def __init__(self, model: Any) -> None:
        x, y = (t.detach().cpu().double() for t in (model.train_inputs[0], model.train_targets))
        seen = ~y.isnan()
        self.x, self.y, self.profile = x[seen].numpy(), y[seen].numpy(), MaternKernel(2.5)._covary_profile(x.shape[-1])
        self.learns_noise = isinstance(model.likelihood, GaussianLikelihood)
        self.known = None if self.learns_noise else model.likelihood.noise.detach().cpu().double()[seen].numpy()
        self.size = self.learns_noise + 3 + x.shape[-1]

    @torch.inference_mode()
    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        if np.abs(position).max() > 300:
            raise NotPSDError("The covariance would overflow.")
        first = int(self.learns_noise)
        mean, log_scale, log_tau2 = position[first : first + 3].tolist()
        scale, excess = math.exp(log_scale), math.exp(position[0])
        lengthscale = np.exp((position[first + 3 :] + log_tau2) / -2)
        noise = LEAST_NOISE + excess if self.known is None else self.known
        value, by = evidence(self.profile, self.x, lengthscale, scale, noise, self.y - mean)
        by_rho = by.lengthscale * lengthscale / -2

        gaps = position[first + 2 :].copy()  # log tau2 and log rho, from the centres of their priors
        gaps[0] -= math.log(TAU2_SCALE)
        (shape, rate), gradient = OUTPUTSCALE_PRIOR, np.empty(self.size)
        value += shape * log_scale - rate * scale - mean**2 / 2 - np.logaddexp(gaps, -gaps).sum()
        gradient[first] = -by.residual.sum() - mean
        gradient[first + 1] = scale * by.scale + shape - rate * scale
        gradient[first + 2], gradient[first + 3 :] = by_rho.sum(), by_rho
        gradient[first + 2 :] -= np.tanh(gaps)
        if self.learns_noise:
            shape, rate = NOISE_PRIOR
            value += shape * position[0] - rate * excess
            gradient[0] = excess * by.noise.sum() + shape - rate * excess
        return value, gradient
