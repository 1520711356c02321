"""The numbers by which a GPyTorch module and its twin are compared. Both are copies, in eval mode."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary import distributions
from covary._runtime.copying.origins import derives_from
from covary._runtime.randomness import generators
from covary._runtime.tensors import as_points
from covary.compat.conversion.botorch_translator import is_supported_botorch_model
from covary.compat.conversion.names import gpytorch_module
from covary.likelihoods import _GaussianLikelihoodBase

PROBE_COUNT = 10


class Quantity(NamedTuple):
    """A predicted tensor, and the scale against which its errors are measured."""

    name: str
    value: Tensor
    scale: Tensor


def quantities(name: str, output: Any) -> Iterator[Quantity]:
    """The means, variances, covariances or plain tensors in what a model or a likelihood of either library returns."""
    if isinstance(output, Tensor):
        yield Quantity(name, output, output.abs().amax())
    elif hasattr(output, "to_dense"):
        yield from quantities(name, output.to_dense())
    elif isinstance(output, tuple | list):
        for item in output:
            yield from quantities(name, item)
    elif hasattr(output, "lazy_covariance_matrix"):
        mean, variance, covariance = output.mean, output.variance, output.covariance_matrix
        if len(output.event_shape) == 1:
            mean, variance = mean.unsqueeze(-1), variance.unsqueeze(-1)
        elif not output._interleaved:
            order = torch.arange(covariance.shape[-1], device=mean.device).view(mean.shape[-1], -1).T.flatten()
            covariance = covariance[..., order, :][..., order]
        deviation = (mean - mean.mean(-2, keepdim=True)).abs()
        scale = torch.maximum(deviation, variance.sqrt()).amax(-2, keepdim=True).expand_as(deviation)
        yield Quantity(f"{name} mean", mean, scale)
        yield Quantity(f"{name} variance", variance, scale.square())
        yield Quantity(f"{name} covariance", covariance, scale.flatten(-2)[..., None] * scale.flatten(-2)[..., None, :])
    elif isinstance(output, torch.distributions.Distribution):
        categorical = isinstance(output, torch.distributions.Categorical)
        found = [getattr(output, key) for key in (["probs"] if categorical else ["mean", "variance"])]
        yield from quantities(name, [tensor.nan_to_num(0, 0, 0) for tensor in found])
    else:
        raise TypeError(f"it returns a {type(output).__name__}, which is neither a distribution nor a tensor")


def predictions(model: Any, likelihood: Any, points: Sequence[Tensor]) -> list[Quantity]:
    """A model's latent and observed quantities at the points, in the same order for either library.

    The seed is fixed, so that models which sample, such as deep GPs, draw the same numbers.
    """
    for generator in generators(*[x.device for x in points]):
        generator.manual_seed(0)
    if is_supported_botorch_model(model):
        latent, noisy = (model.posterior(*points, observation_noise=noise).distribution for noise in (False, True))
        own = likelihood is model.likelihood
        return [*quantities("latent", latent), *(quantities("observed", noisy) if own else ())]
    latent = model(*points)
    found = list(quantities("latent", latent))
    return found if likelihood is None else [*found, *quantities("observed", observed(likelihood, latent, points))]


def observed(likelihood: Any, latent: Any, points: Sequence[Tensor]) -> Any:
    """A Gaussian likelihood's marginal. Any other's may be sampled, so it is given function values instead."""
    gaussian = isinstance(likelihood, _GaussianLikelihoodBase) or derives_from(
        likelihood, "gpytorch", "_GaussianLikelihoodBase"
    )
    return likelihood(latent, *([list(points)] if points else ())) if gaussian else likelihood(latent.mean)


def likelihood_outputs(likelihood: Any, points: Sequence[Tensor], like: Tensor) -> list[Quantity]:
    """The quantities that a likelihood of either library gives for a fixed, synthetic latent distribution."""
    count = as_points(points[0]).shape[-2] if points else PROBE_COUNT
    known = getattr(getattr(likelihood, "noise_covar", None), "noise", None)
    if not points and known is not None and type(likelihood.noise_covar).__name__ == "FixedGaussianNoise":
        return list(quantities("known noise", [known, likelihood.noise]))
    by_input = any(kind.__name__ == "HadamardGaussianLikelihood" for kind in type(likelihood).__mro__)
    if by_input and not points:
        return list(quantities("noise", likelihood.noise))
    tasks = None if by_input else getattr(likelihood, "num_tasks", None) or getattr(likelihood, "num_features", None)
    count += count == tasks  # or GPyTorch's softmax would transpose
    mean = torch.linspace(-1, 1.5, count * (tasks or 1)).to(like)
    kinds: Any = gpytorch_module("distributions") if derives_from(likelihood, "gpytorch") else distributions
    normal = kinds.MultitaskMultivariateNormal if tasks else kinds.MultivariateNormal
    latent = normal(mean.view(count, tasks) if tasks else mean, torch.diag(mean.exp()))
    return list(quantities("observed", observed(likelihood, latent, points)))


def differences(found: Sequence[Quantity], expected: Sequence[Quantity]) -> list[float]:
    """The largest error in each quantity, relative to its scale. It is infinite if the shapes differ."""
    errors = []
    for (_, got, _), (_, want, scale) in zip(found, expected, strict=True):
        try:
            error = ((got - want).abs() - 8 * torch.finfo(want.dtype).eps * want.abs()).clamp_min(0)
            alike = error.numel() == want.numel() == got.numel()
        except RuntimeError:
            alike = False
        errors.append((error / scale.clamp_min(1e-30)).nan_to_num(torch.inf).max().item() if alike else torch.inf)
    return errors
