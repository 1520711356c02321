"""The import finder that serves the paths listed in `covary.compat.paths`.

``import covary`` installs it. It imports nothing until one of those paths is asked for, and the modules of the core
need not know of it.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from covary.compat.paths import ADDED_NAMES, MOVED, VIEWS

_SERVED = {*MOVED, *VIEWS}
# The root package resolves its own attributes.
_PARENTS = {path.rpartition(".")[0] for path in _SERVED} - {"covary"} | {*ADDED_NAMES}


class PathFinder:
    """An entry of ``sys.meta_path``. It declines every name that is not in the table, or a parent of one."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in _SERVED:
            return ModuleSpec(name, _ServedLoader(), origin=MOVED.get(name) or VIEWS[name], is_package=name in _PARENTS)
        if name in _PARENTS:
            # Only later finders are asked, since an earlier one may itself have passed the question on to us.
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)) is not None:
                    spec.loader = _ParentLoader(spec.loader)
                    return spec
        return None


class _ServedLoader(Loader):
    """Loads a path that has no file of its own."""

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__
        if path in VIEWS:
            home = import_module(VIEWS[path])
            vars(module).update({name: getattr(home, name) for name in home.__all__}, __doc__=home.__doc__)
            return
        # The import system returns whatever it finds in sys.modules afterwards, so both paths name one module.
        home = sys.modules[path] = import_module(MOVED[path])
        if path in _PARENTS:
            _serve_attributes(home, path)
        # Importing a child later would rebind its name on the parent, and utils.sum_interaction_terms is a function.
        sys.modules.update({child: import_module(MOVED[child]) for child in _children(path) if child in MOVED})


class _ParentLoader(Loader):
    """Runs a module of the core with its own loader, then gives it the attributes that the table adds."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)  # get_source and the like

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _serve_attributes(module, module.__name__)


def _children(path: str) -> list[str]:
    return [child for child in _SERVED if child.rpartition(".")[0] == path]


def _serve_attributes(module: ModuleType, path: str) -> None:
    """Make the served children of ``path``, and the names added to it, attributes that are imported on first use."""
    scope, added = vars(module), ADDED_NAMES.get(path, {})
    children = {child.rpartition(".")[2]: child for child in _children(path)}

    def __getattr__(name: str) -> Any:
        if name in added:
            return scope.setdefault(name, getattr(import_module(added[name]), name))
        if name in children:
            return import_module(children[name])
        raise AttributeError(f"module {path!r} has no attribute {name!r}")

    scope.update(__getattr__=__getattr__, __dir__=lambda: sorted({*scope, *added, *children}))
    scope["__all__"] = [*scope["__all__"], *(name for name in added if name not in scope["__all__"] and name[0] != "_")]
    if children:
        scope.setdefault("__path__", [])  # only a package can have submodules


def install_finder() -> None:
    """Put the finder first on ``sys.meta_path``, unless it is there already."""
    if not any(isinstance(finder, PathFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, PathFinder())
