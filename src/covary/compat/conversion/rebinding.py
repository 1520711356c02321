"""The user's functions and classes again, with every name for something of GPyTorch's bound to ours.

The code objects are the same. Only what leads to GPyTorch, or to a part of the model, is rebuilt.
"""

import abc
import builtins
import copyreg
import pickle
import sys
from collections.abc import Iterable
from functools import cache, cached_property, partial, reduce
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from covary._runtime.copying.copier import Copier
from covary._runtime.copying.origins import Missing, home_of, is_peer, is_peer_path
from covary._runtime.copying.reach import attributes_of, imports_of, is_innocent, names_in, referred_to
from covary.compat.conversion.names import counterpart, importing
from covary.compat.utils.memoize import cached
from covary.errors import ConversionError

_MADE_BY_PYTHON = {"__dict__", "__weakref__", "__slots__", "__abstractmethods__", "_abc_impl", "_converted_with"}


class Rebinder(Copier):
    """Copies a model, whose modules and tensors have the ids ``owned``, and rebuilds the code that it can reach."""

    def __init__(self, owned: Iterable[int] = ()) -> None:
        super().__init__()
        self.owned = set(owned)
        self.unaffected: dict[int, Any] = {}
        self.views: dict[str, ModuleType] = {}
        self.filled: set[tuple[str, str, int]] = set()
        self.token = _Token()

    def affects(self, thing: Any) -> bool:
        """Whether anything that it refers to, however remotely, is GPyTorch's or the model's."""
        seen, pending = {id(thing): thing}, [thing]
        while pending:
            item = pending.pop()
            if id(item) in self.owned or is_peer(item):
                return True
            fresh = {id(part): part for part in referred_to(item) if id(part) not in seen}
            seen |= fresh
            pending += [part for key, part in fresh.items() if key not in self.unaffected]
        self.unaffected |= seen
        return False

    def made(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType | ModuleType) and is_peer(value):
            return self.renamed(value)
        if isinstance(value, type):
            return self.rebuilt_class(value) if self.affects(value) else value
        if isinstance(value, FunctionType):
            return self.rebuilt_function(value) if self.affects(value) else value
        if isinstance(value, property):
            return property(self(value.fget), self(value.fset), self(value.fdel), value.__doc__)
        if isinstance(value, staticmethod | classmethod):
            return type(value)(self(value.__func__))
        if isinstance(value, cached_property):
            remembered = cached_property(self(value.func))
            remembered.attrname = value.attrname
            return remembered
        return super().made(value)

    def renamed(self, value: Any) -> Any:
        wrapped = getattr(value, "__wrapped__", None) if isinstance(value, FunctionType) else None
        if wrapped is not None and home_of(value).endswith("memoize") and not is_peer(wrapped):
            held = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            return cached(self(wrapped), name=next((cell.cell_contents for n, cell in held if n == "name"), None))
        found = counterpart(value if wrapped is None else wrapped)
        label = home_of(value) if isinstance(value, ModuleType) else f"{home_of(value)}.{value.__qualname__}"
        return Missing(f"covary has no counterpart of {label}.") if found is None else found

    def named(self, value: Any, function: FunctionType | None = None) -> Any:
        if isinstance(value, ModuleType) and not is_peer(value):
            return value if function is None else self.view(value, function)
        try:
            return self(value) if self.affects(value) else value
        except ConversionError as error:
            self.memo.pop(id(value), None)
            return Missing(str(error))

    def view(self, module: ModuleType, function: FunctionType) -> ModuleType:
        """A user's module, with whatever this function may read from it rebuilt."""
        if is_innocent(module):
            return module
        if module.__name__ not in self.views:
            self.views[module.__name__] = ModuleType(module.__name__)
            vars(self.views[module.__name__])["__getattr__"] = partial(getattr, module)
        view = self.views[module.__name__]
        for name, item in attributes_of(module, names_in(function)).items():
            mark = module.__name__, name, id(function)
            if mark not in self.filled:
                self.filled.add(mark)
                setattr(view, name, self.named(item, function))
        return view

    def rebuilt_function(self, value: FunctionType) -> FunctionType:
        if is_innocent(value):  # a decorator's wrapper
            return self.function(value, value.__globals__)
        scope = {name: value.__globals__.get(name) for name in ("__name__", "__package__", "__file__")}
        scope["__builtins__"] = vars(builtins) | {"__import__": partial(importing, self.views)}
        result = self.function(value, scope)
        for name in names_in(value) & value.__globals__.keys():
            scope[name] = self.named(value.__globals__[name], value)
        for path in imports_of(value):
            if path in sys.modules and not is_peer_path(path):
                self.view(sys.modules[path], value)
        return result

    def kept_bases(self, value: type) -> list[type]:
        # BoTorch's mixins serve its own posterior(), which a covary model does not have.
        return [base for base in value.__bases__ if not is_botorch_mixin(base)]

    def rebuilt_class(self, value: type) -> Any:
        kept = self.kept_bases(value)
        bases = tuple(dict.fromkeys(self(base) for base in kept))
        if id(value) in self.memo:  # a base's method has named this class
            return self(value)
        for old in kept:
            if not isinstance(self(old), type):
                raise ConversionError(f"covary has no class for its base {home_of(old)}.{old.__name__}.")
        own = type(value) if is_innocent(type(value)) else self(type(value))
        kinds = [kind for kind in (*map(type, bases), own) if isinstance(kind, type)]
        meta = _picklable(max(kinds, key=lambda kind: len(kind.__mro__)))
        header = {"__module__": value.__module__, "__qualname__": value.__qualname__, "_converted_with": self.token}
        try:
            result = self.keep(value, meta(value.__name__, bases, header))
        except TypeError as error:
            raise ConversionError(f"{value.__name__} cannot be built over covary's classes: {error}") from error
        slots = vars(value).get("__slots__", ())
        for name, member in vars(value).items():
            if name not in _MADE_BY_PYTHON and name not in slots:
                setattr(result, name, self.member(name, member))
        return abc.update_abstractmethods(result)

    def member(self, name: str, value: Any) -> Any:
        return self.named(value)


def is_botorch_mixin(kind: type) -> bool:
    return home_of(kind) in ("botorch.models.model", "botorch.models.gpytorch")


# A rebuilt class is pickled as its source's name, and is rebuilt on loading.


class _Token:
    """Shared by classes that were rebuilt together. It loads as one new `Rebinder`, so that they are again."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Rebinder, ()


@cache
def _picklable(meta: type) -> Any:
    """A metaclass like ``meta``, whose classes pickle by `_by_name`. All share one base, so they can be mixed."""
    if meta in copyreg.dispatch_table:
        return meta
    bases: tuple[type, ...] = (type,)
    if meta is not type:
        bases = (_picklable(type), meta) if meta is abc.ABCMeta else (meta, _picklable(type))
    made = type("Rebuilt", bases, {})
    copyreg.pickle(made, _by_name)
    return made


def _by_name(kind: Any) -> Any:
    if "_converted_with" not in vars(kind):  # someone's subclass of a rebuilt class
        return kind.__qualname__
    if "<locals>" in kind.__qualname__:
        raise pickle.PicklingError(f"{kind.__qualname__} is defined inside a function. Save the state_dict instead.")
    return _loaded, (kind._converted_with, kind.__module__, kind.__qualname__)


def _loaded(rebinder: Rebinder, module: str, name: str) -> type:
    return rebinder(reduce(getattr, name.split("."), import_module(module)))
