"""`install`, and the import finder that then answers for ``gpytorch`` and ``linear_operator``."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from covary.compat.paths import MOVED, SWITCHED, VERSIONS

_WORKERS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "workers")


def install() -> None:
    """Make ``gpytorch`` and ``linear_operator`` resolve to covary, in this process and in those that it starts.

    Call it before importing anything that uses either, such as BoTorch. Calling it again does nothing.
    ``python -m covary.run script.py`` does the same without an edit.

    Raises:
        RuntimeError: If the real GPyTorch or linear_operator has been imported already.
    """
    if is_installed():
        return
    if loaded := [name for name in VERSIONS if sys.modules.get(name) is not None]:
        raise RuntimeError(
            f"covary.install() came too late: this process has already imported {' and '.join(loaded)}.\n"
            "Call it before importing anything that uses GPyTorch, such as BoTorch or Ax, or start the program with "
            "`python -m covary.run script.py`. In a notebook, restart the kernel first."
        )
    sys.meta_path.insert(0, _Switch())
    # multiprocessing and joblib give their workers sys.path. Any other child gets the environment.
    if _WORKERS not in sys.path:
        sys.path.insert(0, _WORKERS)
    if _WORKERS not in (inherited := os.environ.get("PYTHONPATH", "")).split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_WORKERS, inherited]))


def is_installed() -> bool:
    """Whether `install` has been called in this process."""
    return any(isinstance(finder, _Switch) for finder in sys.meta_path)


def _ours(path: str) -> str:
    return "covary" + path.removeprefix("gpytorch")


class _Switch(Loader):
    """A path in `SWITCHED` is a module that looks its names up in others. Any other is covary's module of that name."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in VERSIONS:
            return None
        if name in SWITCHED:
            return ModuleSpec(name, self, is_package=True)
        with suppress(ModuleNotFoundError):
            if name.startswith("gpytorch.") and find_spec(_ours(name)) is not None:
                return ModuleSpec(name, self)
        message = f"No module named {name!r}: covary stands in for it, and its migration guide lists what is missing."
        raise ModuleNotFoundError(message, name=name)

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__
        if path not in SWITCHED:
            # The import system returns whatever it finds in sys.modules afterwards.
            sys.modules[path] = import_module(_ours(path))
            if path == "gpytorch.utils":  # importing this child later would rebind the function of the same name
                child = ".sum_interaction_terms"
                sys.modules[path + child] = import_module(MOVED[_ours(path) + child])
            return
        if path in VERSIONS:
            import_module("covary.compat.private").attach()
            vars(module).update(__version__=VERSIONS[path], __file__=import_module("covary").__file__)
        _look_up_in(module, [import_module(home) for home in SWITCHED[path].split()])


def _look_up_in(module: ModuleType, homes: list[ModuleType]) -> None:
    path, public = module.__name__, [name for home in homes for name in getattr(home, "__all__", ())]

    def __getattr__(name: str) -> Any:
        if f"{path}.{name}" in SWITCHED:
            return import_module(f"{path}.{name}")
        for home in () if name.startswith("__") else homes:
            with suppress(AttributeError):
                return getattr(home, name)
        raise AttributeError(f"module {path!r}, for which covary stands in, has no attribute {name!r}")

    vars(module).update(__getattr__=__getattr__, __all__=public, __dir__=lambda: public)
