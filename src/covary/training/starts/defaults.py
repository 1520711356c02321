"""Which parameters have values that the user did not choose. `fit` chooses a start for those alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def default_values(module: torch.nn.Module) -> dict[str, Tensor]:
    """The module's live record of the initial values of the parameters that the user has not set."""
    return getattr(module, "_covary_defaults", {})


def is_at_default(module: torch.nn.Module, raw: str) -> bool:
    """Whether the parameter ``raw`` is trainable, and has been neither set, loaded nor trained."""
    return _is_at(default_values(module).get(raw), getattr(module, raw))


def _is_at(value: Tensor | None, now: Tensor) -> bool:
    if value is None or not now.requires_grad or now.is_meta:
        return False
    return torch.equal(now.detach().cpu(), value.cpu().to(now.dtype))


def _with_defaults(model: torch.nn.Module) -> dict[str, tuple[torch.nn.Module, str]]:
    return {f"{path}.{raw}": (module, raw) for path, module in model.named_modules() for raw in default_values(module)}


def fitted_parameters(model: torch.nn.Module) -> list[tuple[torch.nn.Module, str]]:
    """The trainable parameters that a fit of this exact GP took from their defaults, and nothing has changed since."""
    record = vars(model).get("_covary_fitted", {})
    return [entry for name, entry in _with_defaults(model).items() if _is_at(record.get(name), getattr(*entry))]


def reset(parameters: list[tuple[torch.nn.Module, str]]) -> None:
    """Put these parameters back at their defaults."""
    for module, raw in parameters:
        getattr(module, raw).data.copy_(default_values(module)[raw])


@contextmanager
def recording_fitted(model: torch.nn.Module) -> Iterator[None]:
    """A block that holds a fit, whose results `fitted_parameters` is to recognize.

    The record is the model's own: a fitted kernel that the user builds into another model is their choice of a start.
    """
    fitted = fitted_parameters(model)
    free = {name: entry for name, entry in _with_defaults(model).items() if entry in fitted or is_at_default(*entry)}
    try:
        yield
    finally:
        vars(model)["_covary_fitted"] = {name: getattr(*entry).detach().clone() for name, entry in free.items()}
