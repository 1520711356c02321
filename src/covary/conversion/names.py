"""GPyTorch's and linear_operator's names, and ours for the same things. Neither library is ever imported here."""

import builtins
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from covary.errors import ConversionError

_PEERS = ("gpytorch", "linear_operator")
_FLAT_HOMES = ("operators", "functions", "settings", "errors", "utils.cholesky", "utils.memoize", "utils.interpolation")


def home_of(thing: Any) -> str:
    """The name of the Python module that defines a module, function or class, or an object's class."""
    if isinstance(thing, ModuleType):
        return thing.__name__
    if isinstance(thing, FunctionType):  # __module__ is the wrapped function's, under a decorator
        return thing.__globals__.get("__name__") or ""
    return (thing if isinstance(thing, type) else type(thing)).__module__ or ""


def package_of(thing: Any) -> str:
    return home_of(thing).partition(".")[0]


def is_peer(thing: Any) -> bool:
    return package_of(thing) in _PEERS


def is_peer_path(name: str) -> bool:
    return name.partition(".")[0] in _PEERS


def derives_from(thing: Any, package: str, *names: str) -> bool:
    """Whether an object is an instance of one of these classes of a package, or of any if none is named."""
    return any(package_of(base) == package and (not names or base.__name__ in names) for base in type(thing).__mro__)


def parts_of(roots: Iterable[Any], package: str, *names: str) -> list[Any]:
    """The modules in these models that derive from such a class."""
    return [module for root in roots for module in root.modules() if derives_from(module, package, *names)]


def peer(name: str) -> Any:
    """One of GPyTorch's modules, which whoever holds a GPyTorch model has loaded."""
    return sys.modules[f"gpytorch.{name}"]


class Missing:
    """Stands for what has no counterpart, so that only code which runs is refused."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConversionError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else ConversionError(self._message)


class _Flat(ModuleType):
    """linear_operator, and each module in it."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            for home in _FLAT_HOMES:
                with suppress(ImportError, AttributeError):
                    return getattr(import_module(f"covary.{home}"), name)
            if any(path.startswith("linear_operator.") and path.endswith(f".{name}") for path in list(sys.modules)):
                return self
        raise AttributeError(f"covary has no counterpart of linear_operator's {name}.")


def our_module(path: str) -> ModuleType:
    """Raises ImportError if there is none."""
    package, dot, rest = path.partition(".")
    return import_module(f"covary{dot}{rest}") if package == "gpytorch" else _Flat("covary.operators")


def counterpart(thing: Any) -> Any:
    """Our module, class or function for one of theirs, or None."""
    path = home_of(thing)
    while path:
        with suppress(ImportError, AttributeError):
            found: Any = our_module(path)
            for name in () if isinstance(thing, ModuleType) else thing.__qualname__.split("."):
                found = getattr(found, name)
            return found
        path = "" if isinstance(thing, ModuleType) else path.rpartition(".")[0]
    return None


def importing(
    views: dict[str, ModuleType], name: str, scope: Any = None, _: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    """``__import__`` for a rebuilt function. ``views`` stand in for those modules of the user's that use GPyTorch."""
    if level == 0 and is_peer_path(name):
        module = our_module(name)
        return module if fromlist else our_module(name.partition(".")[0])
    module = builtins.__import__(name, scope, None, fromlist, level)
    return views.get(module.__name__, module)
