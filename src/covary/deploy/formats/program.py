"""``torch.export`` files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from covary.deploy.blocks import Axis
from covary.deploy.formats.base import METADATA, Format, Signature, Written, buffered

_PROVENANCE = {"stack_trace", "nn_module_stack", "source_fn_stack", "from_node"}


def write(module: torch.nn.Module, signature: Signature, path: Path) -> Written:
    from torch.fx.experimental import _config as shape_config

    program = torch.export.export(module, signature.example, dynamic_shapes=signature.dynamic_shapes(module))
    # Each cast comes with an assertion that its tensor is on the device that it was captured on.
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        program.graph.erase_node(node)
    _spell_out_sizes(program.graph)
    _keep_only_what_is_read(program)
    if any(axis.independent for axis in signature.blocks.axes):
        blocked = _Blocked(program, signature)
        # Or the capture would assume that there are several blocks, as it does of any size.
        with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            program = torch.export.export(blocked, signature.example, dynamic_shapes=signature.dynamic_shapes(blocked))
        _keep_only_what_is_read(program)
    with buffered(path) as file:
        torch.export.save(program, file, extra_files={METADATA: signature.metadata})
    return Written(torch.export.load(path).module(), FORMAT.runtime)


class _Blocked(torch.nn.Module):
    """Runs a program on blocks of its inputs. The body of a scan may own no tensor, as a program's graph does not."""

    def __init__(self, program: Any, signature: Signature) -> None:
        super().__init__()
        self.blocks, self.graph = signature.blocks, lambda *tensors: program.graph_module(*tensors)
        stored = program.state_dict | program.constants
        for spec in program.graph_signature.input_specs:
            if spec.target is not None:
                self.register_buffer(spec.target.replace(".", "_"), stored[spec.target].detach())

    def forward(self, x: Tensor, second: Tensor | None = None, third: Tensor | None = None, *others: Tensor) -> Any:
        inputs = [tensor for tensor in (x, second, third, *others) if tensor is not None]
        found = self._along(
            self.blocks.axes, [buffer for _, buffer in self.named_buffers(remove_duplicate=False)], inputs
        )
        return tuple(found) if len(found) > 1 else found[0]

    def _along(self, axes: Sequence[Axis], stored: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not axes:
            return self.graph(*stored, *inputs)
        *inner, axis = axes
        if not axis.independent:
            return self._along(inner, stored, inputs)
        count, step = inputs[0].shape[axis.inputs[0]], self.blocks.points
        for each in inner:
            step = step // (inputs[0].shape[each.inputs[0]] + 1) + 1
        # The blocks have one size, and are filled up with a row of zeros. So even for zero rows there is a block.
        trips = count // step + 1
        size = count // trips + 2  # the capture takes no size to be 1
        rows = inputs[0].new_ones(trips, size, dtype=torch.long).cumsum(1)
        rows = (rows + (rows[:, :1].cumsum(0) - 1) * size - 1).clamp_max(count)
        padded = [
            torch.nn.functional.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, 1))
            for x, dim in zip(inputs, axis.inputs, strict=True)
        ]

        def block(carry: Tensor, index: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
            parts = [x.index_select(dim, index) for x, dim in zip(tensors[len(stored) :], axis.inputs, strict=True)]
            found = self._along(inner, tensors[: len(stored)], parts)
            return carry.clone(), *(y.movedim(dim, 0).clone() for y, (dim,) in zip(found, axis.outputs, strict=True))

        position = inputs[0].new_ones(count, dtype=torch.long).cumsum(0) - 1
        trip, row = position // size, position % size
        # A scan fills its outputs in place. A map's list of small tensors would keep glibc from reusing large ones.
        _, *stacked = torch.ops.higher_order.scan(block, [inputs[0].new_zeros(())], [rows], (*stored, *padded))
        return [y[trip, row].movedim(0, dim).contiguous() for y, (dim,) in zip(stacked, axis.outputs, strict=True)]


def _spell_out_sizes(graph: torch.fx.Graph) -> None:
    """Replace the -1 in a new shape by its size where that is fixed. Beside zero rows, -1 is ambiguous."""
    for target in (torch.ops.aten.reshape.default, torch.ops.aten.view.default):
        for node in graph.find_nodes(op="call_function", target=target):
            pairs = zip(node.args[1], node.meta["val"].shape, strict=True)
            node.update_arg(1, [size if type(size) is int else given for given, size in pairs])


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


FORMAT = Format("torch.export", write)
