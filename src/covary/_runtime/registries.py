"""The dicts in which ``torch.nn.Module`` keeps a module's own parameters, buffers, children and hooks.

They are private to torch. Unlike its public iterators, they can be written to, and list None and shared entries too.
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
