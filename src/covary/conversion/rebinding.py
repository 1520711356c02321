"""The user's functions and classes again, with every name for something of GPyTorch's bound to ours.

The code objects are the same. Only what leads to GPyTorch, or to a part of the model, is rebuilt.
"""

import abc
import builtins
import copyreg
import dis
import pickle
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial, reduce
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch

from covary.conversion.copying import Copier, contents
from covary.conversion.names import counterpart, home_of, importing, is_peer, is_peer_path, package_of
from covary.errors import ConversionError
from covary.utils.memoize import cached

_INNOCENT = {"covary", "numpy", "scipy", "torch"}
_MADE_BY_PYTHON = {"__dict__", "__weakref__", "__slots__", "__abstractmethods__", "_abc_impl", "_converted_with"}


class Missing:
    """Stands for what has no counterpart, so that only code which runs is refused."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConversionError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else ConversionError(self._message)


def _is_innocent(thing: Any) -> bool:
    """Whether it comes from a library that knows nothing of GPyTorch, so that its code need not be searched."""
    return _is_innocent_package(package_of(thing), len(sys.modules))


@lru_cache(256)
def _is_innocent_package(package: str, loaded: int) -> bool:
    """``loaded`` counts Python's modules, since the answer may change with each import."""
    file = None if package == "__main__" else getattr(sys.modules.get(package), "__file__", None)
    if package in sys.stdlib_module_names and package != "__main__":  # a user's file may shadow one
        return file is None or file.startswith(sysconfig.get_path("stdlib"))
    if package in _INNOCENT or not (file and {"site-packages", "dist-packages"} & set(Path(file).parts)):
        return package in _INNOCENT
    own = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    found = (item for module in own for item in list(getattr(module, "__dict__", {}).values()))
    return not any(issubclass(type(item), type | ModuleType | FunctionType) and is_peer(item) for item in found)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _names(function: FunctionType) -> set[str]:
    """The globals and attributes that it may read, by name or through ``getattr``."""
    words = (word for code in _codes(function.__code__) for word in (*code.co_names, *code.co_consts))
    return {word for word in words if isinstance(word, str) and word.isidentifier() and not word.startswith("__")}


def _imports(function: FunctionType) -> Iterator[str]:
    """The modules that it imports when it runs, each after its package."""
    for code in _codes(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError, TypeError):
                    path = resolve_name("." * level.argval + step.argval, function.__globals__.get("__package__"))
                    yield from (path.partition(".")[0], path)


def _attributes(module: ModuleType, names: set[str]) -> dict[str, Any]:
    return {} if _is_innocent(module) else {name: vars(module)[name] for name in names & vars(module).keys()}


def _referred_to(thing: Any) -> Iterable[Any]:
    if isinstance(thing, FunctionType):
        found = [item for cell in thing.__closure__ or () for item in contents(cell)]
        found += [thing.__defaults__, thing.__kwdefaults__]
        if not _is_innocent(thing):
            names = _names(thing)
            found += [thing.__globals__.get(name) for name in names]
            found += [sys.modules.get("gpytorch" if is_peer_path(path) else path) for path in _imports(thing)]
            modules = {id(item) for item in found}
            for item in found:  # which grows, to follow helpers.kernels.Mine
                if isinstance(item, ModuleType) and not is_peer(item):
                    parts = [part for part in _attributes(item, names).values() if id(part) not in modules]
                    modules |= set(map(id, parts))
                    found += parts
        return found
    if isinstance(thing, type):
        return thing.__bases__ if _is_innocent(thing) else (*thing.__bases__, *vars(thing).values())
    if isinstance(thing, dict):
        return [*thing.keys(), *thing.values()]
    if isinstance(thing, tuple | list | set | frozenset):
        return thing
    if isinstance(thing, property | cached_property | staticmethod | classmethod | MethodType | partial):
        slots = ("fget", "fset", "fdel", "func", "args", "keywords", "__func__", "__self__")
        return [getattr(thing, slot, None) for slot in slots]
    if isinstance(thing, ModuleType | Missing):
        return ()
    opened = isinstance(thing, torch.nn.Module | SimpleNamespace) or not _is_innocent(thing)
    return [type(thing), *getattr(thing, "__dict__", {}).values()] if opened else ()


