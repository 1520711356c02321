"""``torch.distributions``, with each distribution fit for ``pyro.sample``. Any other name is taken from Pyro."""

import sys
from typing import TYPE_CHECKING, Any

import torch

from covary.distributions import base

if TYPE_CHECKING:
    from torch.distributions import *  # noqa: F403


def __getattr__(name: str) -> Any:
    home = torch.distributions if hasattr(torch.distributions, name) else sys.modules.get("pyro.distributions")
    if name.startswith("_") or not hasattr(home, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = getattr(home, name)
    is_distribution = isinstance(found, type) and issubclass(found, torch.distributions.Distribution)
    if is_distribution and home is torch.distributions and name not in ("Distribution", "ExponentialFamily"):
        found = type(name, (found, base.Distribution), {"__module__": __name__})
    return globals().setdefault(name, found)
