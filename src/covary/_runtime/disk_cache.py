"""Machine code on disk, in Numba's usual folders.

Numba's own store notices only changes to a function's own file, and two processes can mix up the entries of its index.
Here a file is named by a digest of all that its code depends on, and appears in one step.
"""

import hashlib
import os
import pickle
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, serialize
from numba.core.runtime import rtsys

_PACKAGE = Path(__file__).parents[1]
_SHARED = "_runtime/jit.py", "_runtime/disk_cache.py", "solvers/compiled/*.py"


def disk_cache(function: Callable[..., Any], source: str = "") -> Any:
    """The cache of a function that has not been compiled yet; one that holds nothing if no folder can be written.

    Args:
        function: It may call what is in its own folder and in the `_SHARED` files. It gets a unique name.
        source: Its text, if that was generated.
    """
    try:
        files = [_digest_of(_PACKAGE, pattern) for pattern in _SHARED]
        files.append(_digest_of(Path(function.__code__.co_filename).parent, "*.py"))
        version = _digest(files, numba.__version__, llvmlite.__version__, sys.version)
        # The linker goes by name, and Numba's own numbering starts afresh in each process.
        function.__qualname__ = f"{function.__name__}_{_digest(source, function.__code__.co_firstlineno)}"
        return _Cache(function, version)
    except (OSError, RuntimeError):
        return caching.NullCache()


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@cache
def _digest_of(folder: Path, pattern: str) -> str:
    if not (files := sorted(folder.glob(pattern))):
        raise FileNotFoundError(folder)  # without the source, a change cannot be noticed
    return _digest(*[file.read_bytes() for file in files])


class _Cache(caching.FunctionCache):
    def __init__(self, function: Callable[..., Any], version: str) -> None:
        super().__init__(function)
        name = f"{function.__module__}.{function.__qualname__}.{sys.implementation.cache_tag}"
        self._cache_file: Any = _Store(Path(self.cache_path), name, version)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own first imports all that it needs to compile, which is most of the time of a process's first step.
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):  # a full disk costs only another compilation
            super().save_overload(signature, result)


class _Store:
    """A key holds the signature and the processor."""

    def __init__(self, folder: Path, name: str, version: str) -> None:
        self.folder, self.name, self.version = folder, name, version

    def _path(self, key: Any) -> Path:
        return self.folder / f"{self.name}.{self.version}.{_digest(key)}.nbc"

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            stored = self._path(key).read_bytes()
            if hashlib.sha256(stored[32:]).digest() == stored[:32]:
                return pickle.loads(stored[32:])
        return None

    def save(self, key: Any, code: Any) -> None:
        for earlier in self.folder.glob(f"{self.name}.*.nbc"):
            if self.version not in earlier.name:
                earlier.unlink(missing_ok=True)
        payload, partial = serialize.dumps(code), self.folder / f"{secrets.token_hex(8)}.partial"
        try:
            partial.write_bytes(hashlib.sha256(payload).digest() + payload)
            os.replace(partial, self._path(key))
        finally:
            partial.unlink(missing_ok=True)
