"""Named access to what ``torch.nn.Module`` keeps private: its dicts of parameters, buffers, children and hooks.

Unlike torch's public iterators, the dicts can be written to, and list None and shared entries too. The walks that run
at every step (binding.py, overrides.py) read them directly, to save a call for each module.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def own_parameters(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None]:
    """The module's live dict of parameters, without its children's."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """The module's live dict of buffers, without its children's."""
    return module._buffers


def own_modules(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    """The module's live dict of direct children."""
    return module._modules


def tensor_stores(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The live dicts that may hold the module's own tensors: parameters, buffers and plain attributes."""
    return module._parameters, module._buffers, vars(module)


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """The module's forward hooks, and then its forward pre-hooks."""
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def has_any_hook(*modules: torch.nn.Module) -> bool:
    """Whether calling any of these modules would run a forward or backward hook, its own or a global one."""
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return True
    shared = torch.nn.modules.module
    forward = shared._global_forward_hooks or shared._global_forward_pre_hooks
    return bool(forward or shared._global_backward_hooks or shared._global_backward_pre_hooks)


def apply_to_tensors(module: torch.nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Replace every tensor that ``module.to`` would reach by ``function(tensor)``."""
    module._apply(function)


def overrides_apply(module: torch.nn.Module) -> bool:
    """Whether the module's class extends ``.to``, and so may move more than its parameters and buffers."""
    return type(module)._apply is not torch.nn.Module._apply


def script_state(module: torch.jit.ScriptModule) -> Any:
    """The C++ object that holds a TorchScript module's attributes and methods."""
    return module._c


def script_methods(module: torch.jit.ScriptModule) -> dict[str, Any]:
    """A TorchScript module's compiled methods, by name."""
    state = script_state(module)
    return {name: state._get_method(name) for name in state._method_names()}
