"""The gradient of each point's mean and variance with respect to that point."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covary._capture import capturing, exporting_onnx
from covary.errors import ExportError

Predict = Callable[[Sequence[Tensor]], tuple[list[Tensor], bool]]


def with_input_gradients(moments: Predict, points: Sequence[Tensor], count: int) -> tuple[Tensor, ...]:
    """The moments, and then the gradients ``[..., n, (t,) d]`` of the first ``count`` in the first input."""
    # The last is true of the whole process, in which another thread may be exporting.
    if capturing() and (torch.jit.is_tracing() or exporting_onnx() or torch.compiler.is_exporting()):
        raise ExportError("An exporter cannot capture a backward pass. Use covary.export(..., gradients=True).")
    x, *others = points
    if x.dim() == 1:
        return with_input_gradients(lambda p: moments([p[0].squeeze(-1), *p[1:]]), [x.unsqueeze(-1), *others], count)
    if not x.is_floating_point():
        raise TypeError(f"gradients=True needs floating-point inputs, not {x.dtype}.")
    with torch.inference_mode(False), torch.enable_grad():
        x, others = x.detach().clone().requires_grad_(), [other.clone() for other in others]
        found, tasks = moments([x, *others])
        rows = found[0].shape[: found[0].dim() - tasks]
        if len(rows) >= x.dim() - 1 and rows != x.shape[:-1]:
            # Members of a batch that shared their inputs would add up their gradients.
            x = x.detach().expand(*rows, -1).clone().requires_grad_()
            found, tasks = moments([x, *others])

        def gradient(values: Tensor) -> Tensor:
            total = values.sum() + 0 * x.sum()  # a constant has a gradient too
            return torch.autograd.grad(total, x, retain_graph=True)[0]

        slopes = [
            torch.stack([gradient(task) for task in moment.unbind(-1)], len(rows)) if tasks else gradient(moment)
            for moment in found[:count]
        ]
    return *(moment.detach() for moment in found), *slopes


def unrolled(predictor: torch.nn.Module, example: Sequence[Tensor]) -> torch.fx.GraphModule:
    """A predictor's forward and backward passes as one graph of plain operations, for any number of points."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import, and only this needs it

    graph: Any = make_fx(lambda *inputs: predictor(*inputs), tracing_mode="symbolic", _allow_non_fake_inputs=True)
    module = graph(*example)
    module.graph.eliminate_dead_code()
    read = {node.target for node in module.graph.find_nodes(op="get_attr")}
    for name in (module._buffers.keys() | module._parameters.keys()) - read:
        delattr(module, name)
    _follow_the_input(module.graph)
    module.graph.set_codegen(torch.fx.graph.CodeGen())
    for node in module.graph.nodes:
        if node.op == "placeholder":
            node.target = node.name
        elif node.op == "output":
            node.args = (tuple(node.args[0]),)
    module.recompile()
    return module.eval()


def _follow_the_input(graph: torch.fx.Graph) -> None:
    """Autograd spells out the device of the zeros that it makes. Have them made on the first input's instead."""
    aten, first = torch.ops.aten, next(iter(graph.nodes))
    for node in graph.nodes:
        if node.target is aten.scalar_tensor.default:
            node.target, node.args = aten.new_full.default, (first, [], *node.args)
        elif node.target is aten.zeros.default:
            node.target, node.args = aten.new_zeros.default, (first, *node.args)
        elif node.target is not aten.new_zeros.default:
            continue
        node.kwargs = {"dtype": node.meta["val"].dtype}
