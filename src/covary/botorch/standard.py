"""The model of BoTorch's ``SingleTaskGP`` (Hvarfner et al. 2024), and a quick way to its mode."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.tensors import to_float64
from covary.constraints import GreaterThan
from covary.distributions import MultivariateNormal
from covary.errors import GPInputWarning, NotPSDError
from covary.kernels import RBFKernel
from covary.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from covary.means import ConstantMean
from covary.models import ExactGP
from covary.priors import LogNormalPrior
from covary.solvers.cholesky.small import evidence
from covary.training.coordinates import Coordinates
from covary.training.lbfgs import minimize

_NOISE_PRIOR = -4.0, 1.0
_WIDEST = 4


def _lengthscale_prior(features: int) -> tuple[float, float]:
    return math.sqrt(2) + math.log(features) / 2, math.sqrt(3)


def _from_its_mode(prior: LogNormalPrior, least: float) -> tuple[LogNormalPrior, GreaterThan]:
    return prior, GreaterThan(least, transform=None, initial_value=prior.mode)


class StandardGP(ExactGP):
    """For ``x [n, d]`` in the unit cube, standardised ``y [..., n]``, and perhaps known ``noise [..., n]``."""

    def __init__(self, x: Tensor, y: Tensor, noise: Tensor | None) -> None:
        batch, features, width = y.shape[:-1], x.shape[-1], (x.amax(0) - x.amin(0)).max().item()
        if width > _WIDEST:
            message = (
                f"The priors of StandardSurrogate expect inputs in the unit cube, but these span {width:.3g}. "
                "Pass input_transform=Normalize(d)."
            )
            warnings.warn(message, GPInputWarning, stacklevel=4)
        learned = GaussianLikelihood(*_from_its_mode(LogNormalPrior(*_NOISE_PRIOR), 1e-4), batch)
        super().__init__(x, y, learned if noise is None else FixedNoiseGaussianLikelihood(noise))
        prior, constraint = _from_its_mode(LogNormalPrior(*_lengthscale_prior(features)), 0.025)
        self.mean_module = ConstantMean(batch_shape=batch)
        self.covar_module = RBFKernel(
            ard_num_dims=features, batch_shape=batch, lengthscale_prior=prior, lengthscale_constraint=constraint
        )

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def approach_mode(self) -> None:
        """Search without autograd, whose bookkeeping is most of a small fit.

        This only gives `fit` its start, so `fit` has the last word on a model whose priors or parts were changed.
        """
        assert self.train_inputs is not None and self.train_targets is not None
        x, y, learned = self.train_inputs[0], self.train_targets, type(self.likelihood) is GaussianLikelihood
        space, widths = Coordinates(self), [y[..., 0].numel() * k for k in (*[1] * learned, 1, x.shape[-1])]
        usual = type(self.covar_module) is RBFKernel and [p.numel() for p in space.parameters] == widths
        if usual and len(x) <= sizes.MAX_SMALL_POINTS and x.device.type == "cpu":
            likelihood: Any = self.likelihood
            loss = _Loss(x, y, None if learned else likelihood.noise)
            if math.isfinite(minimize(loss, space.start, space.lower, space.upper, 1000, 1e-8).loss):
                space.move_to(loss.best[1])


class _Loss:
    """Minus the objective and its gradient, over each output's log noise (unless known), mean and log lengthscales."""

    def __init__(self, x: Tensor, y: Tensor, known: Tensor | None) -> None:
        self.x, self.y = to_float64(x.detach()).numpy(), to_float64(y.detach()).reshape(-1, len(x)).numpy()
        self.known = None if known is None else np.broadcast_to(to_float64(known.detach()).numpy(), self.y.shape)
        self.profile = RBFKernel()._covary_profile(x.shape[-1])
        outputs, (loc, scale) = len(self.y), _lengthscale_prior(x.shape[-1])
        widths = outputs * (known is None), outputs, outputs * x.shape[-1]
        self.cuts = np.cumsum(widths[:2])
        # Each prior as a parabola in its coordinate: a log-normal's peaks at loc - scale^2, and the mean has none.
        self.peak = np.repeat([_NOISE_PRIOR[0] - _NOISE_PRIOR[1] ** 2, 0.0, loc - scale**2], widths)
        self.sharpness = np.repeat([_NOISE_PRIOR[1] ** -2, 0.0, scale**-2], widths)
        self.best = math.inf, torch.from_numpy(self.peak)

    @torch.inference_mode()
    def __call__(self, point: Tensor) -> tuple[float, Tensor] | None:
        gap = point.numpy() - self.peak
        gradient = gap * self.sharpness
        value = (gap * gradient).sum() / 2
        log_noises, means, log_lengthscales = np.split(point.numpy(), self.cuts)
        by_noise, by_mean, by_lengthscale = np.split(gradient, self.cuts)
        for i, lengthscale in enumerate(np.exp(log_lengthscales).reshape(len(means), -1)):
            noise = math.exp(log_noises[i]) if self.known is None else self.known[i]
            try:
                found, by = evidence(self.profile, self.x, lengthscale, 1.0, noise, self.y[i] - means[i])
            except NotPSDError:
                return None
            value -= found
            by_noise[i : i + 1] -= (by.noise * noise).sum()
            by_mean[i] += by.residual.sum()
            by_lengthscale.reshape(len(means), -1)[i] -= by.lengthscale * lengthscale
        value = float(value) / len(self.x)
        if value < self.best[0]:
            self.best = value, point
        return (value, torch.from_numpy(gradient / len(self.x))) if math.isfinite(value) else None
