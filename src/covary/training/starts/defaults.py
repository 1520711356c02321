"""Which parameters are still at the values that their modules gave them. `fit` chooses a start for those alone."""

import torch
from torch import Tensor


def default_values(module: torch.nn.Module) -> dict[str, Tensor]:
    """The module's live record of the initial values of the parameters that the user has not set."""
    return getattr(module, "_covary_defaults", {})


def is_at_default(module: torch.nn.Module, raw: str) -> bool:
    """Whether the parameter ``raw`` is trainable, and has been neither set, loaded nor trained."""
    default, now = default_values(module).get(raw), getattr(module, raw)
    return default is not None and now.requires_grad and torch.equal(now.detach().cpu(), default.cpu().to(now.dtype))
