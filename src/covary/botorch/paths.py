"""Whole functions drawn from a posterior by Matheron's rule (Wilson et al. 2020), for BoTorch's pathwise sampling.

A path is a draw from the prior in random Fourier features, plus a kernel expansion that conditions it on the data:
``f(x) + k(x, X) (K + noise)^-1 (y - f(X) - e)``, where e is a draw of the noise.
"""

import copy
import math
from functools import partial
from typing import Any

import torch
from botorch.sampling.pathwise import GeneralizedLinearPath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from botorch.sampling.pathwise.utils import get_input_transform, get_output_transform
from torch import Tensor

from covary import linalg
from covary.botorch.adapter import Adapter
from covary.covariance.structure import scaled_radial
from covary.distributions import MultivariateNormal
from covary.kernels.stationary import _matern, _rbf
from covary.likelihoods.missing import nan_policy
from covary.models import GP, ExactGP
from covary.models.exact_conditioning import with_noise
from covary.posterior.pairing import Route, choose_route
from covary.posterior.prior import prior_at
from covary.variational import UnwhitenedVariationalStrategy, VariationalStrategy

_FREQUENCIES = 512
_UNSUPPORTED = (
    "Pathwise sampling needs an exact or a plain variational GP with one RBF or Matérn kernel, scaled or not, and "
    "neither tasks nor fantasies.\nFor Thompson sampling from any model, use botorch.generation.MaxPosteriorSampling."
)


@DrawMatheronPaths.register(Adapter)
@torch.no_grad()
def _draw(adapter: Adapter, *, sample_shape: torch.Size, **strategies: Any) -> GeneralizedLinearPath:
    # A copy, since a path reads the prior at every call and must outlive a refit.
    model, exact = copy.deepcopy(adapter.eval().model).requires_grad_(False), isinstance(adapter.model, ExactGP)
    plain = exact or type(model.variational_strategy) in (VariationalStrategy, UnwhitenedVariationalStrategy)
    if not plain or adapter.fantasies is not None or adapter._chosen is not None:
        raise NotImplementedError(_UNSUPPORTED)
    points = model.train_inputs[0] if exact else model.variational_strategy.inducing_points.detach()
    prior = prior_at(model, points)
    basis = _Basis(model, points, prior)
    # What the path should pass through: the targets less a draw of their noise, or a draw of the inducing values.
    if exact:
        observed = with_noise(model, prior)
        with nan_policy(model.likelihood):
            seen = observed.problem_for(model.train_targets, "train_targets").observed
        covariance = observed.covariance_matrix
        residual = (model.train_targets - prior.mean).nan_to_num()
        values = MultivariateNormal(residual, covariance - prior.covariance_matrix).sample(sample_shape)
    else:
        covariance = prior.add_jitter(model.variational_strategy.jitter_val).covariance_matrix
        values, seen = model(points).sample(sample_shape) - prior.mean, None
    weights = values.new_empty((*values.shape[:-1], 2 * _FREQUENCIES, 1)).normal_()
    gap = values.unsqueeze(-1) - basis(points)[..., : 2 * _FREQUENCIES] @ weights
    if seen is not None:  # a masked target is made independent of the others, and gets a zero weight
        seen = seen.unsqueeze(-1).to(gap)
        gap, covariance = gap * seen, covariance * seen * seen.mT + torch.diag_embed(1 - seen.squeeze(-1))
    weights = torch.cat([weights, linalg.solve_factored(linalg.cholesky(covariance), gap)], -2).squeeze(-1)
    transforms = get_input_transform(adapter), get_output_transform(adapter)
    return GeneralizedLinearPath(basis, weights, basis.mean, *transforms, is_ensemble=adapter._is_ensemble)


class _Basis(torch.nn.Module):
    """At ``x [..., q, d]``: the Fourier features, and then the covariance with each of the ``points``."""

    frequencies: Tensor
    features: Tensor

    def __init__(self, model: GP, points: Tensor, prior: MultivariateNormal) -> None:
        super().__init__()
        leaf, _ = scaled_radial(prior.lazy_covariance)
        profile: Any = None if leaf is None else leaf.profile.value
        known = getattr(profile, "func", profile) in (_rbf, _matern)
        if leaf is None or not known or choose_route(partial(prior_at, model), prior, [points]) is not Route.PAIRED:
            raise NotImplementedError(_UNSUPPORTED)
        shape = (*prior.batch_shape, leaf.left.shape[-1], _FREQUENCIES)
        frequencies = leaf.left.new_empty(shape).normal_()
        if profile is not _rbf:  # a Matérn kernel's spectrum is Student's t with 2 nu degrees of freedom
            nu = frequencies.new_full((*shape[:-2], 1, _FREQUENCIES), profile.args[0])
            frequencies *= torch.distributions.Gamma(nu, nu).sample().rsqrt()
        self.model = model
        self.register_buffer("frequencies", frequencies / leaf.parameters[0].mT)
        self.register_buffer("features", leaf.left.clone())

    def forward(self, x: Tensor) -> Tensor:
        leaf: Any
        leaf, scale = scaled_radial(prior_at(self.model, x).lazy_covariance)
        angles, cross = leaf.left @ self.frequencies, leaf.replace(right=self.features).to_dense() * scale
        waves = torch.cat([angles.sin(), angles.cos()], -1) * (scale**0.5 / math.sqrt(_FREQUENCIES))
        return torch.cat([waves, cross.expand(*waves.shape[:-1], -1)], -1)

    def mean(self, x: Tensor) -> Tensor:
        return prior_at(self.model, x).mean
