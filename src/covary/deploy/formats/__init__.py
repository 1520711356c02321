"""The file formats: how a module is written to each, and how the file is run again in its real runtime."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from torch.backends import opt_einsum

from covary._runtime.exclusion import exclusively
from covary._runtime.extras import require
from covary.deploy.formats import c_file, onnx_file, program, torchscript
from covary.deploy.formats.base import Format

_FORMATS = {".onnx": onnx_file.FORMAT, ".pt": torchscript.FORMAT, ".pt2": program.FORMAT, ".c": c_file.FORMAT}


def format_of(path: Path) -> Format:
    """The format for the path's ending. Raises if there is none, or if a package that it needs is missing."""
    found = _FORMATS.get(path.suffix.lower())
    if found is None:
        raise ValueError(f"Cannot tell the format of {path.name!r}: the name must end in {', '.join(_FORMATS)}.")
    if any("\ud800" <= letter <= "\udfff" for letter in str(path.resolve())):
        raise ValueError(f"No runtime opens {str(path)!a}, whose path is not valid UTF-8. Choose another.")
    for name in found.needs:
        require(name, found.extra, f"Exporting to {path.suffix}")
    return found


def einsum_in_order() -> AbstractContextManager[None]:
    """Contract from left to right. The search for a better order reads the number of rows, and so would fix it."""
    return opt_einsum.flags(enabled=False) if opt_einsum.enabled else nullcontext()


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the exporters' warnings and logs. What matters about the file is measured afterwards."""
    logger = logging.getLogger("torch.onnx")
    with exclusively():
        for category in (DeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", category)
        warnings.filterwarnings("ignore", module=r"torch\.(onnx|export|_export)")
        warnings.filterwarnings("ignore", "The TorchScript type system")
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(level)
