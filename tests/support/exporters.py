"""Each of torch's exporters, as a function that captures a module and returns something to call."""

import io

import onnxruntime
import torch


def rows_of(example):
    rows = torch.export.Dim("rows")
    return (tuple({0: rows} for _ in example),)


def by_trace(module, example):
    blob = io.BytesIO()
    torch.jit.save(torch.jit.trace(module, example), blob)
    return torch.jit.load(io.BytesIO(blob.getvalue()))


def by_export(module, example):
    return torch.export.export(module, example, dynamic_shapes=rows_of(example)).module()


def in_runtime(blob):
    session = onnxruntime.InferenceSession(blob)
    names = [slot.name for slot in session.get_inputs()]
    return lambda *xs: tuple(
        map(torch.from_numpy, session.run(None, {n: x.numpy() for n, x in zip(names, xs, strict=True)}))
    )


def by_dynamo_onnx(module, example):
    program = torch.onnx.export(module, example, dynamic_shapes=rows_of(example), dynamo=True, verbose=False)
    return in_runtime(program.model_proto.SerializeToString())


def by_legacy_onnx(module, example):
    blob, names = io.BytesIO(), [f"x{i}" for i in range(len(example))]
    torch.onnx.export(
        module, example, blob, input_names=names, dynamic_axes={n: {0: "rows"} for n in names}, dynamo=False
    )
    return in_runtime(blob.getvalue())


def load(path):
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        return lambda *xs: tuple(
            map(
                torch.from_numpy,
                session.run(None, {s.name: x.numpy() for s, x in zip(session.get_inputs(), xs, strict=True)}),
            )
        )
    return torch.jit.load(path) if path.suffix == ".pt" else torch.export.load(path).module()
