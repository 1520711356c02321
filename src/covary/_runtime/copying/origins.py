"""Which package an object comes from. GPyTorch is recognized by name, and is never imported."""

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
    """Whether it is a torch module with a GPyTorch module anywhere inside."""
    return isinstance(module, torch.nn.Module) and bool(parts_of([module], "gpytorch"))


class Missing:
    """A placeholder for a name that could not be rebuilt. It raises on use, so code that never runs is no error."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConversionError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else ConversionError(self._message)
