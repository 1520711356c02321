"""Finding the user's line in a stack, live or as a graph recorded it."""

import linecache
import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

from covary.inspection.report import Source

_HERE = Path(__file__).parent
_STANDARD = sysconfig.get_path("stdlib")
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]([^/\\.]+)")
_TRACED = re.compile(r"^(.+)\((\d+)\): \S+$", re.MULTILINE)
_TRACEBACK = re.compile(r'File "(.+)", line (\d+)')


def library_of(file: str) -> str | None:
    """The package that a file belongs to, or None for the user's own."""
    if installed := _INSTALLED.search(file):
        return installed[1]
    if file.startswith(f"{_HERE.parent}{_HERE.anchor[-1]}"):
        return "covary"
    return "python" if file.startswith((_STANDARD, "<frozen")) else None


def chosen(stack: Iterable[tuple[str, int]], read: bool = True) -> Source | None:
    """From a stack that starts with the innermost call: the user's line, or failing that a library's."""
    frames = [(file, line, library_of(file)) for file, line in stack]
    frames = [frame for frame in frames if frame[2] not in ("torch", "python")] or frames
    if not frames:
        return None
    file, line, _ = next((frame for frame in frames if frame[2] is None), frames[0])
    return Source(file, line, linecache.getline(file, line).strip() if read else "", frames[0][2])


def live_stack(frame: FrameType | None, outermost: FrameType) -> Iterator[tuple[str, int]]:
    while frame is not None and frame is not outermost:
        if not frame.f_code.co_filename.startswith(str(_HERE)):
            yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def recorded(text: str | None, read: bool = True) -> Source | None:
    """From the tracer's stack or a Python traceback. A file's word is no reason to ``read`` another file."""
    found = _TRACED.findall(text or "") or _TRACEBACK.findall(text or "")[::-1]
    return chosen(((file, int(line)) for file, line in found), read)
