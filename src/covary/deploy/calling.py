"""Calling a model as its user does, whether it is a GP, a list of them, or any module that holds one."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from covary import settings
from covary._runtime.capture import static_shape
from covary._runtime.exclusion import exclusively
from covary._runtime.randomness import seeded
from covary.deploy.observations import at_test_points, has_size, innermost
from covary.distributions import MultivariateNormal
from covary.errors import ExportError
from covary.likelihoods import LikelihoodList
from covary.likelihoods.base import extra_arguments
from covary.models import GP, IndependentModelList
from covary.models.deep_gps import DeepGPLayer
from covary.models.deep_gps.outputs import fixed_draws
from covary.models.serving import Mixture, serving


def gps_in(model: torch.nn.Module) -> list[GP]:
    """Every GP at or below the module."""
    return [module for module in model.modules() if isinstance(module, GP)]


def arguments(model: Any, points: Sequence[Tensor]) -> Sequence[Any]:
    """The model's positional arguments. A list takes the points once for each member, unless its own call differs."""
    if not isinstance(model, IndependentModelList):
        return serving(model).broadcast_inputs(points)
    each = [arguments(member, points) for member in model.models]
    try:
        inspect.signature(model.__call__).bind(*each)
    except TypeError:
        return points
    return [own[0] if len(own) == 1 and isinstance(own[0], Tensor) else tuple(own) for own in each]


def likelihood_arguments(likelihood: Any, output: Any, points: Sequence[Tensor]) -> Sequence[Any]:
    """The likelihood's positional arguments: the model's output, and the inputs if its noise depends on them."""
    if not (isinstance(likelihood, LikelihoodList) and isinstance(output, list | tuple)):
        return output, *extra_arguments(innermost(likelihood), points)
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
    """The leaves of nested lists and tuples."""
    return [leaf for item in output for leaf in flattened(item)] if isinstance(output, list | tuple) else [output]


class Marginals:
    """Gives the interface of a distribution to a user's call that returns ``mean, variance``, or a mean alone."""

    batch_shape = ()

    def __init__(self, name: str, moments: Sequence[Tensor], x: Tensor) -> None:
        self.name, self.moments, self.mean = name, moments, moments[0]
        self.event_shape = self.mean.shape[-2 if self.mean.dim() >= max(x.dim(), 2) else -1 :]

    @property
    def variance(self) -> Tensor:
        if len(self.moments) == 1:
            raise ExportError(f"Calling {self.name} gives a Tensor, which is taken as the mean. Pass variance=False.")
        return self.moments[1]

    def as_interleaved(self) -> NoReturn:
        raise ExportError(f"Calling {self.name} gives no joint covariance. Leave covariance out.")


def checked(model: torch.nn.Module, output: Any, points: Sequence[Tensor], likelihood: Any) -> Any:
    """A call's result as distributions or `Marginals`, in any lists that they came in. Refuses anything else."""
    if isinstance(output, MultivariateNormal):
        return output
    name, parts = type(model).__name__, output if isinstance(output, list | tuple) else [output]
    if all(isinstance(part, Tensor) for part in parts) and len(parts) in (1, 2) and likelihood is None:
        return Marginals(name, parts, points[0])
    if parts is output and not any(isinstance(part, Tensor) for part in parts):
        return [checked(model, part, points, likelihood) for part in parts]
    wanted = "a MultivariateNormal" + (", or a mean and a variance" if likelihood is None else ", for the likelihood")
    raise ExportError(f"Calling {name} gives a {type(output).__name__}. To be frozen it must give {wanted}.")


def moments_of(given: Any) -> Sequence[Tensor]:
    """The mean and the variance, or as many of them as a user's call has returned."""
    return given.moments if isinstance(given, Marginals) else (given.mean, given.variance)


def mixture_in(model: torch.nn.Module) -> Mixture | None:
    """The mixture of a deep or sampled GP, whose components the model's output may hold."""
    if isinstance(model, GP) and not isinstance(model, IndependentModelList):
        return serving(model).mixture
    return next((mixture for gp in gps_in(model) if (mixture := serving(gp).mixture)), None)


def has_components(mixture: Mixture, latent: MultivariateNormal) -> bool:
    """Whether the output still has the mixture's batch dimension. The user's own call may have averaged over it."""
    axis, shape = mixture.axis(latent), static_shape(latent.mean)
    axis = axis + len(shape) if axis < 0 else axis
    return 0 <= axis < len(latent.batch_shape) and has_size(shape[axis], mixture.size)


def mixed_in(model: torch.nn.Module, latent: MultivariateNormal) -> Mixture | None:
    """The model's mixture, if its output ``latent`` still has the components."""
    return mixture if (mixture := mixture_in(model)) is not None and has_components(mixture, latent) else None


def has_layers(model: torch.nn.Module) -> bool:
    """Whether it holds a deep GP's layers, which sample."""
    return any(isinstance(module, DeepGPLayer) for module in model.modules())


def same_draws(needed: bool) -> AbstractContextManager[None]:
    """If ``needed``, have deep GP layers use fixed base samples."""
    return fixed_draws() if needed else nullcontext()


def called(model: Any, likelihood: Any, points: Sequence[Tensor]) -> tuple[Any, Any]:
    """``model(x)`` and ``likelihood(model(x))``."""
    args = arguments(model, points)
    with same_draws(has_layers(model)):
        given = output = checked(model, model(*args), points, likelihood)
    if likelihood is not None:
        inputs = points if isinstance(model, IndependentModelList) else args
        given = likelihood(*likelihood_arguments(likelihood, tree_map(at_test_points, output), inputs))
    return output, given


@contextmanager
def predicting(device: torch.device) -> Iterator[None]:
    """A block for the library's own predictions: no warnings, no effect on random state, and the full posterior."""
    with exclusively(), seeded(0, device), settings.prior_mode(False), settings.skip_posterior_variances(False):
        warnings.simplefilter("ignore")
        yield
