"""A module as an ONNX graph of operators that runtimes have, with its precision kept."""

from typing import Any

import torch

from covary.deploy.formats.base import Signature


def translated(module: torch.nn.Module, signature: Signature) -> Any:
    """The module as an ``onnx_ir.Model``, before it is put in a loop or its shapes are folded."""
    from onnxscript.optimizer import fold_constants

    from covary.deploy.formats.onnx_float64 import narrow_the_rest, translations

    has_float64 = any(tensor.dtype == torch.float64 for tensor in (*signature.example, *module.buffers()))
    program = torch.onnx.export(
        module,
        signature.example,
        input_names=list(signature.inputs),
        output_names=signature.outputs,
        dynamic_shapes=signature.dynamic_shapes(module),
        dynamo=True,
        optimize=False,  # beyond folding, the optimizer drops constants that are merely close to 0 or 1
        verbose=False,
        custom_translation_table=translations(has_float64),
    )
    assert program is not None
    fold_constants(program.model)
    narrow_the_rest(program.model)
    return program.model


def hide_float64_scales(graph: Any) -> None:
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
