"""Finding the user's line in a stack, live or as a graph recorded it."""

import linecache
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from types import FrameType

from covary.inspection.records import Source

_HERE = Path(__file__).parent
_STANDARD = sysconfig.get_path("stdlib")
_GENERATED = ("<eval_with_key>", "torch/fx/")
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]([^/\\.]+)")
_TRACED = re.compile(r"^(\S.*)\((\d+)\): [\w<>]+$", re.MULTILINE)
_TRACEBACK = re.compile(r'File "(.+)", line (\d+).*(?:\n +(?! |File ")(.*))?')


@cache
def library_of(file: str) -> str | None:
    """The package that a file belongs to, or None for the user's own."""
    if installed := _INSTALLED.search(file):
        return installed[1]
    if file.startswith(f"{_HERE.parent}{os.sep}"):
        return "covary"
    return "python" if file.startswith((_STANDARD, "<frozen")) else None


def user_source(stack: Iterable[tuple[str, int]], quoted: Mapping[tuple[str, int], str] | None = None) -> Source | None:
    """From a stack that starts with the innermost call: the user's line, or failing that a library's.

    Its code is read from disk, unless the lines are ``quoted``.
    """
    frames = [(file, line, library_of(file)) for file, line in stack if not file.startswith(_GENERATED)]
    frames = [frame for frame in frames if frame[2] not in ("torch", "python")] or frames
    if not frames:
        return None
    file, line, _ = next((frame for frame in frames if frame[2] is None), frames[0])
    code = linecache.getline(file, line) if quoted is None else quoted.get((file, line), "")
    return Source(file, line, code.strip(), frames[0][2])


def live_stack(frame: FrameType | None, outermost: FrameType | None) -> Iterator[tuple[str, int]]:
    """The file and line of each frame from ``frame`` out to ``outermost``, without this package's own."""
    while frame is not None and frame is not outermost:
        if not frame.f_code.co_filename.startswith(str(_HERE)):
            yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def recorded(text: str | None, read: bool = True) -> Source | None:
    """The user's line in a tracer's stack or a traceback. Pass ``read=False`` for text from an untrusted file."""
    found = [(*frame, "") for frame in _TRACED.findall(text or "")] or _TRACEBACK.findall(text or "")[::-1]
    quoted = {(file, int(line)): code for file, line, code in found}
    return user_source(quoted, None if read else quoted)
