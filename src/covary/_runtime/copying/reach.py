"""What a function, a class or an object refers to, found without running it."""

import dis
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial, partialmethod, singledispatchmethod
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from covary._runtime.copying.copier import contents
from covary._runtime.copying.origins import Missing, is_gpytorch, is_gpytorch_path, package_of

_PLAIN_LIBRARIES = {"covary", "numpy", "scipy", "torch"}


def is_plain_library(thing: Any) -> bool:
    """Whether it comes from a library that knows nothing of GPyTorch, so that its code need not be searched."""
    return _is_plain_package(package_of(thing), len(sys.modules))


@lru_cache(256)
def _is_plain_package(package: str, loaded: int) -> bool:
    """``loaded`` counts the imported modules. It is in the cache key, since an import may change the answer."""
    file = None if package == "__main__" else getattr(sys.modules.get(package), "__file__", None)
    if package in sys.stdlib_module_names and package != "__main__":  # a user's file may shadow one
        return file is None or file.startswith(sysconfig.get_path("stdlib"))
    if package in _PLAIN_LIBRARIES:
        return True
    if not (file and {"site-packages", "dist-packages"} & set(Path(file).parts)):  # the user's own
        return False
    own = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    found = (item for module in own for item in list(getattr(module, "__dict__", {}).values()))
    return not any(issubclass(type(item), type | ModuleType | FunctionType) and is_gpytorch(item) for item in found)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """A code object, and those of the functions, lambdas and comprehensions nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def names_in(function: FunctionType) -> set[str]:
    """The names of the globals and attributes that a function may read, directly or through ``getattr``."""
    words = (word for code in codes_in(function.__code__) for word in (*code.co_names, *code.co_consts))
    return {word for word in words if isinstance(word, str) and word.isidentifier() and not word.startswith("__")}


def imports_of(function: FunctionType) -> Iterator[str]:
    """The modules that a function imports when it runs, each preceded by its top-level package."""
    for code in codes_in(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError, TypeError):
                    path = resolve_name("." * level.argval + step.argval, function.__globals__.get("__package__"))
                    yield from (path.partition(".")[0], path)


def attributes_of(module: ModuleType, names: set[str]) -> dict[str, Any]:
    """Those of the names that a Python module defines, with their values. None are given for a plain library."""
    return {} if is_plain_library(module) else {name: vars(module)[name] for name in names & vars(module).keys()}


def _read_by(function: FunctionType, captured: list[Any]) -> list[Any]:
    """A function's ``captured`` values, the globals and modules that it names, and what it names in those modules."""
    names = names_in(function)
    found = captured + [function.__globals__.get(name) for name in names]
    found += [sys.modules.get("gpytorch" if is_gpytorch_path(path) else path) for path in imports_of(function)]
    seen = set(map(id, found))
    for item in found:  # the list grows, so that a path such as helpers.kernels.Mine is followed to its end
        if isinstance(item, ModuleType) and not is_gpytorch(item):
            parts = [part for part in attributes_of(item, names).values() if id(part) not in seen]
            seen |= set(map(id, parts))
            found += parts
    return found


def referred_to(thing: Any) -> Iterable[Any]:
    """The objects that a function, class, container or instance refers to directly."""
    if isinstance(thing, FunctionType):
        captured = [item for cell in thing.__closure__ or () for item in contents(cell)]
        captured += [thing.__defaults__, thing.__kwdefaults__]
        return captured if is_plain_library(thing) else _read_by(thing, captured)
    if isinstance(thing, type):
        return thing.__bases__ if is_plain_library(thing) else (*thing.__bases__, *vars(thing).values())
    if isinstance(thing, dict):
        return [*thing.keys(), *thing.values()]
    if isinstance(thing, tuple | list | set | frozenset):
        return thing
    if isinstance(thing, singledispatchmethod):
        return list(thing.dispatcher.registry.values())
    if isinstance(
        thing, property | cached_property | staticmethod | classmethod | MethodType | partial | partialmethod
    ):
        slots = ("fget", "fset", "fdel", "func", "args", "keywords", "__func__", "__self__")
        return [getattr(thing, slot, None) for slot in slots]
    if isinstance(thing, ModuleType | Missing):
        return ()
    opened = isinstance(thing, torch.nn.Module | SimpleNamespace) or not is_plain_library(thing)
    return [type(thing), *getattr(thing, "__dict__", {}).values()] if opened else ()
