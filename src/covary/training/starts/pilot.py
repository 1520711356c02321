"""A small dense GP that shares a model's hyperparameters, on which starts can be compared cheaply."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from covary import settings
from covary.distributions import MultivariateNormal
from covary.kernels import InducingPointKernel
from covary.kernels.trace_term import TERM_NAME
from covary.likelihoods import (
    FixedNoiseGaussianLikelihood,
    FixedNoiseMultitaskGaussianLikelihood,
    GaussianLikelihood,
    _GaussianLikelihoodBase,
    _MultitaskGaussianLikelihoodBase,
)
from covary.likelihoods.gaussian import warp_of
from covary.likelihoods.heteroskedastic import SmoothNoise
from covary.likelihoods.noise_models import FixedGaussianNoise, HomoskedasticNoise
from covary.mlls import ExactMarginalLogLikelihood
from covary.models import ExactGP
from covary.solvers import Cholesky
from covary.training.jitter import has_default_jitter
from covary.variational import LMCVariationalStrategy
from covary.variational.fitting import distribution_of
from covary.variational.strategy import strategies_of


class _Pilot(ExactGP):
    def __init__(self, source: torch.nn.Module, inputs: tuple[Tensor, ...], targets: Tensor, likelihood: Any) -> None:
        super().__init__(inputs, targets, likelihood, Cholesky())
        self.source = source

    def forward(self, *inputs: Tensor) -> MultivariateNormal:
        return self.source(*inputs)


@contextmanager
def pilot_of(source: Any, inputs: tuple[Tensor, ...], targets: Tensor, known_noise: Tensor | None) -> Iterator[Any]:
    """The evidence of some rows under a model's exact prior. In the block, its approximation's parameters are frozen.

    Args:
        source: A module whose call gives the prior, with a ``likelihood`` that adds noise.
        inputs, targets: The rows.
        known_noise: Their variances, if the likelihood holds one for each row.
    """
    likelihood = source.likelihood
    unused = [p for s in strategies_of(source) for p in (s.inducing_points, *distribution_of(s).parameters())]
    unused += _warp_parameters(likelihood)
    if not isinstance(likelihood, _GaussianLikelihoodBase):  # normal noise stands in for any with heavier tails
        unused += [p for p in likelihood.parameters() if p is not likelihood.raw_noise]
        heavy, likelihood = likelihood, GaussianLikelihood()
        likelihood.noise_covar = _constant_noise(heavy)
    elif known_noise is not None:
        has_tasks = isinstance(likelihood, _MultitaskGaussianLikelihoodBase)
        kind = FixedNoiseMultitaskGaussianLikelihood if has_tasks else FixedNoiseGaussianLikelihood
        likelihood = kind(known_noise, warp=warp_of(likelihood))
        likelihood.second_noise_covar = getattr(source.likelihood, "second_noise_covar", None)
    with ExitStack() as undo, settings.debug(False):  # these are not the training inputs
        for owner in {likelihood, source.likelihood}:
            for name, noise in list(owner.named_children()):
                if isinstance(noise, SmoothNoise):
                    undo.callback(setattr, owner, name, noise)
                    setattr(owner, name, _constant_noise(noise))
        for kernel in source.modules():
            if isinstance(kernel, InducingPointKernel):
                unused.append(kernel.inducing_points)
                undo.callback(vars(kernel).update, _covary_approximates=True, training=kernel.training)
                vars(kernel).update(_covary_approximates=False, training=False)  # or it would add a trace term
                kernel.update_added_loss_term(TERM_NAME, None)
        for mixer in source.modules():
            if isinstance(mixer, LMCVariationalStrategy) and has_default_jitter(mixer):
                undo.callback(setattr, mixer, "jitter_val", None)
                mixer.jitter_val = 0.0  # it is not yet scaled to the targets, and would swamp small ones
        for parameter in unused:
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        yield ExactMarginalLogLikelihood(likelihood, _Pilot(source, inputs, targets, likelihood))


def slows_a_race(likelihood: Any) -> bool:
    """Whether it learns a warp or varying noise, which only the general objective takes. A pilot does without."""
    return bool(_warp_parameters(likelihood)) or any(isinstance(part, SmoothNoise) for part in likelihood.modules())


def _warp_parameters(likelihood: Any) -> list[Tensor]:
    warp = warp_of(likelihood)
    return [] if warp is None else [parameter for parameter in warp.parameters() if parameter.requires_grad]


def _constant_noise(source: Any) -> HomoskedasticNoise:
    """Constant noise that shares the ``noise`` of another module."""
    noise = HomoskedasticNoise(batch_shape=source.raw_noise.shape[:-1])
    noise.register_parameter("raw_noise", source.raw_noise)
    noise.raw_noise_constraint = source.raw_noise_constraint
    return noise


def known_noise_of(likelihood: Any) -> Tensor | None:
    """The variances ``[..., n]`` that a likelihood holds for the training rows, if any."""
    noise_model = getattr(likelihood, "noise_covar", None)
    return noise_model.noise if isinstance(noise_model, FixedGaussianNoise) else None
