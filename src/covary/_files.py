"""Writing a file so that a failure loses nothing."""

import errno
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_HIDDEN = ".covary-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that takes the place of ``path`` in one step, and only if the block succeeds.

    Any ``<name>.<eight hex digits>.data`` written beside the draft goes first, and replaces those of the old file.
    """
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    if path.exists() and not path.is_file():  # renaming would put a file in the place of /dev/null
        raise OSError(f"Cannot write {path}: it is not a regular file.")
    with naming(path), _workspace(target) as folder:
        draft = Path(folder, target.stem + path.suffix.lower())
        yield draft
        _put_in_place(draft, target)


def _put_in_place(draft: Path, target: Path) -> None:
    companions = {file: target.with_name(file.name) for file in draft.parent.iterdir() if file != draft}
    for file in (*companions, draft):
        with file.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():  # a model holds its training inputs, so a private file stays private
            shutil.copymode(target, file)
    pattern = re.compile(re.escape(draft.name) + r"\.[0-9a-f]{8}\.data")
    outdated = [old for old in target.parent.iterdir() if pattern.fullmatch(old.name)]
    try:
        for file, destination in companions.items():
            file.replace(destination)
        draft.replace(target)
    finally:  # however far that got, only the companions of the file that is now in place stay
        for unused in companions.values() if draft.exists() else outdated:
            unused.unlink(missing_ok=True)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Say which file could not be written. A full disk names none, and a draft's name would mean nothing."""
    try:
        yield
    except OSError as error:
        unnamed = error.filename is None and error.errno in _FULL
        if error.errno and (unnamed or _HIDDEN in str(error.filename)):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise


@contextmanager
def _workspace(target: Path) -> Iterator[str]:
    """A folder beside the target, locked while it is in use. Those that killed writers left are unlocked, and go."""
    prefix = f"{_HIDDEN}{zlib.crc32(os.fsencode(target.name)):08x}-"
    for old in target.parent.glob(prefix + "*"):
        with ExitStack() as held:
            if _locked(old, held, wait=False):
                shutil.rmtree(old, ignore_errors=True)
    while True:
        with ExitStack() as held, tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as folder:
            _locked(folder, held, wait=True)
            if os.path.isdir(folder):  # another writer may have cleared it away before it was locked
                yield folder
                return


def _locked(folder: str | Path, held: ExitStack, wait: bool) -> bool:
    """Whether a lock was taken, which lasts as long as ``held`` and the process. Not every system has them."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            held.callback(os.close, handle := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False
