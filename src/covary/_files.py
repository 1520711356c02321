"""Writing a file so that a failure loses nothing."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
    with tempfile.TemporaryDirectory(prefix=".covary-", dir=target.parent) as folder:
        draft = Path(folder, target.stem + path.suffix.lower())
        yield draft
        companion = re.compile(re.escape(draft.name) + r"\.[0-9a-f]{8}\.data")
        outdated = [old for old in target.parent.iterdir() if companion.fullmatch(old.name)]
        for file in sorted(draft.parent.iterdir(), key=draft.__eq__):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
            if target.exists():  # a model holds its training inputs, so a private file stays private
                shutil.copymode(target, file)
            file.replace(target if file == draft else target.with_name(file.name))
        for old in outdated:
            old.unlink()
