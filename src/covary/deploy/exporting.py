"""`export`: a trained model as a verified file."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import covary
from covary import settings
from covary._capture import without_autocast
from covary._files import replacing
from covary._memory import require_memory
from covary._tensors import as_points, widest
from covary.conversion import converted, listed
from covary.deploy.formats import Format, Signature, format_of, quietly
from covary.deploy.freezing import assembled, condition
from covary.deploy.gradients import unrolled
from covary.deploy.inputs import Shape, checked_examples, free_dimensions, named_shapes
from covary.deploy.members import Outputs, dtype_of, is_network, packed
from covary.deploy.predictor import Predictor
from covary.deploy.verification import DEFAULT_TOLERANCE, SIZES, Reference
from covary.errors import CovaryError, ExportError, ShapeError
from covary.models import ExactGP

_CAPTURED_AT = 5
_COPIES = 3  # of the predictor's tensors, that an exporter and then the runtime hold


@dataclass(frozen=True)
class ExportReport:
    """What was written, and how far its outputs are from the float64 model's."""

    path: Path
    runtime: str
    dtype: torch.dtype
    inputs: dict[str, Shape]
    """Each input's shape, with ``"n"`` for the free number of points and ``"b0"``, ... for free batches."""
    errors: dict[str, float]
    """Each output's largest absolute error."""
    sizes: tuple[int, ...]
    """The numbers of test points that were tried."""
    rank_error: float = 0.0
    """The part of the variance's error that comes from ``rank=``, all of it upwards."""
    notes: tuple[str, ...] = ()
    """For an estimator, how its inputs must be encoded."""

    @property
    def max_error(self) -> float:
        return max(self.errors.values())

    def __str__(self) -> str:
        inputs = ", ".join(f"{name}[{', '.join(map(str, shape))}]" for name, shape in self.inputs.items())
        errors = ", ".join(f"{error:.1e} in the {name}" for name, error in self.errors.items())
        lines = [
            f"Wrote {self.path} ({str(self.dtype).removeprefix('torch.')}): {inputs} -> {', '.join(self.errors)}.",
            f"In {self.runtime}, at {', '.join(map(str, self.sizes))} points, the largest error is {errors}.",
        ]
        if self.rank_error:
            lines.append(f"The low rank overstates variances by up to {self.rank_error:.1e}.")
        return "\n".join([*lines, *self.notes])


