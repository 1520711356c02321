"""The file formats: how a module is written to each, and how the file is run again in its real runtime."""

import importlib.util
import io
import logging
import secrets
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from covary._runtime import sizes
from covary._runtime.exclusion import exclusively
from covary._runtime.extras import missing_extra
from covary._runtime.registries import own_buffers
from covary.deploy.inputs import Shape

Runner = Callable[..., Any]

METADATA = "covary"
_PROVENANCE = {"stack_trace", "nn_module_stack", "source_fn_stack", "from_node"}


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


def _write_torchscript(module: torch.nn.Module, signature: Signature, path: Path) -> None:
    if isinstance(module, torch.fx.GraphModule):  # it reads its sizes in a way that the tracer would not see
        script = torch.jit.script(_scriptable(module))
    else:
        script = _traced(module, signature.example)
        read = {node.s("name") for node in script.graph.findAllNodes("prim::GetAttr")}
        for name in own_buffers(module).keys() - read:
            delattr(module, name)
        script = _traced(module, signature.example)
    torch.jit.save(script, saved := io.BytesIO(), _extra_files={METADATA: signature.metadata})
    # The debug records are the Python source, and stack traces with the paths of this machine.
    with zipfile.ZipFile(saved) as archive, _buffered(path) as file:
        writer = torch._C.PyTorchFileWriter(file)  # which aligns the tensors as torch's reader expects
        for entry in archive.infolist():
            name = entry.filename.partition("/")[2]
            if not name.endswith((".debug_pkl", "serialization_id")):
                writer.write_record(name, archive.read(entry), entry.file_size)
        writer.write_end_of_file()


def _traced(module: torch.nn.Module, example: tuple[Tensor, ...]) -> Any:
    return torch.jit.trace(module, example, check_trace=False, _store_inputs=False)


def _scriptable(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Rewrite an FX graph for ``torch.jit.script``, which picks overloads itself and can read an input's device."""
    graph, first = module.graph, next(iter(module.graph.nodes))
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        device = graph.call_function(getattr, (first, "device"))
        special = {text: graph.call_function(float, (text,)) for text in ("nan", "inf", "-inf")}  # it has no literals

    def spelled(argument: Any) -> Any:
        if isinstance(argument, torch.device):
            return device
        return special.get(str(argument), argument) if isinstance(argument, float) else argument

    for node in graph.nodes:
        node.target = getattr(node.target, "overloadpacket", node.target)
        node.target = torch.ops.aten.size if node.target is torch.ops.aten.sym_size else node.target
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), spelled)
    module.recompile()
    return module


def _write_program(module: torch.nn.Module, signature: Signature, path: Path) -> None:
    program = torch.export.export(module, signature.example, dynamic_shapes=signature.dynamic_shapes(module))
    # Each cast comes with an assertion that its tensor is on the device that it was captured on.
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        program.graph.erase_node(node)
    _keep_only_what_is_read(program)
    with _buffered(path) as file:
        torch.export.save(program, file, extra_files={METADATA: signature.metadata})


def _keep_only_what_is_read(program: Any) -> None:
    """Drop the example's values, the stack traces, and every tensor that no output depends on."""
    program.example_inputs = tree_map_only(Tensor, torch.zeros_like, program.example_inputs)  # compilers need some
    program.graph.eliminate_dead_code()
    nodes, specs = program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
    for node, spec in list(zip(nodes, specs, strict=True)):
        if spec.target is not None and not node.users:
            program.graph.erase_node(node)
            specs.remove(spec)
            for store in (program.state_dict, program.constants):
                store.pop(spec.target, None)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta = {key: value for key, value in node.meta.items() if key not in _PROVENANCE}
        module.recompile()


@contextmanager
def _buffered(path: Path) -> Iterator[io.BytesIO]:
    """A buffer that is written to ``path`` at the end. On a full disk torch's own writer would abort the process."""
    yield (file := io.BytesIO())
    path.write_bytes(file.getbuffer())


def _write_onnx(module: torch.nn.Module, signature: Signature, path: Path) -> None:
    import onnx_ir
    import onnx_ir.passes.common as passes
    from onnxscript.optimizer import fold_constants

    program = torch.onnx.export(
        module,
        signature.example,
        input_names=list(signature.inputs),
        output_names=signature.outputs,
        dynamic_shapes=signature.dynamic_shapes(module),
        dynamo=True,
        optimize=False,  # beyond folding, the optimizer drops constants that are merely close to 0 or 1
        verbose=False,
    )
    assert program is not None
    fold_constants(program.model)
    _hide_float64_scales(program.model.graph)
    # The metadata is stack traces, with the paths of this machine.
    for tidy in (passes.RemoveUnusedNodesPass(), passes.NameFixPass(), passes.ClearMetadataAndDocStringPass()):
        tidy(program.model)
    program.model.metadata_props[METADATA] = signature.metadata
    stored = (value.const_value for value in program.model.graph.initializers.values())
    size = sum(tensor.nbytes for tensor in stored if tensor is not None)
    # A name of its own, so that an older model and its data stay whole until the new one is in place.
    beside = f"{path.name}.{secrets.token_hex(4)}.data" if size > sizes.ONNX_INLINE_BYTES else None
    onnx_ir.save(program.model, path, external_data=beside)


def _hide_float64_scales(graph: Any) -> None:
    """ONNX Runtime 1.31 fuses a constant factor into a matrix product as a float32, even in a float64 graph.

    It leaves a factor alone once a zero has been added to it that is known only at run time.
    """
    import onnx_ir as ir

    tape = ir.tape.Tape()
    size = tape.op("Size", graph.inputs[:1])
    zero = tape.op("Cast", [tape.op("Sub", [size, size])], {"to": ir.DataType.DOUBLE})
    graph.insert_before(graph[0], tape.nodes)
    for node in graph:
        for position, value in enumerate(node.inputs if node.op_type in ("Mul", "Div") else ()):
            scale = ir.convenience.get_const_tensor(value)
            if scale is None or scale.size != 1 or scale.dtype != ir.DataType.DOUBLE:
                continue
            factor = torch.tensor(scale.numpy().item(), dtype=torch.float64, device="cpu")
            factor = factor if node.op_type == "Mul" else 1 / factor
            if factor.float().item() != factor.item():
                node.prepend(hidden := ir.node("Add", [value, zero]))
                node.replace_input_with(position, hidden.outputs[0])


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
    ".onnx": Format(
        "ONNX Runtime", _write_onnx, _load_onnx, ("onnx", "onnxscript", "onnxruntime"), rounds_numbers=True
    ),
    ".pt": Format("TorchScript", _write_torchscript, lambda path: torch.jit.load(str(path))),
    ".pt2": Format("torch.export", _write_program, lambda path: torch.export.load(path).module()),
}


def format_of(path: Path) -> Format:
    """The format for the path's ending. Raises if there is none, or if a package that it needs is missing."""
    found = _FORMATS.get(path.suffix.lower())
    if found is None:
        raise ValueError(f"Cannot tell the format of {path.name!r}: the name must end in {', '.join(_FORMATS)}.")
    if any("\ud800" <= letter <= "\udfff" for letter in str(path.resolve())):
        raise ValueError(f"No runtime opens {str(path)!a}, whose path is not valid UTF-8. Choose another.")
    for name in found.needs:
        if importlib.util.find_spec(name) is None:
            raise missing_extra(name, "onnx", f"Exporting to {path.suffix}")
    return found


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
