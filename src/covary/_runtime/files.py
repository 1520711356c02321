"""Atomic writes: a failure keeps the old file, and a file of another kind is never replaced."""

import errno
import os
import re
import secrets
import shutil
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_HIDDEN = ".covary-"
_CANNOT_LOCK = OSError, NotImplementedError  # another writer has the lock, or the file system has no locks


class FileKind(NamedTuple):
    """A kind of output. It is recognized by content, since any file can have any name."""

    name: str
    """With its article, as in "a covary model"."""
    recognizes: Callable[[Path], bool]
    """Whether a file is of this kind. Any error but the system's own means that it is not."""

    @classmethod
    def starting_with(cls, name: str, pattern: bytes) -> Self:
        """Files whose first bytes match a regular expression."""

        def recognizes(path: Path) -> bool:
            with path.open("rb") as file:
                return re.match(pattern, file.read(4096), re.DOTALL) is not None

        return cls(name, recognizes)

    @classmethod
    def zip_with(cls, name: str, pattern: str) -> Self:
        """Zip archives with an entry whose name matches a regular expression."""

        def recognizes(path: Path) -> bool:
            with zipfile.ZipFile(path) as archive:
                return any(re.fullmatch(pattern, entry) for entry in archive.namelist())

        return cls(name, recognizes)


# These are here, and not with their writers, so that a command can check its outputs before it imports torch.
MODEL = FileKind.starting_with("a covary model", rb'.{8}\{"__metadata__":\{("sha256":"\w*",)?"covary":')
CHECKPOINT = FileKind.zip_with("a checkpoint", r"fit\.json")
EXPORTS = {
    # ONNX has no signature, but starts with its version and then another of the model's fields.
    ".onnx": FileKind.starting_with("an ONNX file", rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]"),
    ".pt": FileKind.zip_with("a TorchScript file", r"[^/]*/constants\.pkl"),  # torch.save writes no such entry
    ".pt2": FileKind.zip_with("a torch.export file", r"([^/]*/)?(models/[^/]*|serialized_exported_program)\.json"),
    ".c": FileKind.starting_with("a C file that covary wrote", rb"/\* Written by covary"),
}
C_HEADER = FileKind.starting_with("a C header that covary wrote", rb"/\* Written by covary")


def require_replaceable(path: Path, kind: FileKind) -> Path:
    """The file that ``path`` leads to. Raises an ``OSError`` unless that is absent, empty or of this kind."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    # Renaming would put a file in the place of /dev/null. A pipe behind /dev/stdout has no real path.
    if (os.path.lexists(target) or path.exists()) and not target.is_file():
        raise OSError(f"Cannot write {path}: it is not a regular file.")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"Cannot write {path}: the folder {target.parent} is read-only.")
    if target.exists() and target.stat().st_size and not _is_of_kind(target, kind):
        subject = f"it leads to {target}, which" if path.is_symlink() else "it exists, and"
        raise FileExistsError(f"Cannot write {path}: {subject} is not {kind.name}. Choose another name, or delete it.")
    return target


def _is_of_kind(path: Path, kind: FileKind) -> bool:
    try:
        return kind.recognizes(path)
    except PermissionError:
        raise
    except Exception:  # a parser may trip over a foreign file in any way
        return False


@contextmanager
def atomic_write(path: Path, kind: FileKind) -> Iterator[Path]:
    """Yield a draft path, which replaces ``path`` in one rename if the block succeeds.

    Raises an ``OSError`` if ``path`` holds a file of another ``kind``. Files named ``<name>.<eight hex digits>.data``
    beside the draft, which are ONNX's external data, are moved first. Those that the old file refers to are removed.
    """
    target = require_replaceable(path, kind)
    with naming_write_errors(path), _draft_folder(target) as folder:
        draft = folder / (target.stem + path.suffix.lower())
        yield draft
        require_replaceable(target, kind)  # a file may have appeared meanwhile
        _put_in_place(draft, target)


@contextmanager
def atomic_pair(path: Path, kind: FileKind, other: Path, other_kind: FileKind) -> Iterator[Path]:
    """`atomic_write` of two files, which replaces both or neither. The second draft has the ending of ``other``."""
    target, beside = require_replaceable(path, kind), require_replaceable(other, other_kind)
    with naming_write_errors(other), _draft_folder(beside) as folder:
        old, written = folder / "old", None
        if beside.exists():  # copied now, so that putting it back needs no room
            shutil.copy2(beside, old)
        try:
            with atomic_write(path, kind) as draft:
                yield draft
                with atomic_write(other, other_kind) as second:
                    shutil.move(draft.with_suffix(other.suffix), second)
                    written = draft.stat(), second.stat()
        except BaseException:
            if written and _is_file(beside, written[1]) and not _is_file(target, written[0]):
                old.replace(beside) if old.exists() else beside.unlink()
            raise


def _is_file(path: Path, status: os.stat_result) -> bool:
    return path.exists() and os.path.samestat(path.stat(), status)


def _put_in_place(draft: Path, target: Path) -> None:
    companions = {file: target.with_name(file.name) for file in draft.parent.iterdir() if file != draft}
    for file in (*companions, draft):
        with file.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():  # a model holds its training inputs, so a private file stays private
            shutil.copymode(target, file)
    pattern = re.compile(re.escape(draft.name) + r"\.[0-9a-f]{8}\.data")
    similar = [old for old in target.parent.iterdir() if pattern.fullmatch(old.name) and target.exists()]
    outdated = [old for old in similar if os.fsencode(old.name) in target.read_bytes()]
    try:
        for file, destination in companions.items():
            file.replace(destination)
        draft.replace(target)
    finally:  # however far that got, only the companions of the file that is now in place stay
        for unused in companions.values() if draft.exists() else outdated:
            unused.unlink(missing_ok=True)


@contextmanager
def naming_write_errors(path: Path) -> Iterator[None]:
    """Make an ``OSError`` name ``path``. A full disk names no file, and a draft's name would mean nothing."""
    try:
        yield
    except OSError as error:
        unnamed = error.filename is None and error.errno in _FULL
        if error.errno and (unnamed or _HIDDEN in str(error.filename)):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise


@contextmanager
def _draft_folder(target: Path) -> Iterator[Path]:
    """An empty folder beside the target, locked while in use. Unlocked ones, which killed writers left, are removed."""
    from filelock import FileLock  # slow to import

    prefix = f"{_HIDDEN}{zlib.crc32(os.fsencode(target.name)):08x}-"
    # A writer makes "draft" only once it holds the lock, so one that is just starting is never swept away.
    for old in target.parent.glob(prefix + "*"):
        with suppress(*_CANNOT_LOCK):
            if (old / "draft").is_dir() and not old.is_symlink():
                with FileLock(old / "lock", timeout=0):
                    pass  # Windows cannot delete it while it is held
                shutil.rmtree(old, ignore_errors=True)
    folder = target.with_name(prefix + secrets.token_hex(8))
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        # Not mkdtemp: on Windows a file that is renamed out of a private folder stays private.
        folder.mkdir(mode := 0o777 if sys.platform == "win32" else 0o700)
        with suppress(*_CANNOT_LOCK):
            stack.enter_context(FileLock(folder / "lock"))
        (folder / "draft").mkdir(mode)
        yield folder / "draft"
