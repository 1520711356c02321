"""Which package an object comes from. GPyTorch is recognized by name, and is never imported."""

import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import torch

from covary.errors import ConversionError

_GPYTORCH_PACKAGES = ("gpytorch", "linear_operator")


def module_name_of(thing: Any) -> str:
    """The name of the Python module that defines a module, function or class, or an object's class."""
    if isinstance(thing, ModuleType):
        return thing.__name__
    if isinstance(thing, FunctionType):  # __module__ is the wrapped function's, under a decorator
        return thing.__globals__.get("__name__") or ""
    return (thing if isinstance(thing, type) else type(thing)).__module__ or ""


def package_of(thing: Any) -> str:
    """The top-level package that defines it, such as ``"torch"``."""
    return module_name_of(thing).partition(".")[0]


def is_gpytorch(thing: Any) -> bool:
    """Whether GPyTorch or linear_operator defines it."""
    return package_of(thing) in _GPYTORCH_PACKAGES


def is_gpytorch_path(name: str) -> bool:
    """Whether a dotted module name is in GPyTorch or linear_operator."""
    return name.partition(".")[0] in _GPYTORCH_PACKAGES


def derives_from(thing: Any, package: str, *names: str) -> bool:
    """Whether an object is an instance of one of these classes of a package, or of any if none is named."""
    return any(package_of(base) == package and (not names or base.__name__ in names) for base in type(thing).__mro__)


def parts_of(roots: Iterable[Any], package: str, *names: str) -> list[Any]:
    """The submodules of these models for which `derives_from` is true."""
    return [module for root in roots for module in root.modules() if derives_from(module, package, *names)]


def is_foreign(module: Any) -> bool:
    """Whether it is a torch module with a GPyTorch module or a switched BoTorch model anywhere inside."""
    parts = module.modules() if isinstance(module, torch.nn.Module) else ()
    return any(derives_from(part, "gpytorch") or _is_switched(part) for part in parts)


def _is_switched(part: Any) -> bool:
    """Whether it is a BoTorch model on covary's classes, whose ``posterior`` does more than calling it does."""
    if not derives_from(part, "botorch", "Model"):
        return False
    if not derives_from(part, "covary", "Module"):  # it may hold a GP without being one, as a variational model does
        inner = list(part.modules())
        if derives_from(part, "covary") or any(hasattr(module, "_covary_pack") for module in inner):
            return False
        is_installed = package_of(sys.modules.get("gpytorch.module")) == "covary"
        return is_installed and any(derives_from(module, "covary", "Module") for module in inner)
    own = (kind for kind in type(part).__mro__ if package_of(kind) == "botorch")
    is_botorchs = any(package_of(base) == "covary" for kind in own for base in kind.__mro__)
    if is_botorchs and hasattr(part, "models"):  # a list may hold covary's adapters, which pack themselves
        return not any(hasattr(member, "_covary_pack") for member in part.models)
    return is_botorchs or hasattr(part, "input_transform") or hasattr(part, "outcome_transform")


class Missing:
    """A placeholder for a name that could not be rebuilt. It raises on use, so code that never runs is no error."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConversionError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else ConversionError(self._message)
