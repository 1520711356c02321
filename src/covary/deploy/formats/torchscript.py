"""TorchScript files."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from covary._runtime.registries import own_buffers
from covary.deploy.formats.base import METADATA, Format, Signature, buffered


def write(module: torch.nn.Module, signature: Signature, path: Path) -> None:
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
    with zipfile.ZipFile(saved) as archive, buffered(path) as file:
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


FORMAT = Format("TorchScript", write, lambda path: torch.jit.load(str(path)))
