"""The ``.covary`` file: safetensors with a JSON description. docs/model-file.md defines it."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

import covary
from covary import settings
from covary._runtime.entry import entry_point
from covary._runtime.files import MODEL, atomic_write
from covary._runtime.memory import is_device_full
from covary.automatic.columns import ENCODINGS, Column
from covary.automatic.heads import Probabilities, Units
from covary.automatic.kernel_records import kernel_from_record, kernel_to_record
from covary.automatic.models import Data, Method, TableGP
from covary.automatic.summary import Summary
from covary.errors import ModelFileError, NotPSDError
from covary.kernels import Kernel
from covary.sklearn.estimators import GPClassifier, GPRegressor, checked_device, require_plain_predictions

VERSION = 1
_ESTIMATORS: dict[str, Any] = {"GPRegressor": GPRegressor, "GPClassifier": GPClassifier}
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def save(
    estimator: GPRegressor | GPClassifier, path: str | os.PathLike[str], metadata: Mapping[str, Any] | None = None
) -> None:
    """Write a fitted estimator, training data included, to one file that holds no code.

    Args:
        estimator: A fitted `GPRegressor` or `GPClassifier`.
        path: By convention it ends in ``.covary``. An earlier model there is replaced once the new one is whole.
        metadata: Any JSON of your own, which `load` gives back as ``metadata_``. By default, that attribute.

    Raises:
        FileExistsError: If ``path`` holds anything but a model. It is left as it is.
    """
    if not isinstance(estimator, GPRegressor | GPClassifier):
        raise TypeError(
            f"save takes a GPRegressor or GPClassifier, not a {type(estimator).__name__}. "
            "For any other model, use its state_dict or covary.export."
        )
    check_is_fitted(estimator)
    require_plain_predictions(estimator, ModelFileError)
    data = estimator._models[0].data
    tensors = {"inputs": data.x, "centre": data.center, "scale": data.scale}
    tensors |= {f"head.{name}": tensor for name, tensor in estimator._head.named_buffers()}
    for i, model in enumerate(estimator._models):
        own = {"targets": model.data.y, "noise": model.data.noise, "inducing": model.method.inducing}
        tensors |= {f"gp{i}.{name}": tensor for name, tensor in own.items() if tensor is not None}
    arrays = {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}
    own_json = _as_json(estimator.metadata_ if metadata is None else metadata)
    text = json.dumps(_description(estimator, own_json), allow_nan=False)
    with atomic_write(Path(path), MODEL) as draft:
        draft.write_bytes(safetensors.numpy.save(arrays, {"covary": text, "sha256": _digest(text, arrays)}))


def _as_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata as plain JSON values. NumPy's and torch's numbers, which scores often are, become Python's."""
    try:
        return json.loads(json.dumps(dict(metadata), allow_nan=False, default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise ValueError("metadata must be a dict of text, finite numbers, None, lists and such dicts.") from None


def _description(estimator: Any, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON part of the file."""
    classifies, kernel, seed = isinstance(estimator, GPClassifier), estimator.kernel, estimator.random_state
    parameters = {
        "kernel": kernel_to_record(kernel) if isinstance(kernel, Kernel) else kernel,
        "method": estimator.method,
        "random_state": int(seed) if isinstance(seed, int | np.integer) else None,
    }
    return {
        "version": VERSION,
        "written_by": f"covary {covary.__version__}",
        "estimator": "GPClassifier" if classifies else "GPRegressor",
        "parameters": parameters | ({} if classifies else {"noise": np.asarray(estimator.noise).tolist()}),
        "columns": [asdict(column) for column in estimator.columns_],
        "named": hasattr(estimator, "feature_names_in_"),
        "targets": estimator.target_names_,
        "classes": np.array(estimator.classes_.tolist()).tolist() if classifies else None,
        "gps": [
            {
                "kernel": kernel_to_record(model.kernel),
                "mean": model.level,
                "noise": model.noise,
                "method": model.method.name,
                "options": model.method.options,
                "summary": asdict(summary),
            }
            for model, summary in zip(estimator._models, estimator.summaries_, strict=True)
        ],
        "metadata": metadata,
    }


def _digest(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Any:
    """The estimator that `save` or ``covary fit`` wrote. Nothing in the file is run.

    Args:
        path: A ``.covary`` file.
        device: Where it predicts, such as ``"cuda"``, wherever it was fitted. It must have float64.

    Returns:
        A fitted `GPRegressor` or `GPClassifier`.

    Raises:
        ModelFileError: If the file is truncated, damaged, not covary's, or from a newer release.
    """
    destination = checked_device(device)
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
            tensors = {name: torch.tensor(array, device=destination) for name, array in arrays.items()}
            return _estimator(description, tensors).set_params(device=device)
    except ModelFileError:
        raise
    except (SafetensorError, OSError) as error:
        raise ModelFileError(f"{path} is truncated, or is not a covary model file ({error}).") from None
    except _MALFORMED as error:
        if isinstance(error, MemoryError) or is_device_full(error):  # no fault of the file
            raise
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise ModelFileError(f"{path} is damaged: {reason[:200].rstrip('.')}.") from None


def _estimator(description: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
    """The fitted estimator that a file's description and tensors define."""
    parameters = description["parameters"]
    kernel = parameters["kernel"]
    kernel = kernel_from_record(kernel, exactly=False) if isinstance(kernel, dict) else kernel
    estimator = _ESTIMATORS[description["estimator"]](**parameters | {"kernel": kernel})
    columns = tuple(Column(c["name"], c["kind"], tuple(c["categories"])) for c in description["columns"])
    estimator.columns_, estimator.n_features_in_ = columns, len(columns)
    if description["named"]:
        estimator.feature_names_in_ = np.array([column.name for column in columns], dtype=object)
    estimator.target_names_, estimator.metadata_ = tuple(description["targets"]), dict(description["metadata"])
    estimator._models = [_model(gp, tensors, f"gp{i}.") for i, gp in enumerate(description["gps"])]
    estimator.summaries_ = tuple(_summary(**gp["summary"]) for gp in description["gps"])
    head = {name.removeprefix("head."): tensor for name, tensor in tensors.items() if name.startswith("head.")}
    if isinstance(estimator, GPClassifier):
        estimator.classes_, estimator._head = np.array(description["classes"]), Probabilities(**head)
    else:
        estimator._head = Units(**head)
    _check(estimator, head)
    return estimator


def _check(estimator: Any, head: dict[str, Tensor]) -> None:
    """Reject inconsistent shapes and names, which would otherwise fail only in a prediction."""
    columns, models, targets = estimator.columns_, estimator._models, len(estimator.target_names_)
    shapes: dict[str, tuple[int, ...]]
    if isinstance(estimator, GPClassifier):
        classes = len(estimator.classes_)
        _require(estimator.classes_.ndim == 1 and classes > 1 and targets == 1)
        shapes, batch = {"slope": (), "bias": (classes,), "noise": (), "doubt": ()}, (classes,) if classes > 2 else ()
    else:
        shapes, batch = dict.fromkeys(head, (targets,) if targets > 1 else ()), ()
    _require(all(head[name].shape == shape for name, shape in shapes.items()) and bool((head["noise"] >= 0).all()))
    _require(len(models) == targets > 0)
    _require(all(model.data.y.shape[:-1] == batch and model.data.x.shape[1] == len(columns) for model in models))
    _require(all(c.kind in ENCODINGS and len(set(c.categories)) == len(c.categories) for c in columns))
    texts = *estimator.target_names_, *(text for c in columns for text in (c.name, *c.categories))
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
    with suppress(NotPSDError), settings._jitter_log(set()):
        trial.moments(first.x)
    return model


def _summary(relevance: list[float], periods: list[Any], **others: Any) -> Summary:
    return Summary(relevance=tuple(relevance), periods=tuple(map(tuple, periods)), **others)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("its parts do not fit together")
