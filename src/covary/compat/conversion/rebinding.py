"""Rebuilding the user's functions and classes, with each name for something of GPyTorch's bound to covary's.

The code objects stay the same. Only what leads to GPyTorch, or to a part of the model, is rebuilt.
"""

import builtins
import sys
from collections.abc import Iterable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from covary._runtime.copying.origins import Missing, is_gpytorch, is_gpytorch_path, module_name_of
from covary._runtime.copying.reach import imports_of, is_plain_library, names_in, referred_to
from covary._runtime.copying.rebuilder import Rebuilder
from covary.compat.conversion.names import counterpart, importing
from covary.compat.utils.memoize import cached


class Rebinder(Rebuilder):
    """Copies a model, whose modules and tensors have the ids ``owned``, and rebuilds the code that it can reach."""

    def __init__(self, owned: Iterable[int] = ()) -> None:
        super().__init__()
        self.owned = set(owned)
        self.token = _Token()

    def affects(self, thing: Any) -> bool:
        """Whether anything that it refers to, however remotely, is GPyTorch's or the model's."""
        seen, pending = {id(thing): thing}, [thing]
        while pending:
            item = pending.pop()
            if id(item) in self.owned or is_gpytorch(item):
                return True
            fresh = {id(part): part for part in referred_to(item) if id(part) not in seen}
            seen |= fresh
            pending += [part for key, part in fresh.items() if key not in self.unaffected]
        self.unaffected |= seen
        return False

    def made(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType | ModuleType) and is_gpytorch(value):
            return self.renamed(value)
        return super().made(value)

    def renamed(self, value: Any) -> Any:
        """covary's counterpart of one of GPyTorch's modules, classes or functions, or a `Missing` in its place."""
        wrapped = getattr(value, "__wrapped__", None) if isinstance(value, FunctionType) else None
        if wrapped is not None and module_name_of(value).endswith("memoize") and not is_gpytorch(wrapped):
            captured = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            return cached(self(wrapped), name=next((cell.cell_contents for n, cell in captured if n == "name"), None))
        found = counterpart(value if wrapped is None else wrapped)
        label = (
            module_name_of(value) if isinstance(value, ModuleType) else f"{module_name_of(value)}.{value.__qualname__}"
        )
        return Missing(f"covary has no counterpart of {label}.") if found is None else found

    def rebuilt_function(self, value: FunctionType) -> FunctionType:
        if is_plain_library(value):  # a decorator's wrapper
            return self.function(value, value.__globals__)
        scope = {
            name: value.__globals__[name] for name in value.__globals__.keys() & {"__name__", "__package__", "__file__"}
        }
        scope["__builtins__"] = vars(builtins) | {"__import__": partial(importing, self.views)}
        result = self.function(value, scope)
        for name in names_in(value) & value.__globals__.keys():
            scope[name] = self.named(value.__globals__[name], value)
        for path in imports_of(value):
            if path in sys.modules and not is_gpytorch_path(path):
                self.view(sys.modules[path], value)
        return result

    def kept_bases(self, value: type) -> list[type]:
        # BoTorch's mixins serve its own posterior(), which a covary model does not have.
        return [base for base in value.__bases__ if not is_botorch_mixin(base)]


def is_botorch_mixin(kind: type) -> bool:
    """Whether a class is one of the bases that give a GPyTorch model BoTorch's interface."""
    return module_name_of(kind) in ("botorch.models.model", "botorch.models.gpytorch")


class _Token:
    """Shared by classes that were rebuilt together. It unpickles as one new `Rebinder` for them all."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Rebinder, ()
