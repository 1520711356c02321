"""GPyTorch's and linear_operator's names, and ours for the same things. Neither library is ever imported here."""

import builtins
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from covary._runtime.copying.origins import is_gpytorch_path, module_name_of

_LINEAR_OPERATOR_HOMES = (
    "operators",
    "functions",
    "settings",
    "errors",
    "utils.cholesky",
    "utils.memoize",
    "utils.interpolation",
)


def gpytorch_module(name: str) -> Any:
    """The Python module ``gpytorch.<name>``. It is loaded already, since the user holds a GPyTorch model."""
    return sys.modules[f"gpytorch.{name}"]


class _LinearOperatorModule(ModuleType):
    """Stands in for linear_operator and each of its submodules, by looking names up in covary's matching modules."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            for home in _LINEAR_OPERATOR_HOMES:
                with suppress(ImportError, AttributeError):
                    return getattr(import_module(f"covary.{home}"), name)
            if any(path.startswith("linear_operator.") and path.endswith(f".{name}") for path in list(sys.modules)):
                return self
        raise AttributeError(f"covary has no counterpart of linear_operator's {name}.")


def our_module(path: str) -> ModuleType:
    """covary's module for a dotted path in GPyTorch or linear_operator. Raises ImportError if there is none."""
    package, dot, rest = path.partition(".")
    return import_module(f"covary{dot}{rest}") if package == "gpytorch" else _LinearOperatorModule("covary.operators")


def counterpart(thing: Any) -> Any:
    """covary's module, class or function for one of GPyTorch's or linear_operator's, or None."""
    path = module_name_of(thing)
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
    if level == 0 and is_gpytorch_path(name):
        module = our_module(name)
        return module if fromlist else our_module(name.partition(".")[0])
    module = builtins.__import__(name, scope, None, fromlist, level)
    return views.get(module.__name__, module)
