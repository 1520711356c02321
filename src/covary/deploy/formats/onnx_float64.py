"""Making a float64 graph of only those operators that ONNX Runtime has in float64, with all its numbers exact."""

from collections.abc import Callable
from functools import cache
from typing import Any

import onnx_ir as ir
import torch

from covary.deploy.formats.onnx_elementary import FUNCTIONS
from covary.deploy.formats.onnx_layers import LAYERS, cdist, convolution, squeeze
from covary.deploy.formats.onnx_terms import Term, constant, op


def translations(has_float64: bool) -> dict[Any, Callable[..., Any]]:
    """The exporter's ``custom_translation_table``. A float32 graph keeps the operators that runtimes have."""
    aten = torch.ops.aten
    formulas: dict[Any, Callable[..., Term]] = {aten.squeeze.dim: squeeze, aten._cdist_forward.default: cdist}
    if has_float64:
        formulas |= {getattr(aten, name).default: each for name, each in (FUNCTIONS | LAYERS).items()}
        formulas |= dict.fromkeys((aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding), convolution)
    numbers: dict[Any, Any] = {aten.scalar_tensor.default: _scalar, aten.full.default: _full} if has_float64 else {}
    return {operator: _on_values(each) for operator, each in formulas.items()} | numbers


def _on_values(formula: Callable[..., Term]) -> Callable[..., Any]:
    def translation(x: Any, *args: Any, **kwargs: Any) -> Any:
        terms = (Term(each, x.dtype) if isinstance(each, ir.Value) else each for each in (x, *args))
        return formula(*terms, **kwargs).value

    return translation


def _scalar(value: Any, dtype: int = -1, **placement: Any) -> Any:
    """The exporter makes one of these from each number that meets a tensor, also inside its own decompositions."""
    usual = ir.DataType.DOUBLE if torch.get_default_dtype() == torch.float64 else ir.DataType.FLOAT
    dtype = usual if dtype == -1 else dtype
    return constant(value, dtype) if isinstance(value, float) else op.Cast(value, to=dtype)


def _full(size: Any, value: Any, dtype: int = -1, **placement: Any) -> Any:
    value = value if dtype == -1 and not isinstance(value, float) else _scalar(value, dtype)
    return op.Expand(value, size or op.Shape(value))


@cache
def float32_only(opset: int) -> frozenset[str]:
    """The operators that ONNX Runtime has in float32 and not in float64, according to its registry of kernels."""
    from onnxruntime.capi._pybind_state import get_all_opkernel_def

    kernels = [
        kernel
        for kernel in get_all_opkernel_def()
        if (kernel.provider, kernel.domain) == ("CPUExecutionProvider", "")
        and kernel.version_range[0] <= opset <= kernel.version_range[1]
    ]
    narrow, wide = (
        {kernel.op_name for kernel in kernels if any(name in types for types in kernel.type_constraints.values())}
        for name in ("tensor(float)", "tensor(double)")
    )
    return frozenset(narrow - wide)


def narrow_the_rest(model: Any) -> None:
    """Compute in float32 any operator that is still missing, such as Resize. The file's check measures the cost."""
    missing = float32_only(model.opset_imports[""])
    if not any(node.op_type in missing for node in model.graph):
        return
    ir.passes.common.ShapeInferencePass()(model)
    for node in [node for node in model.graph if node.op_type in missing]:
        wide = [value is not None and value.dtype == ir.DataType.DOUBLE for value in node.inputs]
        if not any(wide) or len(node.outputs) != 1:
            continue
        tape, pairs = ir.tape.Tape(), zip(node.inputs, wide, strict=True)
        inputs = [tape.op("Cast", [value], {"to": ir.DataType.FLOAT}) if cast else value for value, cast in pairs]
        result = tape.op(node.op_type, inputs, dict(node.attributes))
        result = tape.op("Cast", [result], {"to": node.outputs[0].dtype or ir.DataType.DOUBLE})
        ir.convenience.replace_nodes_and_values(model.graph, node, [node], tape.nodes, node.outputs, [result])
