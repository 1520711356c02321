"""Whole functions drawn from a posterior by Matheron's rule (Wilson et al. 2020), for BoTorch's pathwise sampling."""

from contextlib import suppress
from typing import Any

import gpytorch
import torch
from botorch.sampling.pathwise import GeneralizedLinearPath, KernelEvaluationMap, MatheronPath, gen_kernel_features
from botorch.sampling.pathwise.features.generators import GenKernelFeatures
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from botorch.sampling.pathwise.utils import get_input_transform, get_output_transform
from torch import Tensor

from covary import kernels, linalg
from covary._posterior.pairing import FORWARD_ERRORS
from covary.botorch.adapter import Adapter
from covary.models import ExactGP
from covary.variational import UnwhitenedVariationalStrategy, VariationalStrategy

_FEATURES = 1024

# BoTorch's random features read only those attributes of a kernel that ours share.
for _name in ("RBFKernel", "MaternKernel", "ScaleKernel"):
    GenKernelFeatures.add((getattr(kernels, _name),), GenKernelFeatures.dispatch(getattr(gpytorch.kernels, _name)))


@DrawMatheronPaths.register(Adapter)
def _draw(adapter: Adapter, *, sample_shape: torch.Size, **strategies: Any) -> MatheronPath:
    model, ensemble = adapter.eval().model, adapter._is_ensemble
    with torch.no_grad():
        points = _points(adapter)
        features = gen_kernel_features(model.covar_module, num_inputs=points.shape[-1], num_outputs=_FEATURES)
        if isinstance(model, ExactGP):
            observed = model._observed(model._prior(points))
            noise = observed.covariance_matrix - model.covar_module(points).to_dense()
            zeros = torch.zeros_like(observed.mean + model.train_targets)
            values = model.train_targets - type(observed)(zeros, noise).sample(sample_shape)
            covariance = observed.covariance_matrix
        else:
            values = model(points).sample(sample_shape)
            covariance = model.covar_module(points).add_jitter(model.variational_strategy.jitter_val).to_dense()
        weights = values.new_empty((*values.shape[:-1], _FEATURES)).normal_()
        prior = GeneralizedLinearPath(features, weights, model.mean_module, is_ensemble=ensemble)
        prior.set_ensemble_as_batch(True)
        alpha = linalg.solve_factored(linalg.cholesky(covariance), (values - prior(points)).unsqueeze(-1)).squeeze(-1)
        prior.set_ensemble_as_batch(False)
    update = GeneralizedLinearPath(KernelEvaluationMap(model.covar_module, points), alpha, is_ensemble=ensemble)
    return MatheronPath(prior, update, get_input_transform(adapter), get_output_transform(adapter))


def _points(adapter: Adapter) -> Tensor:
    """The training or inducing points, of a model whose prior is no more than its mean and its kernel."""
    model, exact = adapter.model, isinstance(adapter.model, ExactGP)
    whole = not adapter._layout.multitask and adapter.fantasies is None and adapter._chosen is None
    if whole and (exact or type(model.variational_strategy) in (VariationalStrategy, UnwhitenedVariationalStrategy)):
        points = model.train_inputs[0] if exact else model.variational_strategy.inducing_points.detach()
        prior = model._prior(points)
        with suppress(AttributeError, *FORWARD_ERRORS):  # they may have other names, or take other features
            mean, covariance = model.mean_module(points), model.covar_module(points).to_dense()
            if torch.allclose(prior.mean, mean) and torch.allclose(prior.covariance_matrix, covariance):
                return points
    raise NotImplementedError(
        "Pathwise sampling needs a model whose forward is MultivariateNormal(mean_module(x), covar_module(x)), "
        "without fantasies.\nFor Thompson sampling from any model, use botorch.generation.MaxPosteriorSampling."
    )
