"""Torch's zip archives, and the pickles in them as plain data."""

import io
import pickle
import zipfile
from collections.abc import Iterator
from typing import Any

_LARGEST_ENTRY = 2**30  # only code and descriptions are read, never a tensor's data


class Unreadable(Exception):
    """Why a file cannot be inspected, as the rest of a sentence that starts with its name."""


class Inert:
    """A harmless substitute for any class or function that a pickle names. It only stores its arguments."""

    origin = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """An ``OrderedDict`` is filled this way."""


class _Unpickler(pickle._Unpickler):  # the one in C allocates as much as a damaged memo index asks for
    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"origin": f"{module}.{name}"})

    def persistent_load(self, key: Any) -> Any:
        return key


class Archive:
    """The entries of a zip file, without the one folder that torch puts them in."""

    def __init__(self, zipped: zipfile.ZipFile) -> None:
        self._zipped = zipped
        entries = [entry for entry in zipped.infolist() if not entry.is_dir()]
        rooted = len({entry.filename.partition("/")[0] for entry in entries}) == 1
        self._entries = {entry.filename.split("/", 1 if rooted else 0)[-1]: entry for entry in entries}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def read(self, name: str) -> bytes:
        if name not in self:
            raise Unreadable(f"is damaged: it lacks {name}")
        entry = self._entries[name]
        if entry.file_size > _LARGEST_ENTRY:
            raise Unreadable(f"is too large to read: {name} unpacks to {entry.file_size:,} bytes")
        with self._zipped.open(entry) as file:
            return file.read(entry.file_size)

    def unpickled(self, name: str) -> Any:
        return _Unpickler(io.BytesIO(self.read(name)), errors="replace").load()
