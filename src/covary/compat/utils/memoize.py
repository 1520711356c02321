"""Caching a method's results on its object, for users' own modules. covary's models do not use it."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

from covary.errors import CachingError

__all__ = [
    "add_to_cache",
    "cached",
    "clear_cache_hook",
    "get_from_cache",
    "pop_from_cache",
    "pop_from_cache_ignore_args",
]


def _store(obj: Any) -> dict[Any, Any]:
    return vars(obj).setdefault("_memoize_cache", {})


def _key(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return name, args, pickle.dumps(kwargs)


def _present(obj: Any, name: str, key: Any) -> Any:
    if key not in _store(obj):
        raise CachingError(f"This {type(obj).__name__} has nothing cached as {name!r} for these arguments.")
    return key


def cached(method: Callable[..., Any] | None = None, name: str | None = None, ignore_args: bool = False) -> Any:
    """A decorator that computes a method once for each set of arguments.

    Args:
        method: The method, if the decorator is used without parentheses.
        name: The name of its entries in the cache. By default, the method's qualified name.
        ignore_args: Whether to compute it once in all, whatever the arguments.

    Returns:
        The caching method, or without ``method`` a decorator.
    """
    if method is None:
        return functools.partial(cached, name=name, ignore_args=ignore_args)
    label = method.__qualname__ if name is None else name

    @functools.wraps(method)
    def remembered(self: Any, *args: Any, **kwargs: Any) -> Any:
        key = label if ignore_args else _key(label, args, kwargs)
        if key not in _store(self):
            value = method(self, *args, **kwargs)
            _store(self)[key] = value
        return _store(self)[key]

    return remembered


def add_to_cache(obj: Any, name: str, val: Any, *args: Any, **kwargs: Any) -> Any:
    """Store a value as if a `cached` method had returned it.

    Args:
        obj: The object that holds the cache.
        name: The entry's name.
        val: The value.
        *args: The positional arguments that are part of the key.
        **kwargs: The keyword arguments that are part of the key.

    Returns:
        ``val``.
    """
    _store(obj)[_key(name, args, kwargs)] = val
    return val


def get_from_cache(obj: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Look up a cached value.

    Args:
        obj: The object that holds the cache.
        name: The entry's name.
        *args: The positional arguments that are part of the key.
        **kwargs: The keyword arguments that are part of the key.

    Returns:
        The value.

    Raises:
        CachingError: If there is no such entry.
    """
    return _store(obj)[_present(obj, name, _key(name, args, kwargs))]


def pop_from_cache(obj: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Remove a cached value.

    Args:
        obj: The object that holds the cache.
        name: The entry's name.
        *args: The positional arguments that are part of the key.
        **kwargs: The keyword arguments that are part of the key.

    Returns:
        The value.

    Raises:
        CachingError: If there is no such entry.
    """
    return _store(obj).pop(_present(obj, name, _key(name, args, kwargs)))


def pop_from_cache_ignore_args(obj: Any, name: str) -> Any:
    """Remove a value that was cached with ``ignore_args=True``.

    Args:
        obj: The object that holds the cache.
        name: The entry's name.

    Returns:
        The value.

    Raises:
        CachingError: If there is no such entry.
    """
    return _store(obj).pop(_present(obj, name, name))


def clear_cache_hook(module: Any, *args: Any, **kwargs: Any) -> None:
    """Empty an object's cache. It can be registered as any of torch's hooks.

    Args:
        module: The object that holds the cache.
        *args: Unused.
        **kwargs: Unused.
    """
    vars(module)["_memoize_cache"] = {}
