"""Storing in a copy the defaults that depend on settings, as the user's own call would see those settings.

Freezing pins a strategy's jitter, which a cast would change, and the number of samples, which a graph cannot vary.
The call may enter a ``with`` block for either. So a throwaway copy is called once, to see what is in force where.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary import settings
from covary._runtime.copying.reach import names_in
from covary._runtime.tensors import cast_like
from covary._runtime.widening import Widening
from covary.deploy import calling
from covary.deploy.isolating import Isolator
from covary.deploy.observations import nodes_of
from covary.deploy.user_code import any_overrides_call, is_library, names_read
from covary.errors import ExportError
from covary.models import GP, ApproximateGP
from covary.models.deep_gps import DeepGP
from covary.models.serving import serving
from covary.variational.serving import example_points
from covary.variational.strategy import strategies_of

_PINNED = settings.variational_cholesky_jitter, settings.num_likelihood_samples


class _Call(NamedTuple):
    """One call of a module's ``forward``."""

    blocks: list[Any]
    """The blocks of pinned settings that the user's code had entered."""
    pinned: list[float]
    """The values that the module would pin under them."""


def pin_defaults(model: torch.nn.Module, likelihood: Any, examples: Sequence[Tensor]) -> None:
    """Put a copy in eval mode, and store the defaults that depend on dtype, settings or chance, before it is cast.

    Args:
        model, likelihood: The copy. The likelihood is None, or has been through `with_nodes`.
        examples: The user's example inputs. May be empty.

    Raises:
        ExportError: If one call needs two values for one default, or the settings that it enters cannot be seen.
    """
    root = torch.nn.ModuleList([model, likelihood]).eval()
    modules = list(root.modules())
    runs_user_code = not isinstance(model, GP) or calling.has_layers(model) or any_overrides_call(model, likelihood)
    watched = [i for i, module in enumerate(modules) if runs_user_code and _pinned_values(module)]
    calls = _trial_calls(root, watched, examples) if watched else {}
    if calls is None and (named := names_read(root) & {setting.__name__ for setting in _PINNED}):
        raise ExportError(
            f"This {type(model).__name__} may enter settings.{min(named)}, and must be called to see where.\n"
            "Pass inputs that it takes as example=x."
        )
    for i, module in reversed(list(enumerate(modules))):  # inner GPs first, since the first pin stays
        first, *later = (calls or {}).get(i, [_Call([], [])])
        if any(call.pinned != first.pinned for call in later):
            raise ExportError(
                f"One prediction calls this {type(module).__name__} under different values of "
                "variational_cholesky_jitter or num_likelihood_samples, but a frozen copy has only one.\n"
                "Enter the setting once, around all of the call."
            )
        with ExitStack() as stack:
            for block in first.blocks:
                stack.enter_context(block)
            if isinstance(module, GP):
                serving(module).pin_defaults()
            elif first.blocks and (nodes := nodes_of(module)) is not None:
                nodes.samples = max(nodes.samples, settings.num_likelihood_samples.value())
    for module in modules:
        own = inspect.getattr_static(type(module), "forward")
        is_users = isinstance(own, FunctionType) and not is_library(own) and "forward" not in vars(module)
        if is_users and names_in(own) & {"float", "float32"}:
            module.forward = partial(_in_the_copys_dtype, module)


def _in_the_copys_dtype(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A ``forward`` that names float32, as in ``self.net(x.float())``. Once the copy is float64, it means that."""
    tensors = [each for each in (*args, *module.parameters()) if isinstance(each, Tensor) and each.is_floating_point()]
    with Widening() if {each.dtype for each in tensors} == {torch.float64} else nullcontext():
        return type(module).forward(module, *args, **kwargs)


def _pinned_values(module: Any) -> list[float]:
    """What the module would pin under the current settings. Empty if it pins nothing."""
    if isinstance(module, ApproximateGP):
        return [strategy.jitter_val for strategy in strategies_of(module)]
    if isinstance(module, DeepGP):
        return [settings.num_likelihood_samples.value()]
    nodes = nodes_of(module)
    return [] if nodes is None else [max(nodes.samples, settings.num_likelihood_samples.value())]


def _trial_calls(
    root: torch.nn.ModuleList, watched: list[int], examples: Sequence[Tensor]
) -> dict[int, list[_Call]] | None:
    """The calls of each watched module during one prediction, by its position in ``root.modules()``.

    None if the model takes none of the inputs that were tried.
    """
    trial = Isolator()(root)
    modules, candidates = list(trial.modules()), list(_candidate_inputs(trial[0], examples))
    calls: dict[int, list[_Call]] = {}

    def forward(position: int, own: Any, /, *args: Any, **kwargs: Any) -> Any:
        blocks = [block for block in settings.snapshot().blocks[outside:] if isinstance(block, _PINNED)]
        calls.setdefault(position, []).append(_Call(blocks, _pinned_values(modules[position])))
        return own(*args, **kwargs)

    for position in watched:  # not hooks, since a strategy calls its model's forward directly
        modules[position].forward = partial(forward, position, modules[position].forward)
    outside = len(settings.snapshot().blocks)
    for points in candidates:
        calls.clear()
        # The model may take other inputs than these. Prior mode spares its exact GPs their conditioning.
        with suppress(Exception), calling.predicting(points[0].device), settings.prior_mode(True):
            calling.called(trial[0], trial[1], points)
            return calls
    return None


def _candidate_inputs(model: torch.nn.Module, examples: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Inputs that the model may take: the user's examples, and then each GP's data or inducing points."""
    like = next(model.parameters(), None)
    gps = calling.gps_in(model)
    own = [serving(gp).example_data()[0] for gp in gps]
    own += [[example_points(part)] for gp in gps if isinstance(gp, ApproximateGP) for part in strategies_of(gp)[:1]]
    for inputs in filter(None, (examples, *own)):
        few = [(x[:2] if x.dim() <= 2 else x).detach() for x in inputs]
        yield [(x if like is None else cast_like(x, like)).clone() for x in few]
