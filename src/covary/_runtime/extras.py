"""Optional dependencies, imported when they are first needed."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    """The module, or an error that says which extra brings it."""
    if module == "onnxruntime" and module not in sys.modules:
        # It reports to its maker from the moment that it is loaded, and the user has asked only for a file.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or module, extra, purpose) from None


def missing_extra(module: str, extra: str, purpose: str) -> ModuleNotFoundError:
    """The error for a missing optional dependency, with a pip command.

    The command lists the extra's packages, since there may be no clone, and on PyPI "covary" is not this project.
    """
    from importlib import metadata  # slow to import

    try:
        listed = [line.partition(";") for line in metadata.requires("covary") or ()]
    except metadata.PackageNotFoundError:  # run from its source tree
        listed = []
    wanted = [name.strip() for name, _, marker in listed if marker.replace('"', "'").endswith(f"'{extra}'")]
    command = "pip install " + " ".join(f'"{name}"' for name in wanted or [f".[{extra}]"])
    return ModuleNotFoundError(f"{purpose} needs {module}, from the {extra} extra. Run: {command}", name=module)


def when_imported(module: str, action: Callable[[], None]) -> None:
    """Act now if the module has been imported, and otherwise as soon as someone else imports it."""
    if sys.modules.get(module) is not None:
        action()
    else:
        sys.meta_path.insert(0, _Waiting(module, action))


class _Waiting:
    """An import hook that leaves the finding and loading to the others, and removes itself once it has acted."""

    def __init__(self, module: str, action: Callable[[], None]) -> None:
        self.module, self.action = module, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.module:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loading(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loading:
    def __init__(self, loader: Any, hook: _Waiting) -> None:
        self.loader, self.hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        if self.hook in sys.meta_path:
            sys.meta_path.remove(self.hook)
            self.hook.action()
