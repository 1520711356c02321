"""What all the formats share: a file's interface, and how a format is described."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary.deploy.inputs import Shape

Runner = Callable[..., Any]

METADATA = "covary"


class Signature(NamedTuple):
    """A file's interface: example inputs to trace with, their shapes, the outputs' names, and JSON metadata."""

    example: tuple[Tensor, ...]
    inputs: dict[str, Shape]
    """Shapes, with a name for each free size."""
    outputs: list[str]
    metadata: str

    def dynamic_shapes(self, module: torch.nn.Module) -> tuple[Any, ...]:
        """The free sizes, as ``torch.export`` takes them for this module."""
        free = {size: torch.export.Dim(size) for shape in self.inputs.values() for size in shape if type(size) is str}
        shapes = tuple({i: free[s] for i, s in enumerate(shape) if s in free} for shape in self.inputs.values())
        flat = len(shapes) <= 3 or isinstance(module, torch.fx.GraphModule)
        return shapes if flat else (*shapes[:3], shapes[3:])  # as Flat.forward takes them


class Format(NamedTuple):
    """How to write and reload one kind of file, which packages that ``needs``, and whether it rounds Python floats."""

    runtime: str
    write: Callable[[torch.nn.Module, Signature, Path], None]
    load: Callable[[Path], Runner]
    needs: Sequence[str] = ()
    rounds_numbers: bool = False


@contextmanager
def buffered(path: Path) -> Iterator[io.BytesIO]:
    """A buffer that is written to ``path`` at the end. On a full disk torch's own writer would abort the process."""
    yield (file := io.BytesIO())
    path.write_bytes(file.getbuffer())
