"""ONNX files."""

import secrets
from pathlib import Path

import torch
from torch import Tensor

from covary._runtime import sizes
from covary.deploy.formats.base import METADATA, Format, Runner, Signature
from covary.deploy.formats.onnx_graph import hide_float64_scales, translated


def write(module: torch.nn.Module, signature: Signature, path: Path) -> None:
    import onnx_ir
    import onnx_ir.passes.common as passes

    model = translated(module, signature)
    hide_float64_scales(model.graph)
    # The metadata is stack traces, with the paths of this machine.
    for tidy in (passes.RemoveUnusedNodesPass(), passes.NameFixPass(), passes.ClearMetadataAndDocStringPass()):
        tidy(model)
    model.metadata_props[METADATA] = signature.metadata
    stored = (value.const_value for value in model.graph.initializers.values())
    size = sum(tensor.nbytes for tensor in stored if tensor is not None)
    # A name of its own, so that an older model and its data stay whole until the new one is in place.
    beside = f"{path.name}.{secrets.token_hex(4)}.data" if size > sizes.ONNX_INLINE_BYTES else None
    onnx_ir.save(model, path, external_data=beside)


def load(path: Path) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {slot.name: x.cpu().numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run


FORMAT = Format("ONNX Runtime", write, load, ("onnx", "onnxscript", "onnxruntime"), rounds_numbers=True)
