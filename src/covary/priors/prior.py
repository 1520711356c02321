"""The base class of priors."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.distributions import constraints

from covary._runtime.binding import module_tensors
from covary._runtime.capture import capturing, uncaptured, unwrapped
from covary.distributions import Distribution
from covary.errors import OutOfBoundsError
from covary.priors.jacobians import Bounds, Monotonic, log_slope

Transform = Callable[[Tensor], Tensor]


class Prior(Distribution, torch.nn.Module):
    """A distribution over a hyperparameter's constrained value, or over ``transform(value)``.

    ``log_prob``, which objectives add, has no Jacobian. Samplers supply it.

    A subclass lists `Prior` before the torch distribution that supplies its density, or defines ``log_prob``. A prior
    is a module whose parameters are buffers, so it follows the model's device and dtype.

    Examples:
        >>> import torch
        >>> from covary import kernels, priors
        >>> kernel = kernels.RBFKernel(lengthscale_prior=priors.GammaPrior(1.0, 1.0))
        >>> kernel.lengthscale = 2.0
        >>> round(kernel.lengthscale_prior.log_prob(kernel.lengthscale).item(), 4)
        -2.0
    """

    _transform: Transform | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        prior = super().__new__(cls)
        torch.nn.Module.__init__(prior)  # torch's distributions do not pass __init__ along
        return prior

    def __setattr__(self, name: str, value: Any) -> None:
        stored = f"_buffered_{name}"
        if stored in self.__dict__.get("_buffers", ()):
            name = stored
        if isinstance(value, int | float) and name in self.__dict__.get("_buffers", ()):
            value = torch.full_like(getattr(self, name), value)
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        # torch.jit reads every attribute that is listed, and these raise where a distribution does not define them.
        return [name for name in super().__dir__() if name not in ("mean", "mode", "variance", "stddev", "support")]

    def transform(self, x: Tensor) -> Tensor:
        """The quantity whose distribution this is, for the hyperparameter's value ``x``. By default ``x`` itself."""
        return x if self._transform is None else self._transform(x)

    def log_prob(self, x: Tensor) -> Tensor:
        """The log density ``[...]`` of ``transform(x)``, for ``x [..., *event_shape]`` within the support."""
        value = self.transform(x)
        require_support(self, value)
        return super().log_prob(value)

    if not TYPE_CHECKING:  # to type checkers, some of torch's distributions have it as a writable attribute

        @property
        def support(self) -> Any:
            return self._covary_density_support

    @property
    def _covary_density_support(self) -> Any:
        """The support of ``transform(value)``."""
        own = type(self).support  # a subclass may declare it, as torch's distributions do
        return super().support if isinstance(own, property) else own

    def __call__(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A draw of the value, as Pyro asks for one. ``sample`` gives one of ``transform(value)``."""
        return self._covary_draw_value(torch.Size(sample_shape), None)

    # The distribution of the value itself. ``bounds`` are those of its constraint, if they are known.

    def _covary_needs_jacobian(self) -> bool:
        return self._transform is not None

    def _covary_log_jacobian(self, x: Tensor) -> Tensor:
        """What turns ``log_prob(x)`` into the log density of x."""
        each = torch.zeros_like(x) if self._transform is None else log_slope(self._transform, x)
        return each.flatten(-self.event_dim).sum(-1) if self.event_dim else each

    def _covary_value_support(self, bounds: Bounds) -> Any:
        if self._transform is None:
            return self._covary_density_support
        support = Monotonic(self, bounds).preimage(self._covary_density_support)
        return constraints.independent(support, self.event_dim) if self.event_dim else support

    def _covary_draw_value(self, sample_shape: torch.Size, bounds: Bounds) -> Tensor:
        if self._transform is None:
            return super().__call__(sample_shape)
        return Monotonic(self, bounds).drawn(partial(super().__call__, sample_shape))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        """A copy whose parameters are broadcast to ``batch_shape``."""
        with uncaptured():  # the tensors may be in a graph, where they cannot be copied
            other = copy.deepcopy(self, {id(tensor): tensor for tensor in module_tensors(self)})
        for module in other.modules():
            for name, buffer in module.named_buffers(recurse=False):
                event = buffer.shape[len(self.batch_shape) :] if self.event_shape else ()
                setattr(module, name, buffer.expand((*batch_shape, *event)).clone())
        other._batch_shape = torch.Size(batch_shape)
        return other

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self(*args, **kwargs)  # a draw

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in self._buffers:
            older = prefix + name.replace("_buffered_", "_transformed_")
            if older in state_dict:
                state_dict[prefix + name] = state_dict.pop(older)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def store_parameters(
    prior: Prior,
    transform: Transform | None,
    batch_shape: Sequence[int] | None = None,
    event_shape: Sequence[int] = (),
    *,
    saved: bool = True,
    **parameters: Any,
) -> None:
    """Initialize a prior, with its parameters as buffers.

    They are broadcast together unless ``batch_shape`` is given. ``saved`` says whether they go in the state dict.
    """
    tensors = list(parameters.values())
    if batch_shape is None:
        tensors = list(torch.distributions.utils.broadcast_all(*tensors))
        batch_shape = tensors[0].shape[: tensors[0].dim() - len(event_shape)]
    for name, tensor in zip(parameters, tensors, strict=True):
        buffer = tensor.clone() if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())
        prior.register_buffer(name, buffer, persistent=saved)
    prior._batch_shape, prior._event_shape = torch.Size(batch_shape), torch.Size(event_shape)
    prior._transform, prior._validate_args = transform, False
    for name, rule in () if capturing() else prior.arg_constraints.items():
        if name in ("scale", "sigma", "concentration", "rate") and not rule.check(getattr(prior, name)).all():
            raise ValueError(f"The {name} of a {type(prior).__name__} must be positive.")


def require_support(prior: Prior, value: Tensor) -> None:
    """Raise `OutOfBoundsError` if the transformed ``value`` is outside the prior's support."""
    support = None if capturing() else prior._covary_density_support
    if support is None or unwrapped(support.check(value)).all():
        return
    raise OutOfBoundsError(
        f"A value lies outside the support of its {type(prior).__name__}, which is {support}.\n"
        "Give the hyperparameter a constraint within that support."
    )._caused_by(value)
