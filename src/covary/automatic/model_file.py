"""The ``.covary`` file: safetensors with a JSON description. docs/model-file.md defines it."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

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
from covary.automatic.calibration import Calibrated
from covary.automatic.columns import ENCODINGS, Column
from covary.automatic.fitted import Classification, Fitted, Regression
from covary.automatic.inputs import Inputs
from covary.automatic.kernel_records import kernel_from_record, kernel_to_record
from covary.automatic.mixtures import Mixture
from covary.automatic.models import Data, Method, Scaling, TableGP
from covary.automatic.observations import Link, Normal, Support
from covary.automatic.propagation import Softmax
from covary.automatic.recipes import Fit, Member
from covary.automatic.summary import Summary
from covary.automatic.version1 import upgraded
from covary.automatic.warp_records import warp_from_record, warp_to_record
from covary.errors import ModelFileError, NotPSDError
from covary.kernels import Kernel

VERSION = 2
OBSERVATIONS: dict[str, Any] = {"normal": Normal, "calibrated": Calibrated, "softmax": Softmax}
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_PARAMETERS = {
    "GPRegressor": {"kernel", "method", "random_state", "device", "noise"},
    "GPClassifier": {"kernel", "method", "random_state", "device"},
}


class Contents(NamedTuple):
    """A model file's JSON description, and its tensors by name."""

    text: str
    arrays: dict[str, np.ndarray]


def write(fitted: Fitted, path: str | os.PathLike[str]) -> None:
    """Write the file. An earlier model there is replaced once the new one is whole."""
    text, arrays = contents_of(fitted)
    with atomic_write(Path(path), MODEL) as draft:
        draft.write_bytes(safetensors.numpy.save(arrays, {"covary": text, "sha256": _digest(text, arrays)}))


def contents_of(fitted: Fitted) -> Contents:
    """What a file holds of a model. Raises `ModelFileError` if that would lose any of the user's code."""
    text, first = json.dumps(_description(fitted), allow_nan=False), fitted.mixtures[0]
    tensors: dict[str, Tensor | None] = {"inputs": first.x, **dict(first.inputs.named_buffers())}
    for i, mixture in enumerate(fitted.mixtures):
        tensors[f"{i}.noise"] = mixture.known_noise
        for j, (member, effects) in enumerate(zip(mixture.fit.members, mixture.missing_effects(), strict=True)):
            data = member.gp.data
            own = {"rows": member.rows, "targets": data.y, "noise": data.noise, "inducing": member.gp.method.inducing}
            own |= {"effects": effects, **dict(data.scaling.named_buffers("scaling", remove_duplicate=False))}
            own |= dict(member.observation.named_buffers("observation", recurse=False, remove_duplicate=False))
            tensors |= {f"{i}.{j}.{name}": tensor for name, tensor in own.items()}
    arrays = {name: tensor.detach().cpu().double() for name, tensor in tensors.items() if tensor is not None}
    return Contents(text, {name: tensor.contiguous().numpy() for name, tensor in arrays.items()})


