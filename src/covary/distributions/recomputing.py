"""Recomputing a variational GP's float32 output with float64 arithmetic.

The model makes q(f), but only the objective knows the noise, and so whether float32 is accurate enough. So the
distribution carries the call that made it, for the objective to repeat.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch

from covary import settings
from covary._runtime.capture import capturing
from covary._runtime.entry import entry_point
from covary._runtime.modes import projects_in_float64
from covary._runtime.randomness import forked_rng

F = TypeVar("F", bound=Callable[..., Any])


class Recomputation:
    """A call that computes a distribution again in float64. Copying or pickling the distribution drops it."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.call = call

    def __reduce__(self) -> Any:
        return type(None), ()


def recomputable(model: torch.nn.Module, call: Callable[[], Any]) -> Any:
    """The result of ``call``, which runs the model. If it is a float32 normal, it carries a `Recomputation`."""
    if not model.training and (capturing() or torch.compiler.is_compiling()):
        return call()
    if capturing():  # a traced loss cannot check its own precision
        with projects_in_float64():
            return call()
    output = call()
    if isinstance(output, torch.distributions.MultivariateNormal) and output.loc.dtype == torch.float32:
        again = partial(_in_float64, model, call, settings.snapshot(), torch.is_grad_enabled(), output.loc.device)
        vars(output)["_covary_recomputation"] = Recomputation(again)
    return output


def _in_float64(
    model: torch.nn.Module, call: Callable[[], Any], saved: settings.Snapshot, with_grad: bool, device: torch.device
) -> Any:
    """Running statistics and the random generators are left as the first call left them."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if model.training else []
    with (
        settings.restored(saved),
        projects_in_float64(),
        torch.set_grad_enabled(with_grad),
        entry_point(),
        forked_rng(device),
    ):
        output = call()
    for buffer, value in buffers:
        buffer.data.copy_(value)
    return output


def keeps_recomputation(function: F) -> F:
    """Decorate a function from normals to a normal, so that its result can be recomputed if an argument can."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if result is not NotImplemented and any(getattr(arg, "_covary_recomputation", None) for arg in args):
            result._covary_recomputation = Recomputation(lambda: function(*map(recomputed, args), **kwargs))
        return result

    return cast(F, wrapper)


def recomputed(value: Any) -> Any:
    """The value computed again in float64 if it carries a `Recomputation`, and otherwise the value itself."""
    recomputation = getattr(value, "_covary_recomputation", None)
    return value if recomputation is None else recomputation.call()
