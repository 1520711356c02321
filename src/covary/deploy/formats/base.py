"""What all the formats share: a file's interface, and how a format is described."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary.deploy.blocks import Blocks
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
    blocks: Blocks
    """How to split the free sizes. It has no axes if the shapes are fixed."""
    name: str
    """The file's, without its ending."""
    model: str
    """The name of the model's class, for errors."""
    notes: Sequence[str]
    """What a caller must know about the inputs and outputs."""

    def dynamic_shapes(self, module: torch.nn.Module) -> tuple[Any, ...]:
        """The free sizes, as ``torch.export`` takes them for this module."""
        # The capture then takes no special path for 0 or 1, and a program still accepts them.
        names = {size for shape in self.inputs.values() for size in shape if isinstance(size, str)}
        free = {name: torch.export.Dim(name, min=2) for name in names}
        shapes = tuple({i: free[str(s)] for i, s in enumerate(shape) if s in free} for shape in self.inputs.values())
        flat = len(shapes) <= 3 or isinstance(module, torch.fx.GraphModule)
        return shapes if flat else (*shapes[:3], shapes[3:])  # as Flat.forward takes them


class Written(NamedTuple):
    """A file as its ``runtime`` has loaded it again. If it cannot be ``checked`` here, ``run`` stands in for it."""

    run: Runner
    runtime: str
    notes: Sequence[str] = ()
    checked: bool = True
    in_float32: Callable[[], Runner | None] | None = None
    """Loads it as a runtime does that has only float32. That is ``run`` itself if it has no float64."""


class Format(NamedTuple):
    """How to write one kind of file, the packages that this ``needs`` and their ``extra``."""

    runtime: str
    write: Callable[[torch.nn.Module, Signature, Path], Written]
    needs: Sequence[str] = ()
    extra: str = ""
    rounds_numbers: bool = False
    """Whether its exporter rounds Python floats to float32."""
    rows: int | None = None
    """The default number of points, if that cannot be free."""


@contextmanager
def buffered(path: Path) -> Iterator[io.BytesIO]:
    """A buffer that is written to ``path`` at the end. On a full disk torch's own writer would abort the process."""
    yield (file := io.BytesIO())
    path.write_bytes(file.getbuffer())
