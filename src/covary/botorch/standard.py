"""The model of BoTorch's ``SingleTaskGP`` (Hvarfner et al. 2024), and a quick way to its mode."""

import math
from typing import Any

import torch
from torch import Tensor

from covary._tensors import widened
from covary.constraints import GreaterThan
from covary.distributions import MultivariateNormal
from covary.kernels import RBFKernel
from covary.kernels.elementary import decay_limit
from covary.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from covary.means import ConstantMean
from covary.models import ExactGP
from covary.priors import LogNormalPrior
from covary.training.coordinates import Coordinates
from covary.training.lbfgs import minimise, no_history

_NOISE_PRIOR = -4.0, 1.0
_MOST_POINTS = 600  # beyond that, `fit` is as quick


def _lengthscale_prior(features: int) -> tuple[float, float]:
    return math.sqrt(2) + math.log(features) / 2, math.sqrt(3)


def _from_its_mode(prior: LogNormalPrior, least: float) -> tuple[LogNormalPrior, GreaterThan]:
    return prior, GreaterThan(least, transform=None, initial_value=prior.mode)


class StandardGP(ExactGP):
    """For ``x [n, d]`` in the unit cube, standardised ``y [..., n]``, and perhaps known ``noise [..., n]``."""

    def __init__(self, x: Tensor, y: Tensor, noise: Tensor | None) -> None:
        batch, features = y.shape[:-1], x.shape[-1]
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
        space, sizes = Coordinates(self, {}), [y[..., 0].numel() * k for k in (*[1] * learned, 1, x.shape[-1])]
        usual = type(self.covar_module) is RBFKernel and [p.numel() for p in space.parameters] == sizes
        if usual and len(x) <= _MOST_POINTS and x.device.type == "cpu":
            likelihood: Any = self.likelihood
            loss = _Loss(x, y, None if learned else likelihood.noise)
            if math.isfinite(minimise(loss, space.start, space.lower, space.upper, 1000, 1e-8, no_history()).loss):
                space.move_to(loss.best[1])


class _Loss:
    """Minus the objective and its gradient, over each output's log noise (unless known), mean and log lengthscales."""

    def __init__(self, x: Tensor, y: Tensor, known: Tensor | None) -> None:
        x, self.y = widened(x.detach()), widened(y.detach()).reshape(-1, len(x), 1)
        self.x, self.known = x - x.mean(0), None if known is None else widened(known.detach())
        outputs, (loc, scale) = len(self.y), _lengthscale_prior(x.shape[-1])
        self.sizes = [outputs * (known is None), outputs, outputs * x.shape[-1]]
        # Each prior as a parabola in its coordinate: a log-normal's peaks at loc - scale^2, and the mean has none.
        peaks = _NOISE_PRIOR[0] - _NOISE_PRIOR[1] ** 2, 0.0, loc - scale**2
        self.peak, self.sharpness = (
            torch.cat([x.new_full((size,), value) for size, value in zip(self.sizes, values, strict=True)])
            for values in (peaks, (_NOISE_PRIOR[1] ** -2, 0.0, scale**-2))
        )
        self.best = math.inf, self.peak

    def __call__(self, point: Tensor) -> tuple[float, Tensor] | None:
        with torch.inference_mode():
            log_noise, mean, log_lengthscale = point.split(self.sizes)
            a, noise = self.x / log_lengthscale.exp().view(len(mean), 1, -1), log_noise.exp()
            half = (a * a).sum(-1, keepdim=True) / -2
            kernel = torch.baddbmm(half, a, a.mT).add_(half.mT).clamp_min_(-decay_limit(a)).exp_()
            kernel.diagonal(dim1=-2, dim2=-1).fill_(1).add_(noise.unsqueeze(-1) if self.known is None else self.known)
            factor, failed = torch.linalg.cholesky_ex(kernel)
            residual, half_logdet = self.y - mean.view(-1, 1, 1), factor.diagonal(dim1=-2, dim2=-1).log().sum()
            if failed.any():
                return None
            inverse = torch.cholesky_inverse(factor).mT  # symmetric, and now laid out as the kernel is
            alpha = inverse @ residual
            doubled = inverse.addcmul_(alpha, alpha.mT, value=-1)  # the gradient is sum(doubled * dK) / 2
            by_noise = doubled.diagonal(dim1=-2, dim2=-1).sum(-1)[: len(noise)] * noise / 2
            pull = doubled.mul_(kernel)  # its diagonal cancels below
            by_lengthscale = (a * (a * pull.sum(-1, keepdim=True) - pull @ a)).sum(-2)
            gap = point - self.peak
            by_prior = gap * self.sharpness
            value = (half_logdet + ((alpha * residual).sum() + gap @ by_prior) / 2).item() / len(self.x)
            gradient = torch.cat([by_noise, -alpha.sum((-2, -1)), by_lengthscale.flatten()]).add_(by_prior)
        if value < self.best[0]:
            self.best = value, point
        return (value, gradient / len(self.x)) if math.isfinite(value) else None
