"""Serving any BoTorch model by its own ``posterior``, where its transforms do not fold into a GP's constants.

BoTorch's code is then rebuilt over covary as a user's is. Under `covary.install` it needs no rebuilding.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary._runtime.copying.copier import Copier
from covary._runtime.copying.origins import derives_from, package_of
from covary._runtime.randomness import forked_rng
from covary.compat.conversion.translator import Translator
from covary.covariance import Root
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal

_NODES = 48  # of the Gauss-Hermite rule
_KRONECKER = "KroneckerMultiTaskGP"
_NORMAL_POSTERIORS = ("GPyTorchPosterior", "GaussianMixturePosterior")


class PosteriorOf(torch.nn.Module):
    """Calls ``model.posterior``, and gives its normal distribution, or else its mean and variance.

    They are ``[..., n]`` for one output and ``[..., n, m]`` for several. ``noisy`` adds the observation noise.
    """

    def __init__(self, model: Any, noisy: bool) -> None:
        super().__init__()
        self.model, self.noisy, self.by_call = model, noisy, False

    def forward(self, x: Tensor) -> Any:
        kind = _base(self.model, "GPyTorchModel") if self.by_call else type(self.model)
        posterior = kind.posterior(self.model, x, observation_noise=self.noisy)
        normal = getattr(posterior, "distribution", None)
        # A Kronecker model's own distribution has only the diagonal, and an ensemble's is a batch of its members'.
        marginal = derives_from(self.model, "botorch", _KRONECKER) or hasattr(posterior, "mixture_mean")
        if hasattr(normal, "lazy_covariance_matrix") and not marginal:
            return normal
        return tuple(moment.squeeze(-1) for moment in _moments(posterior))


def _base(model: Any, name: str) -> Any:
    return next(kind for kind in type(model).__mro__ if package_of(kind) == "botorch" and kind.__name__ == name)


def _inherits(part: Any, name: str, method: str) -> bool:
    """Whether it has this method from BoTorch's class ``name``, with no override."""
    return derives_from(part, "botorch", name) and getattr(type(part), method) is getattr(_base(part, name), method)


def _moments(posterior: Any) -> tuple[Tensor, Tensor]:
    """The mean and variance ``[..., n, m]``, over an ensemble's members too, and by quadrature if BoTorch has none."""
    if derives_from(posterior, "botorch", "PosteriorList"):
        means, variances = zip(*map(_moments, posterior.posteriors), strict=True)
        return torch.cat(means, -1), torch.cat(variances, -1)
    inner = posterior
    transforms: list[Any] = []
    while derives_from(inner, "botorch", "TransformedPosterior"):
        inner, transforms = inner._posterior, [inner._sample_transform, *transforms]
    try:
        mean, variance = posterior.mean, posterior.variance
    except NotImplementedError:
        mean, variance = _by_quadrature(inner.mean, inner.variance, transforms)
    if not hasattr(inner, "mixture_mean"):
        return mean, variance
    return mean.mean(-3), (variance + (mean - mean.mean(-3, keepdim=True)).square()).mean(-3)


def _by_quadrature(
    mean: Tensor, variance: Tensor, transforms: list[Callable[[Tensor], Tensor]]
) -> tuple[Tensor, Tensor]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
    shape = (-1, *[1] * mean.dim())
    values = mean + variance.sqrt() * mean.new_tensor(nodes.tolist()).reshape(shape)
    for transform in transforms:
        values = transform(values)
    shares = mean.new_tensor((weights / weights.sum()).tolist()).reshape(shape)
    average = (shares * values).sum(0)
    return average, (shares * (values - average).square()).sum(0)


def raw_inputs(model: Any) -> list[Tensor]:
    """A BoTorch model's training inputs as its ``posterior`` takes them. Empty if they cannot be told."""
    while hasattr(model, "models"):
        model = model.models[0]
    if getattr(model, "_has_transformed_inputs", False):
        x = model._original_train_inputs
    elif getattr(model, "train_inputs", None):
        x = model.train_inputs[0]
    else:  # a variational model's inner GP has them, transformed
        with suppress(AttributeError, NotImplementedError, TypeError):
            x = model.model.train_inputs[0]
            return [(model.input_transform.untransform(x) if hasattr(model, "input_transform") else x).detach()]
        return []
    return [x.detach().reshape(-1, *x.shape[-2:])[0]]


def after_first_call(served: PosteriorOf, examples: list[Tensor]) -> PosteriorOf:
    """A copy of an untrained variational model, with the random start that its own next call would draw."""
    if not examples or all(getattr(part, "variational_params_initialized", True) for part in served.modules()):
        return served
    started = Copier()(served)
    with forked_rng(examples[0].device), torch.no_grad(), suppress(RuntimeError):  # the check will say why it fails
        started(examples[0])
    return started


def _unstandardized(transform: Any, posterior: Any, X: Tensor | None = None) -> Any:
    """``Standardize.untransform_posterior``. BoTorch's fixes the number of points, and multiplies n x n matrices."""
    if type(posterior).__name__ not in _NORMAL_POSTERIORS or transform._outputs is not None:
        return type(transform).untransform_posterior(transform, posterior, X)
    offset, scale, _ = transform._get_per_input_means_stdvs(X=X, include_stdvs_sq=False)
    normal, mean = posterior.distribution.as_interleaved(), offset + scale * posterior.mean
    covariance = normal.lazy_covariance * Root(scale.expand_as(mean).flatten(-2).unsqueeze(-1))
    if isinstance(normal, MultitaskMultivariateNormal):
        return type(posterior)(MultitaskMultivariateNormal(mean, covariance))
    return type(posterior)(MultivariateNormal(mean.squeeze(-1), covariance))


def _without_jitter(model: Any, x1: Tensor, x2: Tensor) -> Tensor:
    """A ``PairwiseGP``'s prior covariance. BoTorch branches on whether it factorizes, which no file could do."""
    return model.covar_module(x1, x2).to_dense()


class WholeTranslator(Translator):
    """A `Translator` whose twins keep BoTorch's interface."""

    def kept_bases(self, value: type) -> list[type]:
        return list(value.__bases__)

    def module(self, value: torch.nn.Module) -> torch.nn.Module:
        result: Any = super().module(value)
        if isinstance(result, PosteriorOf):
            # A Kronecker posterior solves again at each call, for sampling. The GP's own call has the same moments.
            result.by_call = _inherits(result.model, _KRONECKER, "posterior")
        if _inherits(result, "Standardize", "untransform_posterior"):
            vars(result)["untransform_posterior"] = partial(_unstandardized, result)
        if _inherits(result, "PairwiseGP", "_calc_covar"):
            vars(result)["_calc_covar"] = partial(_without_jitter, result)
        return result
