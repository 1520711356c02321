"""A copier that also makes new classes and functions, so that their code refers to the copies."""

import abc
import copyreg
import enum
import pickle
from collections.abc import Callable
from functools import cache, cached_property, partial, reduce
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from covary._runtime.copying.copier import Copier
from covary._runtime.copying.origins import Missing, is_gpytorch, module_name_of, package_of
from covary._runtime.copying.reach import attributes_of, is_plain_library, names_in
from covary.errors import ConversionError

_MADE_BY_PYTHON = {"__dict__", "__weakref__", "__slots__", "__abstractmethods__", "_abc_impl", "_converted_with"}


class Rebuilder(Copier, abc.ABC):
    """Copies a model, and rebuilds each class and function for which `affects` is true. Code objects are shared.

    Attributes:
        unaffected: What `affects` has searched without a find, by id.
        views: Stand-ins for the user's Python modules, by name. See `view`.
        token: Pickled with each rebuilt class, it loads as the function that rebuilds the class from its source.
            If None, a class is pickled as its source is.
    """

    def __init__(self) -> None:
        super().__init__()
        self.unaffected: dict[int, Any] = {}
        self.views: dict[str, ModuleType] = {}
        self.filled: set[tuple[str, str, int]] = set()
        self.token: Any = None

    @abc.abstractmethod
    def affects(self, thing: Any) -> bool:
        """Whether a class, function or global must be replaced, and cannot be shared with the original."""

    @abc.abstractmethod
    def rebuilt_function(self, value: FunctionType) -> FunctionType:
        """The same code, with new globals and a new closure."""

    def kept_bases(self, value: type) -> list[type]:
        """The bases whose copies the rebuilt class derives from."""
        return list(value.__bases__)

    def made(self, value: Any) -> Any:
        if isinstance(value, enum.Enum | enum.EnumType):  # constants, which are compared by identity
            return value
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

    def named(self, value: Any, function: FunctionType | None = None) -> Any:
        if isinstance(value, ModuleType) and not is_gpytorch(value):
            return value if function is None else self.view(value, function)
        try:
            return self(value) if self.affects(value) else value
        except ConversionError as error:
            self.memo.pop(id(value), None)
            return Missing(str(error))

    def view(self, module: ModuleType, function: FunctionType) -> ModuleType:
        """A stand-in for a user's Python module, in which whatever ``function`` may read is rebuilt."""
        if is_plain_library(module):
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

    def rebuilt_class(self, value: type) -> Any:
        """A new class of the same name, with rebuilt bases and members."""
        kept = self.kept_bases(value)
        bases = tuple(dict.fromkeys(self(base) for base in kept))
        if id(value) in self.memo:  # a base's method has named this class
            return self(value)
        for old in kept:
            if not isinstance(self(old), type):
                raise ConversionError(f"covary has no class for its base {module_name_of(old)}.{old.__name__}.")
        own = type(value) if is_plain_library(type(value)) else self(type(value))
        kinds = [kind for kind in (*map(type, bases), own) if isinstance(kind, type)]
        meta = _picklable(max(kinds, key=lambda kind: len(kind.__mro__)))
        token = self.token or vars(value).get("_converted_with")
        header = {"__module__": value.__module__, "__qualname__": value.__qualname__, "_converted_with": token}
        if any(_hears_of_subclasses(ancestor) for base in bases for ancestor in base.__mro__):
            # It has run for the source already. A registry would count the class twice, or miss its keywords.
            bases = type("Unannounced", (), {"__slots__": (), "__init_subclass__": lambda cls: None}), *bases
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
        """What a rebuilt class gets for its source's attribute ``name``."""
        return self.named(value)


def _hears_of_subclasses(kind: type) -> bool:
    return "__init_subclass__" in vars(kind) and package_of(kind) not in ("builtins", "covary", "torch")


# A rebuilt class is pickled as its source's name, and is rebuilt on loading.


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
    """The pickle recipe for a class whose metaclass is `_picklable`."""
    if "_converted_with" not in vars(kind):  # someone's subclass of a rebuilt class
        return kind.__qualname__
    if "<locals>" in kind.__qualname__:
        raise pickle.PicklingError(f"{kind.__qualname__} is defined inside a function. Save the state_dict instead.")
    return _loaded, (kind._converted_with, kind.__module__, kind.__qualname__)


def _loaded(rebuild: Callable[[type], type] | None, module: str, name: str) -> type:
    source: Any = reduce(getattr, name.split("."), import_module(module))
    return source if rebuild is None else rebuild(source)
