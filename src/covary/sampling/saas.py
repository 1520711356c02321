"""Choosing the closed form of a `SaasGP`'s density, which makes sampling about six times as fast."""

import math

import numpy as np
import torch

from covary.kernels import MaternKernel
from covary.models.saas import LEAST_NOISE, SaasGP
from covary.sampling.density import Density
from covary.training.objective import FlatObjective
from covary.training.radial import RadialObjective, Unsupported

_TAU2, _RHO = "covar_module.base_kernel.log_tau2", "covar_module.base_kernel.log_rho"


def fastest_equivalent(density: Density) -> FlatObjective:
    """The closed form if the model is a `SaasGP` and their gradients agree, or else the density itself."""
    model = density.model
    if not isinstance(model, SaasGP) or density.targets.dim() != 1:
        return density
    profile = MaternKernel(2.5)._covary_profile(density.model.train_inputs[0].shape[-1])
    try:
        closed = RadialObjective(
            model,
            density,
            density.sizes,
            profile,
            _RHO,
            shared=_TAU2,
            power=-0.5,
            noise_floor=LEAST_NOISE,
            as_density=True,
        )
    except Unsupported:
        return density
    # Constraints and forward can be replaced too, and each would show in the gradient.
    offsets = np.random.default_rng(0).uniform(-1, 1, (2, len(density.start)))
    tolerance = 1e-6 if density.axes[0].parameter.dtype == torch.float64 else 1e-3
    for probe in density.start + offsets:
        (value, gradient), (_, expected) = closed(probe), density(probe)
        if value == -math.inf or not np.allclose(gradient, expected, tolerance, tolerance):
            return density
    return closed
