"""Plain C, which emx-onnx-cgen generates from the ONNX graph of fixed shape, and its check in a compiled program."""

import os
import shlex
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.c_names import is_identifier
from covary.deploy.formats import c_source, onnx_file
from covary.deploy.formats.base import Format, Signature, Written
from covary.deploy.formats.c_source import Argument
from covary.errors import ExportError

_FLAGS = "-std=c99", "-O1"


def write(module: torch.nn.Module, signature: Signature, path: Path) -> Written:
    """Write the source at ``path``, and the header beside it."""
    import onnx_ir

    model = onnx_file.graph_of(module, signature)
    arguments, graph = _arguments(model.graph), model.graph
    if (stored := onnx_file.stored_bytes(model)) > sizes.C_MAX_STORED_BYTES:
        raise ExportError(
            f"This model stores {stored / 2**20:,.0f} MiB, which is too much to compile as C source.\n"
            "Export with variance=False, or with rank= for a smaller variance."
        )
    for i, value in enumerate((*graph.inputs, *graph.outputs)):  # so that no text of the user's reaches the generator
        value.name = f"argument{i}"
    proto = onnx_ir.to_proto(model)
    text, stack = c_source.source(_generated(proto, signature.model), signature.name, arguments)
    if stack > sizes.C_MAX_STACK_BYTES:
        raise ExportError(
            f"In C this {signature.model} would need {stack / 2**20:,.1f} MiB of the stack, which could overflow.\n"
            "Export fewer rows or outputs, a model with inducing points, or .onnx."
        )
    header = c_source.header(signature.name, arguments, stack, signature.metadata, signature.notes)
    path.write_bytes(text.encode("ascii"))
    path.with_suffix(".h").write_bytes(header.encode("ascii"))

    notes = [f"{signature.name}.h declares it. A call takes {-(-stack // 1024):,} KiB of the stack."]
    program = _Program(arguments)
    if not program.finds_compiler():
        notes.append(
            "The C is unchecked: no C compiler was found whose programs run here. The errors are those of the graph "
            "that it was generated from. Name a compiler in the variable CC."
        )
        return Written(onnx_file.load(proto.SerializeToString()), onnx_file.FORMAT.runtime, notes, checked=False)
    program.build(path, header, signature.name)
    return Written(program, f"C compiled by {Path(program.compiler[0]).name}", notes)


def _arguments(graph: Any) -> list[Argument]:
    values, found = [*graph.inputs, *graph.outputs], []
    for i, value in enumerate(values):
        # They name macros too, in capitals.
        clashes = [other.name.upper() for other in values].count(value.name.upper()) > 1
        name = value.name if is_identifier(value.name) and not clashes else f"covary_x{i}"
        found.append(Argument(name, value.dtype.numpy(), tuple(value.shape), i < len(graph.inputs)))
    return found


def _generated(proto: Any, model: str) -> str:
    from emx_onnx_cgen.compiler import Compiler, CompilerOptions
    from emx_onnx_cgen.errors import CompilerError

    # With a threshold of zero, no array goes on the heap, and no weight in a file of its own.
    options = CompilerOptions(model_name=c_source.ENTRY, large_temp_threshold_bytes=0, large_weight_threshold=0)
    try:
        return Compiler(options).compile(proto)
    except CompilerError as error:
        raise ExportError(f"This {model} cannot be written as C: {str(error)[:500]}\nUse .onnx or .pt2.") from error


class _Program:
    """The function in a program of its own, so that no fault in it can end this process. Call it as the model."""

    def __init__(self, arguments: Sequence[Argument]) -> None:
        self.arguments, self.folder = arguments, Path(tempfile.mkdtemp(prefix="covary-"))
        self.compiler: list[str] = []
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def finds_compiler(self) -> bool:
        """Take ``CC``, or else a usual compiler. One for another processor does not count."""
        named = shlex.split(os.environ.get("CC", ""), posix=os.name == "posix")
        for compiler in [named] if named else [["cc"], ["gcc"], ["clang"]]:
            self.compiler = compiler
            try:
                self._compile("int main(void) { return 0; }\n")
                self._run(self.folder / "check.exe")
            except (OSError, ExportError):
                continue
            return True
        return False

    def build(self, source: Path, header: str, name: str) -> None:
        arrays = "".join(f"static {a.type} covary_{i}[{a.size}];\n" for i, a in enumerate(self.arguments))
        each = [f"covary_{i}, sizeof covary_{i}, 1, covary_file" for i in range(len(self.arguments))]
        count = sum(a.is_input for a in self.arguments)
        steps = [
            'FILE *covary_file = fopen(covary_words[covary_count - 1], "rb")',
            *(f"if (!fread({array})) return 1" for array in each[:count]),
            f"{name}({', '.join(f'covary_{i}' for i in range(len(each)))})",
            'covary_file = freopen(covary_words[covary_count - 1], "wb", covary_file)',
            *(f"fwrite({array})" for array in each[count:]),
            "return fclose(covary_file)",
        ]
        main = f"int main(int covary_count, char **covary_words) {{\n{';'.join(steps)};\n}}\n"
        self._compile(f"#include <stdio.h>\n{header}{arrays}{main}", source.absolute())

    def _compile(self, main: str, *sources: Path) -> None:
        (self.folder / "main.c").write_text(main)
        self._run(*self.compiler, *_FLAGS, self.folder / "main.c", *sources, "-o", self.folder / "check.exe", "-lm")

    def _run(self, *command: str | Path) -> None:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise ExportError(
                f"The C failed its check: {Path(command[0]).name} ended with status {done.returncode}. "
                f"Nothing was written.\n{done.stderr[:1000]}"
            )

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        (numbers := self.folder / "numbers").write_bytes(b"".join(x.numpy().tobytes() for x in inputs))
        self._run(self.folder / "check.exe", numbers)
        with numbers.open("rb") as file:
            outputs = (argument for argument in self.arguments if not argument.is_input)
            return [torch.from_numpy(np.fromfile(file, a.dtype, a.size).reshape(a.shape)) for a in outputs]


FORMAT = Format("C", write, ("onnx", "onnxscript", "onnxruntime", "emx_onnx_cgen"), "c", rounds_numbers=True, rows=1)