def _as_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata as plain JSON values. NumPy's and torch's numbers, which scores often are, become Python's."""
    try:
        return json.loads(json.dumps(dict(metadata), allow_nan=False, default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise ValueError("metadata must be a dict of text, finite numbers, None, lists and such dicts.") from None


def _description(fitted: Fitted) -> dict[str, Any]:
    """The JSON part of the file."""
    kernel, classes = fitted.parameters["kernel"], fitted.classes
    return {
        "version": VERSION,
        "written_by": f"covary {covary.__version__}",
        "estimator": "GPRegressor" if classes is None else "GPClassifier",
        "parameters": fitted.parameters | ({"kernel": kernel_to_record(kernel)} if isinstance(kernel, Kernel) else {}),
        "columns": [asdict(column) for column in fitted.columns],
        "named": fitted.named,
        "globe": fitted.mixtures[0].inputs.globe,
        "targets": fitted.targets,
        "classes": None if classes is None else np.array(classes.tolist()).tolist(),
        "mixtures": [
            {
                "members": [_member_record(member) for member in mixture.fit.members],
                "support": _support_record(mixture.fit.support),
                "summary": asdict(summary),
            }
            for mixture, summary in zip(fitted.mixtures, fitted.summaries, strict=True)
        ],
        "metadata": _as_json(fitted.metadata),
    }


def _member_record(member: Member) -> dict[str, Any]:
    gp, warp = member.gp, getattr(member.observation, "warp", None)
    return {
        "weight": float(member.weight),
        "kernel": kernel_to_record(gp.kernel),
        "terms": member.terms,
        "mean": gp.level,
        "noise": gp.noise,
        "method": gp.method.name,
        "options": gp.method.options,
        "observation": {kind: name for name, kind in OBSERVATIONS.items()}[type(member.observation)],
        "warp": warp and warp_to_record(warp),
    }


def _support_record(support: Support) -> dict[str, Any]:
    """JSON has no infinity, so a bound that is not there is left out."""
    bounds = {"lower": support.lower, "upper": support.upper}
    return {name: float(bound) for name, bound in bounds.items() if np.isfinite(bound)} | {"whole": bool(support.whole)}


def _digest(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def read(path: str | os.PathLike[str], device: torch.device) -> Any:
    """The file's `Regression` or `Classification`. Nothing in it is run, and any fault raises `ModelFileError`."""
    with open(path, "rb"):  # so that a missing or unreadable file raises the usual OSError
        pass
    try:
        with safe_open(path, framework="np") as file:
            header = file.metadata() or {}
            if "covary" not in header:
                raise ModelFileError(f"{path} is a safetensors file, but not a covary model.")
            _require_known_version(json.loads(header["covary"]), path)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _digest(header["covary"], arrays) != header["sha256"]:
            raise ValueError("its checksum does not match")
        return restored(Contents(header["covary"], arrays), device)
    except ModelFileError:
        raise
    except SafetensorError:  # its own words, such as "header too large", would mislead about a table
        raise ModelFileError(f"{path} is truncated, or is not a covary model file.") from None
    except OSError as error:
        raise ModelFileError(f"{path} is truncated, or is not a covary model file ({error}).") from None
    except _MALFORMED as error:
        if isinstance(error, MemoryError) or is_device_full(error):  # no fault of the file
            raise
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise ModelFileError(f"{path} is damaged: {reason[:200].rstrip('.')}.") from None


def _require_known_version(description: dict[str, Any], source: Any) -> None:
    if description["version"] > VERSION:
        raise ModelFileError(
            f"{source} has format version {description['version']}, which is newer than the {VERSION} that "
            f"covary {covary.__version__} reads. Upgrade covary."
        )


def restored(contents: Contents, device: torch.device) -> Fitted:
    """The model that a file's contents define, on ``device``."""
    description, arrays = json.loads(contents.text), contents.arrays
    _require_known_version(description, "This model")
    for name, array in arrays.items():
        if array.dtype != np.float64 or (np.isinf(array) if name == "inputs" else ~np.isfinite(array)).any():
            raise ValueError("its tensors are not all finite float64")
    if description["version"] == 1:
        description, arrays = upgraded(description, arrays)
    with torch.inference_mode(False), entry_point():
        return _fitted(description, {name: torch.tensor(array, device=device) for name, array in arrays.items()})


def _fitted(description: dict[str, Any], tensors: dict[str, Tensor]) -> Fitted:
    kind, parameters, records = description["estimator"], description["parameters"], description["mixtures"]
    _require(parameters.keys() <= _PARAMETERS[kind])
    if isinstance(kernel := parameters["kernel"], dict):
        kernel = kernel_from_record(kernel, exactly=False)
    columns = tuple(Column(c["name"], c["kind"], tuple(c["categories"])) for c in description["columns"])
    _require(all(c.kind in ENCODINGS and len(set(c.categories)) == len(c.categories) for c in columns))
    targets = tuple(description["targets"])
    _require(all(isinstance(text, str) for text in (*targets, *(t for c in columns for t in (c.name, *c.categories)))))
    x, inputs = tensors["inputs"], Inputs(tensors["fill"], tensors.get("axes"), description["globe"])
    _require(x.dim() == 2 and x.shape[1:] == inputs.fill.shape == (len(columns),) and len(records) == len(targets) > 0)
    _require(len(set(inputs.globe) & set(range(len(columns)))) == len(inputs.globe) == 2 * (inputs.axes is not None))
    classes = np.array(description["classes"]) if kind == "GPClassifier" else None
    _require(classes is None or (classes.ndim == 1 and len(classes) > 1 and len(targets) == 1))
    mixtures = [_mixture(record, _under(f"{i}.", tensors), x, columns, inputs) for i, record in enumerate(records)]
    for mixture in mixtures:
        _try_out(mixture, classes)
    return (Regression if classes is None else Classification)(
        parameters | {"kernel": kernel},
        columns,
        bool(description["named"]),
        targets,
        mixtures,
        classes,
        dict(description["metadata"]),
        [_summary(**record["summary"]) for record in records],
    )


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _mixture(
    record: dict[str, Any], tensors: dict[str, Tensor], x: Tensor, columns: tuple[Column, ...], inputs: Inputs
) -> Mixture:
    each, complete = [_under(f"{j}.", tensors) for j in range(len(record["members"]))], inputs(x)
    members = [_member(member, own, complete) for member, own in zip(record["members"], each, strict=True)]
    summary, support, noise = _summary(**record["summary"]), Support(**record["support"]), tensors.get("noise")
    _require(len(members) > 0 and support.lower <= support.upper and (noise is None or noise.shape == x.shape[:1]))
    effects = [own["effects"] for own in each] if "effects" in each[0] else None
    _require(all(own.dim() == 2 and len(own) == len(columns) for own in effects or ()))
    fit = Fit(members, summary.log_evidence, summary.n_learned or len(x), summary.suspects, support)
    return Mixture(fit, x, columns, inputs, noise, effects)


def _member(record: dict[str, Any], tensors: dict[str, Tensor], complete: Tensor) -> Member:
    rows = tensors["rows"].long() if "rows" in tensors else None
    _require(rows is None or (rows.shape == rows.unique().shape and bool(((rows >= 0) & (rows < len(complete))).all())))
    x, y, noise = complete if rows is None else complete[rows], tensors["targets"], tensors.get("noise")
    scaling = Scaling(**_under("scaling.", tensors))
    _require(len(x) == y.shape[-1] > 0 and all(each.shape == x.shape[1:] for each in scaling.buffers()))
    _require(bool((scaling.scale > 0).all()) and (noise is None or noise.shape in (x.shape[:1], y.shape)))
    method = Method(record["method"], record["options"], tensors.get("inducing"))
    _require((method.inducing is not None) == (method.name == "variational"))
    _require(method.inducing is None or (method.inducing.shape[1:] == x.shape[1:] and len(method.inducing) > 0))
    kernel, terms = kernel_from_record(record["kernel"]), tuple(record["terms"])
    gp = TableGP.at(Data(x, y, noise, scaling), kernel, method, record["mean"], record["noise"])
    warp = {} if record["warp"] is None else {"warp": warp_from_record(record["warp"]).to(x.device)}
    observation = OBSERVATIONS[record["observation"]](**_under("observation.", tensors), **warp)
    _require(bool(getattr(observation, "noise", 0) >= 0) and 0 < record["weight"] < np.inf)
    _require(all(isinstance(term, str) for term in terms))
    return Member(gp, observation, float(record["weight"]), terms, rows)


def _try_out(mixture: Mixture, classes: np.ndarray | None) -> None:
    """Predict from two rows, which shows whether the kernels, the methods and the observations fit the data."""
    few, x = [], mixture.x[:1].expand(3, -1)
    for member in mixture.fit.members:
        gp, count = member.gp, 1 if classes is None else len(classes)
        _require(isinstance(member.observation, Normal if classes is None else Link))
        _require(gp.data.y.shape[:-1] == ((count,) if count > 2 else ()))
        data = gp.data.rows(torch.arange(min(len(gp.data), 2), device="cpu"))
        few.append(replace(member, gp=TableGP.at(data, gp.kernel, gp.method, gp.level, gp.noise), rows=None))
    trial = replace(mixture, fit=replace(mixture.fit, members=few))
    with suppress(NotPSDError), jitter_log(set()):  # numerical trouble with two rows says nothing of the rest
        moments = trial.latent(x)
        if classes is None:
            found = trial.combiner.prediction(trial.inputs(x), moments).variance
        else:
            found = trial.combiner.probabilities(moments)
        _require(found.shape == ((3,) if classes is None else (3, len(classes))) and bool((found >= 0).all()))


def _summary(relevance: list[float], periods: list[Any], suspects: Any = (), **others: Any) -> Summary:
    return Summary(relevance=tuple(relevance), periods=tuple(map(tuple, periods)), suspects=tuple(suspects), **others)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("its parts do not fit together")
