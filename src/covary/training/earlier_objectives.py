"""The models whose objective has been corrected since the first release, whose checkpoints record the old values.

Only the parameters in such a file are used, as the start of a new search. Its values and optimizer state would mislead.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from covary import kernels, variational
from covary._runtime.overrides import is_built_in
from covary.kernels.derivatives import _WithDerivatives
from covary.likelihoods import Likelihood, _GaussianLikelihoodBase
from covary.likelihoods.noise_models import FixedGaussianNoise
from covary.solvers import Solver, StateSpace, Vecchia
from covary.training.state import known_noise


def with_first_release_noise_floor(tensors: Sequence[Tensor], trained: torch.nn.Module) -> list[Tensor]:
    """The tensors, with any known noise among them raised to the first release's absolute floor."""
    noises = {noise.data_ptr() for noise in known_noise(trained)}
    return [_floored(tensor) if tensor.data_ptr() in noises else tensor for tensor in tensors]


def _floored(noise: Tensor) -> Tensor:
    floor = 1e-6 if noise.dtype == torch.float64 else 1e-4
    return noise.masked_fill((noise < floor) & noise.isfinite(), floor)


def exact_may_differ(objective: torch.nn.Module, solver: Solver) -> bool:
    """Whether an exact objective may have been corrected. If not, a changed value means a changed model."""
    corrected = kernels.InducingPointKernel | _WithDerivatives | FixedGaussianNoise
    return isinstance(solver, StateSpace | Vecchia) or any(
        isinstance(part, corrected) or (isinstance(part, kernels.Kernel | Likelihood) and not is_built_in(type(part)))
        for part in objective.modules()
    )


def variational_differs(trained: torch.nn.Module, likelihood: torch.nn.Module, several_outputs: bool) -> bool:
    """Whether a variational objective has been corrected."""
    corrected = variational.UnwhitenedVariationalStrategy | variational.OrthogonallyDecoupledVariationalStrategy
    return (
        (several_outputs and not isinstance(likelihood, _GaussianLikelihoodBase))
        or any(isinstance(part, corrected) for part in trained.modules())
        or any((_floored(noise) > noise).any() for noise in known_noise(trained))
    )
