"""The model of BoTorch's ``SingleTaskGP`` (Hvarfner et al. 2024)."""

import math
import warnings

from torch import Tensor

from covary.constraints import GreaterThan
from covary.distributions import MultivariateNormal
from covary.errors import GPInputWarning
from covary.kernels import RBFKernel
from covary.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from covary.means import ConstantMean
from covary.models import ExactGP
from covary.priors import LogNormalPrior

_NOISE_PRIOR = -4.0, 1.0
_MAX_INPUT_RANGE = 4


def _lengthscale_prior(features: int) -> tuple[float, float]:
    return math.sqrt(2) + math.log(features) / 2, math.sqrt(3)


def _from_its_mode(prior: LogNormalPrior, least: float) -> tuple[LogNormalPrior, GreaterThan]:
    return prior, GreaterThan(least, transform=None, initial_value=prior.mode)


class StandardGP(ExactGP):
    """For ``x [n, d]`` in the unit cube, standardized ``y [..., n]``, and perhaps known ``noise [..., n]``."""

    def __init__(self, x: Tensor, y: Tensor, noise: Tensor | None) -> None:
        batch, features, width = y.shape[:-1], x.shape[-1], (x.amax(0) - x.amin(0)).max().item()
        if width > _MAX_INPUT_RANGE:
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