class Rebinder(Copier):
    """Copies a model, whose modules and tensors have the ids ``owned``, and rebuilds the code that it can reach."""

    def __init__(self, owned: Iterable[int] = ()) -> None:
        super().__init__()
        self.owned, self.unaffected = set(owned), dict[int, Any]()
        self.views: dict[str, ModuleType] = {}
        self.filled: set[tuple[str, str]] = set()
        self.token = _Token()

    def affects(self, thing: Any) -> bool:
        """Whether anything that it refers to, however remotely, is GPyTorch's or the model's."""
        seen, pending = {id(thing): thing}, [thing]
        while pending:
            item = pending.pop()
            if id(item) in self.owned or is_peer(item):
                return True
            fresh = {id(part): part for part in _referred_to(item) if id(part) not in seen}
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
        if _is_innocent(module):
            return module
        if module.__name__ not in self.views:
            self.views[module.__name__] = ModuleType(module.__name__)
            vars(self.views[module.__name__])["__getattr__"] = partial(getattr, module)
        view = self.views[module.__name__]
        for name, item in _attributes(module, _names(function)).items():
            mark = (module.__name__, f"{name} {id(function)}")
            if mark not in self.filled:
                self.filled.add(mark)
                setattr(view, name, self.named(item, function))
        return view

    def rebuilt_function(self, value: FunctionType) -> FunctionType:
        if _is_innocent(value):  # a decorator's wrapper
            return self.function(value, value.__globals__)
        scope = {name: value.__globals__.get(name) for name in ("__name__", "__package__", "__file__")}
        scope["__builtins__"] = vars(builtins) | {"__import__": partial(importing, self.views)}
        result = self.function(value, scope)
        for name in _names(value) & value.__globals__.keys():
            scope[name] = self.named(value.__globals__[name], value)
        for path in _imports(value):
            if path in sys.modules and not is_peer_path(path):
                self.view(sys.modules[path], value)
        return result

    def rebuilt_class(self, value: type) -> Any:
        # BoTorch's mixins serve its own posterior(), which a covary model does not have.
        kept = [base for base in value.__bases__ if not is_botorch_mixin(base)]
        bases = tuple(dict.fromkeys(self(base) for base in kept))
        if id(value) in self.memo:  # a base's method has named this class
            return self(value)
        for old in kept:
            if not isinstance(self(old), type):
                raise ConversionError(f"covary has no class for its base {home_of(old)}.{old.__name__}.")
        own = type(value) if _is_innocent(type(value)) else self(type(value))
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
                setattr(result, name, self.named(member))
        return abc.update_abstractmethods(result)


def is_botorch_mixin(kind: type) -> bool:
    return home_of(kind) in ("botorch.models.model", "botorch.models.gpytorch")


# A rebuilt class is pickled as its source's name, and is rebuilt on loading.


class _Token:
    """Shared by classes that were rebuilt together. It loads as one new `Rebinder`, so that they are again."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Rebinder, ()


@cache
def _picklable(meta: type) -> Any:
    if meta in copyreg.dispatch_table:
        return meta
    plain = meta in (type, abc.ABCMeta)
    if plain and meta is not type:
        return _register(type("Rebuilt", (_picklable(type), meta), {}))
    return _register(type("Rebuilt", (meta,) if plain else (meta, _picklable(type)), {}))


def _register(meta: Any) -> Any:
    copyreg.pickle(meta, _by_name)
    return meta


def _by_name(kind: Any) -> Any:
    if "_converted_with" not in vars(kind):  # someone's subclass of a rebuilt class
        return kind.__qualname__
    if "<locals>" in kind.__qualname__:
        raise pickle.PicklingError(f"{kind.__qualname__} is defined inside a function. Save the state_dict instead.")
    return _loaded, (kind._converted_with, kind.__module__, kind.__qualname__)


def _loaded(rebinder: Rebinder, module: str, name: str) -> type:
    return rebinder(reduce(getattr, name.split("."), import_module(module)))
