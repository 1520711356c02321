"""A GP for many inputs of which few matter (Eriksson and Jankowiak 2021)."""

import math
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary._runtime.tensors import as_points, as_tensor
from covary.constraints import GreaterThan, Positive
from covary.distributions import MultivariateNormal
from covary.errors import GPInputWarning, ShapeError
from covary.kernels import MaternKernel, ScaleKernel
from covary.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from covary.means import ConstantMean
from covary.models.base import checked_inputs
from covary.models.exact_gp import ExactGP
from covary.priors import GammaPrior, NormalPrior, Prior
from covary.priors.prior import store_parameters

LEAST_NOISE = 1e-4
NOISE_PRIOR, OUTPUTSCALE_PRIOR, TAU2_SCALE = (0.9, 10.0), (2.0, 0.15), 0.1


class _LogOfHalfCauchy(Prior):
    """The distribution of ``log(v)`` for ``v ~ HalfCauchy(scale)``.

    In v itself the density is flat at zero, so its mode would shrink nothing. In the logarithm it does.
    """

    arg_constraints: Any = {}  # noqa: RUF012
    support = torch.distributions.constraints.real
    has_rsample = True
    scale: Tensor

    def __init__(self, scale: float) -> None:
        store_parameters(self, None, scale=scale)

    def log_prob(self, x: Tensor) -> Tensor:
        gap = x - self.scale.log()
        return math.log(2 / math.pi) - torch.logaddexp(gap, -gap)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return torch.distributions.HalfCauchy(self.scale).rsample(sample_shape).log()


class _SaasKernel(MaternKernel):
    """Matérn-5/2 with ``lengthscale_i = (tau2 rho_i)^-1/2``."""

    has_lengthscale = False  # no raw_lengthscale: it is computed from tau2 and rho
    is_stationary = True
    log_tau2: Tensor
    log_rho: Tensor

    def __init__(self, dimensions: int) -> None:
        super().__init__(ard_num_dims=dimensions)
        self.register_default_parameter("log_tau2", torch.full((1, 1), math.log(TAU2_SCALE)))
        self.register_default_parameter("log_rho", torch.zeros(1, dimensions))
        self.register_prior("tau2_prior", _LogOfHalfCauchy(TAU2_SCALE), "log_tau2")
        self.register_prior("rho_prior", _LogOfHalfCauchy(1.0), "log_rho")

    @property
    def lengthscale(self) -> Tensor:
        return torch.exp(-0.5 * (self.log_tau2 + self.log_rho))

    @lengthscale.setter
    def lengthscale(self, value: Tensor | float) -> None:
        self.initialize(log_rho=-2 * as_tensor(value).to(self.log_rho).log() - self.log_tau2)


class SaasGP(ExactGP):
    """An exact GP whose priors switch off all inputs but those that the data insists on.

    The kernel is Matérn-5/2 with ``lengthscale_i = (tau2 rho_i)^-1/2``, ``tau2 ~ HalfCauchy(0.1)`` and
    ``rho_i ~ HalfCauchy(1)``. The outputscale is ``Gamma(2, 0.15)``, the mean ``N(0, 1)``, and the noise
    ``1e-4 + Gamma(0.9, 10)``. `sample_hyperparameters` draws from the posterior, and `fit` finds its mode.

    Args:
        x: ``[n, d]``, scaled to the unit cube.
        y: ``[n]`` or ``[n, 1]``, standardized.
        noise: The known variance of each observation, or one for all. By default it is learned.
    """

    def __init__(self, x: Tensor, y: Tensor, noise: Tensor | float | None = None) -> None:
        x = as_points(x)
        if not isinstance(y, Tensor) or x.dim() != 2 or y.shape not in ((len(x),), (len(x), 1)):
            raise ShapeError(
                f"SaasGP takes tensors x [n, d] and y [n], not {tuple(x.shape)} and {tuple(getattr(y, 'shape', ()))}.\n"
                "For several outcomes, put one for each in an IndependentModelList."
            )
        y, like = y.reshape(-1), x.new_empty((), dtype=torch.result_type(x, y * 1.0))
        _warn_if_unscaled(checked_inputs([x], "x")[0], y)
        super().__init__(x, y, _likelihood(noise, like.expand(len(y))))
        self.mean_module = ConstantMean(constant_prior=NormalPrior(0.0, 1.0))
        self.covar_module = ScaleKernel(
            _SaasKernel(x.shape[-1]), GammaPrior(*OUTPUTSCALE_PRIOR), Positive(torch.exp, torch.log)
        )
        self.to(like)
        _restore_constants(self)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    @property
    def median_lengthscale(self) -> Tensor:
        """``[d]``, over the draws if there are any. The inputs with the shortest matter most."""
        lengthscale = self.covar_module.base_kernel.lengthscale.detach()
        return lengthscale.reshape(-1, lengthscale.shape[-1]).median(0).values


def _likelihood(noise: Tensor | float | None, like: Tensor) -> GaussianLikelihood | FixedNoiseGaussianLikelihood:
    if noise is None:
        above_floor = GammaPrior(*NOISE_PRIOR, transform=partial(torch.sub, other=LEAST_NOISE))
        return GaussianLikelihood(above_floor, GreaterThan(LEAST_NOISE, torch.exp, torch.log))
    known = torch.as_tensor(noise, dtype=like.dtype, device=like.device).reshape(-1)
    if len(known) not in (1, len(like)):
        raise ShapeError(f"There are {len(like)} observations, but {len(known)} noise variances.")
    return FixedNoiseGaussianLikelihood(known.expand_as(like).clone())


def _warn_if_unscaled(x: Tensor, y: Tensor) -> None:
    y = y[y.isfinite()].detach().cpu().double()
    if len(y) < 2:
        return
    width, level, deviation = (x.amax(0) - x.amin(0)).max().item(), y.mean().item(), y.std().item()
    if width > 4 or abs(level) > 3 or deviation > 10 or 0 < deviation < 0.05:
        message = (
            "The priors of SaasGP expect x in the unit cube, and y with mean 0 and standard deviation 1. "
            f"Here x spans {width:.3g}, and y has mean {level:.3g} and standard deviation {deviation:.3g}. Scale them."
        )
        warnings.warn(message, GPInputWarning, stacklevel=3)


def _restore_constants(model: SaasGP) -> None:
    """Set the priors' constants again: under a float32 default they were rounded before the cast to float64."""
    kernel: Any = model.covar_module
    kernel.outputscale_prior.rate, kernel.base_kernel.tau2_prior.scale = OUTPUTSCALE_PRIOR[1], TAU2_SCALE
    if isinstance(model.likelihood, GaussianLikelihood):
        model.likelihood.noise_covar.noise_prior.concentration = NOISE_PRIOR[0]
        model.likelihood.noise_covar.raw_noise_constraint.lower_bound.fill_(LEAST_NOISE)
