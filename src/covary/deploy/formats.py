"""The file formats: how a module is written to each, and how the file is run again in its real runtime."""

import importlib.util
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary.deploy.recording import own_warning_filters
from covary.errors import ExportError

Runner = Callable[..., Any]

_ONNX_LIMIT = 2**31 - 2**24  # protocol buffers hold 2 GiB, and the graph needs some of it


class Signature(NamedTuple):
    example: tuple[Tensor, ...]
    inputs: list[str]
    outputs: list[str]

    def dynamic_shapes(self) -> tuple[Any, ...]:
        rows = torch.export.Dim("n")
        shapes = tuple({max(x.dim() - 2, 0): rows} for x in self.example)
        return shapes if len(shapes) <= 3 else (*shapes[:3], shapes[3:])  # as Predictor.forward takes them


class Format(NamedTuple):
    runtime: str
    write: Callable[[torch.nn.Module, Signature, Path], None]
    load: Callable[[Path], Runner]
    needs: Sequence[str] = ()


def _write_torchscript(module: torch.nn.Module, signature: Signature, path: Path) -> None:
    torch.jit.save(torch.jit.trace(module, signature.example, check_trace=False), str(path))


def _write_program(module: torch.nn.Module, signature: Signature, path: Path) -> None:
    torch.export.save(torch.export.export(module, signature.example, dynamic_shapes=signature.dynamic_shapes()), path)


def _write_onnx(module: torch.nn.Module, signature: Signature, path: Path) -> None:
    import onnx_ir
    import onnx_ir.passes.common as passes
    from onnxscript.optimizer import fold_constants

    size = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
    if size > _ONNX_LIMIT:
        raise ExportError(
            f"The model holds {size / 2**30:.1f} GiB, and an ONNX file at most 2.\n"
            "Export with variance=False or dtype=torch.float32, or to .pt2 or .pt."
        )
    program = torch.onnx.export(
        module,
        signature.example,
        input_names=signature.inputs,
        output_names=signature.outputs,
        dynamic_shapes=signature.dynamic_shapes(),
        dynamo=True,
        optimize=False,  # beyond folding, the optimiser drops constants that are merely close to 0 or 1
        verbose=False,
    )
    assert program is not None
    fold_constants(program.model)
    # The metadata is stack traces, with the paths of this machine.
    for tidy in (passes.RemoveUnusedNodesPass(), passes.ClearMetadataAndDocStringPass()):
        tidy(program.model)
    onnx_ir.save(program.model, path)


def _load_onnx(path: Path) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {slot.name: x.cpu().numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run


_FORMATS = {
    ".onnx": Format("ONNX Runtime", _write_onnx, _load_onnx, needs=("onnx", "onnxscript", "onnxruntime")),
    ".pt": Format("TorchScript", _write_torchscript, lambda path: torch.jit.load(str(path))),
    ".pt2": Format("torch.export", _write_program, lambda path: torch.export.load(path).module()),
}


def format_of(path: Path) -> Format:
    found = _FORMATS.get(path.suffix.lower())
    if found is None:
        raise ValueError(f"Cannot tell the format of {path.name!r}: the name must end in {', '.join(_FORMATS)}.")
    if missing := [name for name in found.needs if importlib.util.find_spec(name) is None]:
        raise ImportError(f"Exporting to {path.suffix} needs {', '.join(missing)}: pip install {' '.join(missing)}")
    return found


@contextmanager
def quietly() -> Iterator[None]:
    """Hide what the exporters say about themselves. What matters about the file is measured afterwards."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with own_warning_filters():
            for category in (DeprecationWarning, FutureWarning):
                warnings.simplefilter("ignore", category)
            warnings.filterwarnings("ignore", module=r"torch\.(onnx|export|_export)")
            yield
    finally:
        logger.setLevel(level)