def export(
    model: Any,
    path: str | os.PathLike[str],
    *,
    likelihood: torch.nn.Module | None = None,
    variance: bool = True,
    covariance: bool = False,
    gradients: bool = False,
    rank: int | None = None,
    dtype: torch.dtype | None = None,
    example: Tensor | Sequence[Tensor] | None = None,
    feature_names: Sequence[str] | None = None,
    tolerance: float | None = None,
) -> ExportReport:
    """Write a model's predictions to a file that takes any number of test points, and check that file.

    The file is reloaded in its runtime and compared with the float64 model. Only then does it replace ``path``.

    Args:
        model: The model, in either mode and on any device. It is left as it is. It may be GPyTorch's or BoTorch's,
            or a fitted estimator from `covary.sklearn`.
        path: Its ending picks the format: ``.onnx``, ``.pt`` (TorchScript) or ``.pt2`` (``torch.export``).
        likelihood, variance, covariance, gradients, rank, dtype: As for `freeze`.
        example: Inputs shaped as the file's will be. By default the training inputs or inducing points, ``[n, d]``.
            Leading dimensions that the model has no batch for may have any size in the file.
        feature_names: One for each column of the first input, for the file's metadata.
        tolerance: The error allowed in the mean, in standard deviations of the targets. The other outputs may be off
            by ten times this, relatively. By default 1e-3 in float32 and 1e-6 in float64.

    Raises:
        ExportError: If the model cannot be captured, or the file is too inexact. Nothing is written.
    """
    path = Path(path)
    file_format = format_of(path)
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be a positive number, not {tolerance}.")
    model, head, described, notes = packed(model, likelihood, dtype)
    given = listed(example)
    model, likelihood = converted(model, likelihood, given)
    predictor = assembled(model, likelihood, head, Outputs(variance, covariance, gradients), dtype)
    own_dtype = widest(*[dtype_of(member.model) for member in predictor._members])
    dtype = dtype or own_dtype
    tolerance = DEFAULT_TOLERANCE[dtype] if tolerance is None else tolerance
    # A float64 model keeps its lower floor, so that small variances are not flattened in a float32 file.
    floor = settings.min_variance.value(widest(dtype, own_dtype))

    with (
        settings.min_variance(floor, floor),
        replacing(path) as draft,
        torch.inference_mode(False),
        torch.no_grad(),
        without_autocast(),
    ):
        predictor.cpu().double()
        known, targets = predictor._known_points(like=given[0] if len(given) == 1 else None)
        examples = checked_examples(given, known)
        metadata = _metadata(model, predictor) | described
        metadata["feature_names"] = _checked_names(feature_names, examples[0]) or described.get("feature_names")
        metadata["rank"] = condition(predictor, rank)
        _require_room(predictor)

        free = None if is_network(model) and examples[0].dim() > 2 else free_dimensions(predictor, examples)
        inputs, names = named_shapes(predictor, examples, free), predictor.output_names
        metadata |= {"dtype": str(dtype).removeprefix("torch."), "inputs": inputs, "outputs": names}
        reference = Reference(predictor, examples, known if known and known[0].numel() else None, free, gradients)
        sample = reference.points(_CAPTURED_AT, dtype)
        with _blaming_the_model(file_format), quietly():
            module = unrolled(predictor.to(dtype), sample) if gradients else predictor.to(dtype)
            file_format.write(module, Signature(sample, inputs, names, json.dumps(metadata)), draft)
            errors = reference.errors(file_format.load(draft), names, targets, dtype, tolerance)
    errors |= {name: errors[name] + predictor.rank_error for name in ("variance", "covariance") if name in errors}
    return ExportReport(path, file_format.runtime, dtype, inputs, errors, SIZES, predictor.rank_error, tuple(notes))


def _require_room(predictor: Predictor) -> None:
    needed = _COPIES * sum(buffer.nbytes for buffer in predictor.buffers())
    advice = "Export with variance=False, or with rank= for a smaller variance."
    require_memory(needed, torch.device("cpu"), "Writing and checking this file", advice)


def _checked_names(names: Sequence[str] | None, x: Tensor) -> list[str] | None:
    if names is None:
        return None
    found, width = [str(name) for name in names], as_points(x).shape[-1]
    if isinstance(names, str) or len(found) != width:
        raise ShapeError(f"feature_names must be a list of {width} names, one for each column of the input.")
    return found


def _metadata(model: Any, predictor: Predictor) -> dict[str, Any]:
    exact = [member.model for member in predictor._members if isinstance(member.model, ExactGP)]
    sizes = [gp.train_inputs[0].shape[-2] for gp in exact if gp.train_inputs]
    likelihood = predictor._members[0].likelihood
    return {
        "covary_version": covary.__version__,
        "model": type(model).__name__,
        "likelihood": likelihood and type(likelihood).__name__,
        "feature_names": None,
        "training_size": sum(sizes) if sizes else None,
    }


@contextmanager
def _blaming_the_model(file_format: Format) -> Iterator[None]:
    """Turn an exporter's or a runtime's failure into one that says what to change."""
    try:
        yield
    except (CovaryError, OSError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ExportError(
            f"The model does not run in {file_format.runtime}: {type(cause).__name__}: {str(cause).strip()[:500]}\n"
            "Its forward, and any kernel or mean of your own, must not branch on values or sizes, and may use only "
            "operations that the format has."
        ) from error
