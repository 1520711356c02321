"""TorchScript files."""

import io
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from covary._runtime.registries import own_buffers
from covary.deploy.blocks import Blocks
from covary.deploy.formats.base import METADATA, Format, Signature, Written, buffered


def write(module: torch.nn.Module, signature: Signature, path: Path) -> Written:
    if not signature.blocks.axes:  # the file refuses other shapes
        warnings.filterwarnings("ignore", "Using len to get tensor shape|Iterating over a tensor")
    if isinstance(module, torch.fx.GraphModule):  # it reads its sizes in a way that the tracer would not see
        script = torch.jit.script(_scriptable(module))
    else:
        script = _traced(module, signature.example)
        read = {node.s("name") for node in script.graph.findAllNodes("prim::GetAttr")}
        for name in own_buffers(module).keys() - read:
            delattr(module, name)
        script = _traced(module, signature.example)
    torch.jit.save(_Blocked(script, signature), saved := io.BytesIO(), _extra_files={METADATA: signature.metadata})
    # The debug records are the Python source, and stack traces with the paths of this machine.
    with zipfile.ZipFile(saved) as archive, buffered(path) as file:
        writer = torch._C.PyTorchFileWriter(file)  # which aligns the tensors as torch's reader expects
        for entry in archive.infolist():
            name = entry.filename.partition("/")[2]
            if not name.endswith((".debug_pkl", "serialization_id")):
                writer.write_record(name, archive.read(entry), entry.file_size)
        writer.write_end_of_file()
    return Written(torch.jit.load(str(path)), FORMAT.runtime)


class _Blocked(torch.jit.ScriptModule):
    """Calls ``block`` on blocks of its inputs. No trace can record a loop, so this one is written as source."""

    def __init__(self, block: Any, signature: Signature) -> None:
        super().__init__()
        self.block, self.training = block, False
        inputs = ["x", "second", "third", *(f"x{i}" for i in range(3, len(signature.inputs)))][: len(signature.inputs)]
        outputs = [f"y{i}" for i in range(len(signature.outputs))]
        lines = _loops(signature.blocks, len(signature.blocks.axes), inputs, outputs)
        for k, axis in enumerate(signature.blocks.axes):  # a trace may fail on zero rows, so it gets a row of zeros
            spans = zip(inputs, signature.example, axis.inputs, strict=True)
            lines = [
                f"empty{k} = x.size({axis.inputs[0]}) == 0",
                f"if empty{k}:",
                *(
                    f"    {x} = torch.constant_pad_nd({x}, {[0, 0] * (own.dim() - 1 - d) + [0, 1]})"
                    for x, own, d in spans
                ),
                *lines,
                f"if empty{k}:",
                *(f"    y{i} = y{i}.narrow({dim}, 0, 0)" for i, dims in enumerate(axis.outputs) for dim in dims),
                "    pass",
            ]
        if not signature.blocks.axes:  # a trace takes any shape, and may give nonsense for another
            shapes = zip(inputs, map(list, signature.inputs.values()), strict=True)
            lines = [*(f'assert {x}.size() == {s}, "{x} must have the shape {s}."' for x, s in shapes), *lines]
        body = "".join(f"    {line}\n" for line in (*lines, f"return {', '.join(outputs)}"))
        self.define(f"def forward(self, {', '.join(inputs)}):\n{body}")


def _loops(blocks: Blocks, count: int, inputs: list[str], outputs: list[str]) -> list[str]:
    """The statements that compute the ``outputs``, in blocks along the first ``count`` axes."""
    if not count:
        return [f"{', '.join(outputs)} = self.block({', '.join(inputs)})"]
    *inner, axis = blocks.axes[:count]
    if not axis.independent:
        return _loops(blocks, count - 1, inputs, outputs)
    size, start, step = f"{inputs[0]}.size({axis.inputs[0]})", f"start{count}", f"step{count}"
    within = "".join(f" // {inputs[0]}.size({each.inputs[0]})" for each in inner)
    parts, results = [f"{x}_part" for x in inputs], [f"{y}_part" for y in outputs]
    spans = zip(inputs, axis.inputs, strict=True)
    body = [
        *(f"{x}_part = {x}.narrow({dim}, {start}, min({step}, {size} - {start}))" for x, dim in spans),
        *_loops(blocks, count - 1, parts, results),
    ]
    # Not a list to concatenate: its small tensors would keep glibc from reusing the large ones between them.
    for y, (dim,) in zip(outputs, axis.outputs, strict=True):
        body += [
            f"if {start} == 0:",
            f"    shape = {y}_part.size()",
            f"    shape[{dim}] = {size}",
            f"    {y} = {y}_part.new_empty(shape)",
            f"{y}.narrow({dim}, {start}, {y}_part.size({dim})).copy_({y}_part)",
        ]
    return [
        f"{step} = max({blocks.points}{within}, 1)",
        *(f"{y} = x" for y in outputs),  # which gives it a type
        f"for {start} in range(0, {size}, {step}):",
        *(f"    {line}" for line in body),
    ]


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


FORMAT = Format("TorchScript", write)
