"""``torch.export`` files."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from covary.deploy.formats.base import METADATA, Format, Signature, buffered

_PROVENANCE = {"stack_trace", "nn_module_stack", "source_fn_stack", "from_node"}


def write(module: torch.nn.Module, signature: Signature, path: Path) -> None:
    program = torch.export.export(module, signature.example, dynamic_shapes=signature.dynamic_shapes(module))
    # Each cast comes with an assertion that its tensor is on the device that it was captured on.
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        program.graph.erase_node(node)
    _keep_only_what_is_read(program)
    with buffered(path) as file:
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


FORMAT = Format("torch.export", write, lambda path: torch.export.load(path).module())
