"""The ``.covary`` file: safetensors with a JSON description. docs/model-file.md defines it."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

import covary
from covary._runtime.entry import entry_point
from covary._runtime.files import MODEL, atomic_write
from covary._runtime.memory import is_device_full
from covary._runtime.modes import jitter_log
from covary.automatic.columns import ENCODINGS, Column
from covary.automatic.heads import Probabilities, Units
from covary.automatic.kernel_records import kernel_from_record, kernel_to_record
from covary.automatic.models import Data, Method, TableGP
from covary.automatic.summary import Summary
from covary.errors import ModelFileError, NotPSDError
from covary.kernels import Kernel

VERSION = 1
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_PARAMETERS = {
    "GPRegressor": {"kernel", "method", "random_state", "device", "noise"},
    "GPClassifier": {"kernel", "method", "random_state", "device"},
}


@dataclass(frozen=True)
class Contents:
    """What a model file holds: all that a fit to a table has learned.

    Attributes:
        parameters: The options of the fit, such as ``kernel`` and ``method``.
        columns: How each input is encoded.
        named: Whether the table gave the columns their names.
        targets: The name of each target.
        classes: A classifier's labels, or None for regression.
        models: One GP for each target.
        summaries: One for each GP.
        head: From the GPs' predictions to the targets' units, or to probabilities.
        metadata: The user's own JSON.
    """

    parameters: dict[str, Any]
    columns: tuple[Column, ...]
    named: bool
    targets: tuple[str, ...]
    classes: np.ndarray | None
    models: list[TableGP]
    summaries: tuple[Summary, ...]
    head: Units | Probabilities
    metadata: Mapping[str, Any]


def write(contents: Contents, path: str | os.PathLike[str]) -> None:
    """Write the file. An earlier model there is replaced once the new one is whole."""
    data = contents.models[0].data
    tensors = {"inputs": data.x, "centre": data.center, "scale": data.scale}
    tensors |= {f"head.{name}": tensor for name, tensor in contents.head.named_buffers()}
    for i, model in enumerate(contents.models):
        own = {"targets": model.data.y, "noise": model.data.noise, "inducing": model.method.inducing}
        tensors |= {f"gp{i}.{name}": tensor for name, tensor in own.items() if tensor is not None}
    arrays = {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}
    text = json.dumps(_description(contents), allow_nan=False)
    with atomic_write(Path(path), MODEL) as draft:
        draft.write_bytes(safetensors.numpy.save(arrays, {"covary": text, "sha256": _digest(text, arrays)}))


def _as_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata as plain JSON values. NumPy's and torch's numbers, which scores often are, become Python's."""
    try:
        return json.loads(json.dumps(dict(metadata), allow_nan=False, default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise ValueError("metadata must be a dict of text, finite numbers, None, lists and such dicts.") from None


def _description(contents: Contents) -> dict[str, Any]:
    """The JSON part of the file."""
    kernel, classes = contents.parameters["kernel"], contents.classes
    return {
        "version": VERSION,
        "written_by": f"covary {covary.__version__}",
        "estimator": "GPRegressor" if classes is None else "GPClassifier",
        "parameters": contents.parameters
        | ({"kernel": kernel_to_record(kernel)} if isinstance(kernel, Kernel) else {}),
        "columns": [asdict(column) for column in contents.columns],
        "named": contents.named,
        "targets": contents.targets,
        "classes": None if classes is None else np.array(classes.tolist()).tolist(),
        "gps": [
            {
                "kernel": kernel_to_record(model.kernel),
                "mean": model.level,
                "noise": model.noise,
                "method": model.method.name,
                "options": model.method.options,
                "summary": asdict(summary),
            }
            for model, summary in zip(contents.models, contents.summaries, strict=True)
        ],
        "metadata": _as_json(contents.metadata),
    }


def _digest(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def read(path: str | os.PathLike[str], device: torch.device) -> Contents:
    """The file's contents, on ``device``. Nothing in it is run, and any fault in it raises `ModelFileError`."""
    with open(path, "rb"):  # so that a missing or unreadable file raises the usual OSError
        pass
    try:
        with safe_open(path, framework="np") as file:
            header = file.metadata() or {}
            if "covary" not in header:
                raise ModelFileError(f"{path} is a safetensors file, but not a covary model.")
            description = json.loads(header["covary"])
            if description["version"] > VERSION:
                raise ModelFileError(
                    f"{path} has format version {description['version']}, which is newer than the {VERSION} that "
                    f"covary {covary.__version__} reads. Upgrade covary."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _digest(header["covary"], arrays) != header["sha256"]:
            raise ValueError("its checksum does not match")
        if not all(array.dtype == np.float64 and np.isfinite(array).all() for array in arrays.values()):
            raise ValueError("its tensors are not all finite float64")
        with torch.inference_mode(False), entry_point():
            tensors = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
            return _contents(description, tensors)
    except ModelFileError:
        raise
    except (SafetensorError, OSError) as error:
        raise ModelFileError(f"{path} is truncated, or is not a covary model file ({error}).") from None
    except _MALFORMED as error:
        if isinstance(error, MemoryError) or is_device_full(error):  # no fault of the file
            raise
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise ModelFileError(f"{path} is damaged: {reason[:200].rstrip('.')}.") from None


def _contents(description: dict[str, Any], tensors: dict[str, Tensor]) -> Contents:
    """What a file's description and tensors define."""
    kind, parameters = description["estimator"], description["parameters"]
    _require(parameters.keys() <= _PARAMETERS[kind])
    if isinstance(kernel := parameters["kernel"], dict):
        kernel = kernel_from_record(kernel, exactly=False)
    head = {name.removeprefix("head."): tensor for name, tensor in tensors.items() if name.startswith("head.")}
    classifies = kind == "GPClassifier"
    contents = Contents(
        parameters=parameters | {"kernel": kernel},
        columns=tuple(Column(c["name"], c["kind"], tuple(c["categories"])) for c in description["columns"]),
        named=bool(description["named"]),
        targets=tuple(description["targets"]),
        classes=np.array(description["classes"]) if classifies else None,
        models=[_model(gp, tensors, f"gp{i}.") for i, gp in enumerate(description["gps"])],
        summaries=tuple(_summary(**gp["summary"]) for gp in description["gps"]),
        head=Probabilities(**head) if classifies else Units(**head),
        metadata=dict(description["metadata"]),
    )
    _check(contents, head)
    return contents


def _check(contents: Contents, head: dict[str, Tensor]) -> None:
    """Reject inconsistent shapes and names, which would otherwise fail only in a prediction."""
    columns, models, targets = contents.columns, contents.models, len(contents.targets)
    shapes: dict[str, tuple[int, ...]]
    if contents.classes is not None:
        classes = len(contents.classes)
        _require(contents.classes.ndim == 1 and classes > 1 and targets == 1)
        shapes, batch = {"slope": (), "bias": (classes,), "noise": (), "doubt": ()}, (classes,) if classes > 2 else ()
    else:
        shapes, batch = dict.fromkeys(head, (targets,) if targets > 1 else ()), ()
    _require(all(head[name].shape == shape for name, shape in shapes.items()) and bool((head["noise"] >= 0).all()))
    _require(len(models) == targets > 0)
    _require(all(model.data.y.shape[:-1] == batch and model.data.x.shape[1] == len(columns) for model in models))
    _require(all(c.kind in ENCODINGS and len(set(c.categories)) == len(c.categories) for c in columns))
    texts = *contents.targets, *(text for c in columns for text in (c.name, *c.categories))
    _require(all(isinstance(text, str) for text in texts))


def _model(gp: dict[str, Any], tensors: dict[str, Tensor], prefix: str) -> TableGP:
    """One GP of the file. ``prefix`` starts the names of its tensors."""
    x, y, noise = tensors["inputs"], tensors[prefix + "targets"], tensors.get(prefix + "noise")
    data = Data(x, y, noise, tensors["centre"], tensors["scale"])
    _require(x.dim() == 2 and len(x) == y.shape[-1] > 0 and data.center.shape == data.scale.shape == x.shape[1:])
    _require(bool((data.scale > 0).all()) and (noise is None or noise.shape == x.shape[:1]))
    method = Method(gp["method"], gp["options"], tensors.get(prefix + "inducing"))
    _require((method.inducing is not None) == (method.name == "variational"))
    _require(method.inducing is None or (method.inducing.shape[1:] == x.shape[1:] and len(method.inducing) > 0))
    kernel, first = kernel_from_record(gp["kernel"]), data.rows(torch.arange(min(len(x), 2), device="cpu"))
    model, trial = (TableGP.at(rows, kernel, method, gp["mean"], gp["noise"]) for rows in (data, first))
    # Whether the kernel fits the columns and the method. Numerical trouble with two rows says nothing of the rest.
    with suppress(NotPSDError), jitter_log(set()):
        trial.moments(first.x)
    return model


def _summary(relevance: list[float], periods: list[Any], **others: Any) -> Summary:
    return Summary(relevance=tuple(relevance), periods=tuple(map(tuple, periods)), **others)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("its parts do not fit together")
