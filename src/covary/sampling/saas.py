"""The density of a `SaasGP` in closed form. At its sizes, autograd costs ten times the arithmetic."""

import math
from typing import Any

import numpy as np
import torch

from covary.covariance.distance import vanishing
from covary.errors import NotPSDError
from covary.kernels.stationary import _matern_slope
from covary.likelihoods import GaussianLikelihood
from covary.models.saas import LEAST_NOISE, NOISE_PRIOR, OUTPUTSCALE_PRIOR, TAU2_SCALE, SaasGP
from covary.sampling.density import Density, LogDensity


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
        self.x, self.y = x[seen] - x[seen].mean(0), y[seen].unsqueeze(-1)
        self.squares = self.x.square()
        self.learns_noise = isinstance(model.likelihood, GaussianLikelihood)
        self.known = None if self.learns_noise else model.likelihood.noise.detach().cpu().double()[seen]
        self.size = self.learns_noise + 3 + x.shape[-1]

    @torch.inference_mode()
    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        if np.abs(position).max() > 300:
            raise NotPSDError("The covariance would overflow.")
        first = int(self.learns_noise)
        mean, log_scale, log_tau2 = position[first : first + 3].tolist()
        scale, excess, weights = math.exp(log_scale), math.exp(position[0]), np.exp(position[first + 3 :] + log_tau2)

        w = torch.from_numpy(weights)
        norms = self.squares @ w
        r2 = torch.addmm(norms, self.x * w, self.x.T, alpha=-2).add_(norms.unsqueeze(-1)).fill_diagonal_(0)
        profile, slope, factor = _matern_slope(2.5, r2)
        matrix = profile * scale
        matrix.diagonal().add_(LEAST_NOISE + excess if self.known is None else self.known)
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            raise NotPSDError("The covariance is not positive definite.")
        residual, inverse = self.y - mean, torch.cholesky_inverse(lower)
        alpha = inverse @ residual
        doubled = inverse.addmm_(alpha, alpha.T, beta=-1)  # the gradient is sum(doubled * dK) / 2
        pull = vanishing(slope).mul_(doubled)
        by_weight = pull.sum(0) @ self.squares - (pull @ self.x).mul_(self.x).sum(0)
        by_rho = by_weight.numpy() * weights * (scale * factor)
        a, w2 = alpha.numpy(), doubled.numpy()
        value = -0.5 * float((a * residual.numpy()).sum()) - np.log(lower.numpy().diagonal()).sum()

        gaps = position[first + 2 :].copy()  # log tau2 and log rho, from the centres of their priors
        gaps[0] -= math.log(TAU2_SCALE)
        (shape, rate), gradient = OUTPUTSCALE_PRIOR, np.empty(self.size)
        value += shape * log_scale - rate * scale - mean**2 / 2 - np.logaddexp(gaps, -gaps).sum()
        gradient[first] = a.sum() - mean
        gradient[first + 1] = scale * (w2 * profile.numpy()).sum() / 2 + shape - rate * scale
        gradient[first + 2], gradient[first + 3 :] = by_rho.sum(), by_rho
        gradient[first + 2 :] -= np.tanh(gaps)
        if self.learns_noise:
            shape, rate = NOISE_PRIOR
            value += shape * position[0] - rate * excess
            gradient[0] = excess * w2.trace() / 2 + shape - rate * excess
        return value, gradient
