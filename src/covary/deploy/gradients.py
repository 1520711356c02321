"""The gradient of each point's mean and variance with respect to that point."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from covary._runtime.capture import capturing, exporting_onnx
from covary._runtime.registries import own_buffers, own_parameters
from covary._runtime.tensors import as_points
from covary.errors import ExportError

Predict = Callable[[Sequence[Tensor]], tuple[list[Tensor], bool]]


class _KeepingGradients(TorchFunctionMode):
    """Ignores ``torch.no_grad``, which in a model's own code saves memory and does not mean a gradient of zero."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return None if func is torch._C._set_grad_enabled else func(*args, **kwargs or {})


def past_no_grad(moments: Predict) -> Predict:
    """The same function, with any ``torch.no_grad`` inside it ignored."""

    def recorded(points: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
        with _KeepingGradients():
            return moments(points)

    return recorded


def match_differences(
    predict: Callable[..., Sequence[Tensor]], points: Sequence[Tensor], count: int, by_first: bool
) -> bool:
    """Whether the returned gradients of the first ``count`` outputs match central differences along one direction.

    Most points must agree, to within the curvature and the rounding that a second difference shows. ``by_first`` says
    that the points are on the first dimension, as images are.
    """
    x, *others = points
    rows = x.flatten(1) if by_first else as_points(x).flatten(0, -2)
    # A tenth of the way to the middle, so that no step leaves the range in which the model is defined.
    middle, varies = rows.mean(0), (rows != rows.round()).any(0)
    shape = x.shape[1:] if by_first else middle.shape
    x = torch.where(varies.reshape(shape), x.lerp(middle.reshape(shape), 0.1), x)
    weights = torch.cos(torch.arange(rows.shape[-1], device="cpu") * 2.4).to(rows)
    step = torch.finfo(x.dtype).eps ** 0.3 * rows.std(0) * weights * varies
    if not step.any():  # whole numbers may be indices
        return True
    step = step.reshape(shape)
    # Powers of two, or the sum would round off part of the step.
    step = step.sign() * step.abs().log2().round().exp2()
    here, above, below = (predict(x + sign * step, *others) for sign in (0, 1, -1))
    for value, up, down, gradient in zip(here[:count], above, below, here[-count:], strict=False):
        found, change = (gradient * step).flatten(-step.dim()).sum(-1), (up - down) / 2
        if found.shape != value.shape:
            return False
        rounding = torch.finfo(x.dtype).eps * (
            30 * value.abs() + (gradient.abs() * x.abs().max()).flatten(-step.dim()).sum(-1)
        )
        allowed = 2 * (up + down - 2 * value).abs() + torch.finfo(x.dtype).eps ** 0.2 * change.abs().mean() + rounding
        if ((found - change).abs() > allowed).float().mean() > 0.5:
            return False
    return True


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
    for name in (own_buffers(module).keys() | own_parameters(module).keys()) - read:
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
    """Autograd records a fixed device for the zeros that it makes. Make them on the first input's instead."""
    aten, first = torch.ops.aten, next(iter(graph.nodes))
    for node in graph.nodes:
        if node.target is aten.scalar_tensor.default:
            node.target, node.args = aten.new_full.default, (first, [], *node.args)
        elif node.target is aten.zeros.default:
            node.target, node.args = aten.new_zeros.default, (first, *node.args)
        elif node.target is not aten.new_zeros.default:
            continue
        node.kwargs = {"dtype": node.meta["val"].dtype}
