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
from covary.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, _GaussianLikelihoodBase
from covary.likelihoods.gaussian import warp_of
from covary.likelihoods.noise_models import FixedGaussianNoise
from covary.mlls import ExactMarginalLogLikelihood
from covary.models import ExactGP
from covary.solvers import Cholesky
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
    unused += held_by_pilot(likelihood)
    if not isinstance(likelihood, _GaussianLikelihoodBase):  # normal noise stands in for any with heavier tails
        unused += [p for p in likelihood.parameters() if p is not likelihood.raw_noise]
        heavy, likelihood = likelihood, GaussianLikelihood(batch_shape=likelihood.raw_noise.shape[:-1])
        likelihood.noise_covar.register_parameter("raw_noise", heavy.raw_noise)
        likelihood.noise_covar.raw_noise_constraint = heavy.raw_noise_constraint
    elif known_noise is not None:
        likelihood = FixedNoiseGaussianLikelihood(known_noise, warp=warp_of(likelihood))
        likelihood.second_noise_covar = getattr(source.likelihood, "second_noise_covar", None)
    with ExitStack() as undo, settings.debug(False):  # these are not the training inputs
        for kernel in source.modules():
            if isinstance(kernel, InducingPointKernel):
                unused.append(kernel.inducing_points)
                undo.callback(vars(kernel).update, _covary_approximates=True, training=kernel.training)
                vars(kernel).update(_covary_approximates=False, training=False)  # or it would add a trace term
                kernel.update_added_loss_term(TERM_NAME, None)
        for parameter in unused:
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        yield ExactMarginalLogLikelihood(likelihood, _Pilot(source, inputs, targets, likelihood))


def held_by_pilot(likelihood: Any) -> list[Tensor]:
    """The likelihood's trainable parameters that a race leaves at their start, since they would slow each step."""
    warp = warp_of(likelihood)
    return [] if warp is None else [parameter for parameter in warp.parameters() if parameter.requires_grad]


def known_noise_of(likelihood: Any) -> Tensor | None:
    """The variances ``[..., n]`` that a likelihood holds for the training rows, if any."""
    noise_model = getattr(likelihood, "noise_covar", None)
    return noise_model.noise if isinstance(noise_model, FixedGaussianNoise) else None
