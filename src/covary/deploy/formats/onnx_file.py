"""ONNX files."""

import secrets
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from covary._runtime import sizes
from covary.deploy.formats.base import METADATA, Format, Runner, Signature, Written
from covary.deploy.formats.onnx_graph import hide_float64_scales, translated


def write(module: torch.nn.Module, signature: Signature, path: Path) -> Written:
    import onnx_ir

    from covary.deploy.formats.onnx_float32 import in_float32

    model = graph_of(module, signature, against_tf32=True)
    model.metadata_props[METADATA] = signature.metadata
    # A name of its own, so that an older model and its data stay whole until the new one is in place.
    beside = f"{path.name}.{secrets.token_hex(4)}.data" if stored_bytes(model) > sizes.ONNX_INLINE_BYTES else None
    onnx_ir.save(model, path, external_data=beside)
    del model
    run = load(path)

    def lowered() -> Runner | None:
        if beside:  # it may not fit in one buffer
            return None
        if (file := in_float32(path)) is None:
            return run
        narrow = load(file)
        return lambda *inputs: narrow(*[x.float() if x.is_floating_point() else x for x in inputs])

    return Written(run, FORMAT.runtime, in_float32=lowered)


def graph_of(module: torch.nn.Module, signature: Signature, against_tf32: bool = False) -> Any:
    """The module as an ``onnx_ir.Model``: in blocks if a size is free, and otherwise folded."""
    import onnx_ir.passes.common as passes

    from covary.deploy.formats.onnx_fixed import folded
    from covary.deploy.formats.onnx_float32 import protect_products
    from covary.deploy.formats.onnx_loop import in_blocks

    model = translated(module, signature)
    if against_tf32:
        protect_products(model.graph)
    if not signature.blocks.axes:
        return folded(model, [x.numpy() for x in signature.example])
    hide_float64_scales(model.graph)
    model.graph = in_blocks(model.graph, signature.blocks)
    # The metadata is stack traces, with the paths of this machine.
    for tidy in (passes.RemoveUnusedNodesPass(), passes.NameFixPass(), passes.ClearMetadataAndDocStringPass()):
        tidy(model)
    return model


def stored_bytes(model: Any) -> int:
    stored = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in stored if tensor is not None)


def load(file: Path | bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {slot.name: x.cpu().numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run


FORMAT = Format("ONNX Runtime", write, ("onnx", "onnxscript", "onnxruntime"), "onnx", rounds_numbers=True)
