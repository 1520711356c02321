"""How its user calls a model: a GP, a list of them, or any module that holds one."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from covary._capture import static_shape
from covary.deploy.observations import has_size, innermost
from covary.distributions import MultivariateNormal
from covary.errors import ExportError
from covary.likelihoods import LikelihoodList
from covary.models import GP, IndependentModelList
from covary.models.deep_gps import DeepGPLayer
from covary.models.deep_gps.outputs import fixed_draws


def gps_in(model: torch.nn.Module) -> list[GP]:
    return [module for module in model.modules() if isinstance(module, GP)]


def arguments(model: Any, points: Sequence[Tensor]) -> Sequence[Any]:
    """A list takes the points once for each member, unless a ``__call__`` of its own takes them just once."""
    if not isinstance(model, IndependentModelList):
        return model._spread(points) if isinstance(model, GP) else points
    each = [arguments(member, points) for member in model.models]
    try:
        inspect.signature(model.__call__).bind(*each)
    except TypeError:
        return points
    return [own[0] if len(own) == 1 and isinstance(own[0], Tensor) else tuple(own) for own in each]


def likelihood_arguments(likelihood: Any, output: Any, points: Sequence[Tensor]) -> Sequence[Any]:
    if not (isinstance(likelihood, LikelihoodList) and isinstance(output, list | tuple)):
        return output, *innermost(likelihood)._beside(points)
    each = [likelihood_arguments(*pair, points) for pair in zip(likelihood.likelihoods, output, strict=True)]
    return [own[0] if len(own) == 1 else tuple(own) for own in each]


def listed_parts(root: Any, count: int) -> list[Any]:
    """The model or likelihood behind each of ``count`` outputs."""

    def leaves(part: Any) -> list[Any]:
        if not isinstance(part, IndependentModelList | LikelihoodList):
            return [part]
        members = part.likelihoods if isinstance(part, LikelihoodList) else part.models
        return [leaf for member in members for leaf in leaves(member)]

    return found if len(found := leaves(root)) == count else [root] * count


def flattened(output: Any) -> list[Any]:
    return [leaf for item in output for leaf in flattened(item)] if isinstance(output, list | tuple) else [output]


def require_normal(model: torch.nn.Module, output: Any) -> None:
    for item in flattened(output):
        if not isinstance(item, MultivariateNormal):
            raise ExportError(
                f"Calling {type(model).__name__} gives a {type(item).__name__}, and not a MultivariateNormal.\n"
                "Freeze the GP inside, and capture your own module around the result with torch's exporters."
            )


def mixture_in(model: torch.nn.Module) -> GP | None:
    """The deep or sampled GP whose components the model's output may hold."""
    if isinstance(model, GP) and not isinstance(model, IndependentModelList):
        return model if model._is_mixture else None
    return next((gp for gp in gps_in(model) if gp._is_mixture), None)


def has_components(mixture: GP, latent: MultivariateNormal) -> bool:
    """Whether they are still there: the user's own call may have combined them."""
    axis, shape = mixture._mixture_axis(latent), static_shape(latent.mean)
    axis = axis + len(shape) if axis < 0 else axis
    return 0 <= axis < len(latent.batch_shape) and has_size(shape[axis], mixture._mixture_size)


def has_layers(model: torch.nn.Module) -> bool:
    return any(isinstance(module, DeepGPLayer) for module in model.modules())


def same_draws(needed: bool) -> AbstractContextManager[None]:
    return fixed_draws() if needed else nullcontext()
