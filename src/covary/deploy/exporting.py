"""`export`: a trained model as a verified file."""

import inspect
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import covary
from covary import settings
from covary._files import replacing
from covary._memory import require_memory
from covary._posterior.pairing import FORWARD_ERRORS
from covary._tensors import as_points, widest
from covary.conversion import converted
from covary.deploy.formats import Format, Signature, format_of, quietly
from covary.deploy.freezing import assembled, condition
from covary.deploy.gradients import unrolled
from covary.deploy.members import Outputs, dtype_of, is_network, packed
from covary.deploy.predictor import Predictor
from covary.deploy.verification import DEFAULT_TOLERANCE, SIZES, Reference
from covary.errors import CovaryError, ExportError, ShapeError
from covary.likelihoods import _GaussianLikelihoodBase
from covary.models import ExactGP

Shape = tuple[int | str, ...]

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
        return (
            f"Wrote {self.path} ({str(self.dtype).removeprefix('torch.')}): {inputs} -> {', '.join(self.errors)}.\n"
            f"In {self.runtime}, at {', '.join(map(str, self.sizes))} points, the largest error is {errors}."
            + f"\nThe low rank overstates variances by up to {self.rank_error:.1e}." * bool(self.rank_error)
            + "".join(f"\n{note}" for note in self.notes)
        )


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
    model, likelihood = converted(model, likelihood, example)
    predictor = assembled(model, likelihood, head, Outputs(variance, covariance, gradients), dtype)
    own_dtype = widest(*[dtype_of(member.model) for member in predictor._members])
    dtype = dtype or own_dtype
    tolerance = DEFAULT_TOLERANCE[dtype] if tolerance is None else tolerance
    # A float64 model keeps its lower floor, so that small variances are not flattened in a float32 file.
    floor = settings.min_variance.value(widest(dtype, own_dtype))

    with settings.min_variance(floor, floor), replacing(path) as draft, torch.inference_mode(False), torch.no_grad():
        known, targets = predictor.cpu().double()._known_points(example if isinstance(example, Tensor) else None)
        examples = _examples(known, example)
        metadata = _metadata(model, predictor, examples, feature_names or described.get("feature_names"))
        metadata |= {key: value for key, value in described.items() if key != "feature_names"}
        metadata["rank"] = condition(predictor, rank)
        needed = _COPIES * sum(buffer.nbytes for buffer in predictor.buffers())
        advice = "Export with variance=False, or with rank= for a smaller variance."
        require_memory(needed, torch.device("cpu"), "Writing and checking this file", advice)
        if not isinstance(predictor._members[0].likelihood, _GaussianLikelihoodBase | None):
            targets = None  # probabilities and rates are not on the targets' scale
        free = None if is_network(model) and examples[0].dim() > 2 else _free_dimensions(predictor, examples)
        reference = Reference(predictor, examples, known if known and known[0].numel() else None, free, gradients)
        inputs = dict(zip(_input_names(predictor, len(examples)), (_shape(x, free) for x in examples), strict=True))
        names, sample = predictor.output_names, reference.points(_CAPTURED_AT, dtype)
        metadata |= {"dtype": str(dtype).removeprefix("torch."), "inputs": inputs, "outputs": names}
        with _blaming_the_model(file_format), quietly():
            module = unrolled(predictor.to(dtype), sample) if gradients else predictor.to(dtype)
            file_format.write(module, Signature(sample, inputs, names, json.dumps(metadata)), draft)
            errors = reference.errors(file_format.load(draft), names, targets, dtype, tolerance)
    errors |= {name: errors[name] + predictor.rank_error for name in ("variance", "covariance") if name in errors}
    return ExportReport(path, file_format.runtime, dtype, inputs, errors, SIZES, predictor.rank_error, tuple(notes))


def _examples(known: Sequence[Tensor] | None, example: Tensor | Sequence[Tensor] | None) -> list[Tensor]:
    given = known if example is None else example
    if given is None:
        raise ValueError("The model holds no inputs to take their shape from. Pass some as example=x.")
    examples = [given] if isinstance(given, Tensor) else list(given)
    widths = [[as_points(x).shape[-1] for x in side] for side in (examples, known or examples)]
    if widths[0] != widths[1] or not all(x.numel() for x in examples):
        shapes = [tuple(x.shape) for x in examples]
        raise ShapeError(f"example must hold at least one point with {widths[1]} features, but has shape {shapes}.")
    return [x.detach().cpu() for x in examples]


def _free_dimensions(predictor: Predictor, examples: Sequence[Tensor]) -> int:
    """How many of the examples' leading dimensions the model has no batch for."""
    wide = [x.double() if x.is_floating_point() else x for x in examples]
    for free in range(min(x.dim() for x in examples) - 2, 0, -1):
        with suppress(*FORWARD_ERRORS):
            for size in (2, 3):
                predictor._moments(
                    [x[(0,) * free][..., :2, :].expand(*[size] * free, *[-1] * (x.dim() - free)) for x in wide]
                )
            return free
    return 0


def _shape(x: Tensor, free: int | None) -> Shape:
    if free is None or x.dim() == 1:
        return "n", *x.shape[1:]
    return *(f"b{i}" for i in range(free)), *x.shape[free:-2], "n", x.shape[-1]


def _metadata(model: Any, predictor: Predictor, examples: Sequence[Tensor], names: Any) -> dict[str, Any]:
    if names is not None:
        names, width = (
            None if isinstance(names, str) else [str(name) for name in names],
            as_points(examples[0]).shape[-1],
        )
        if names is None or len(names) != width:
            raise ShapeError(f"feature_names must be a list of {width} names, one for each column of the input.")
    exact = [member.model for member in predictor._members if isinstance(member.model, ExactGP)]
    sizes = [gp.train_inputs[0].shape[-2] for gp in exact if gp.train_inputs]
    likelihood = predictor._members[0].likelihood
    return {
        "covary_version": covary.__version__,
        "model": type(model).__name__,
        "likelihood": likelihood and type(likelihood).__name__,
        "feature_names": names,
        "training_size": sum(sizes) if sizes else None,
    }


def _input_names(predictor: Predictor, count: int) -> list[str]:
    """``x``, and for any further inputs what ``forward`` calls them."""
    parameters = inspect.signature(predictor._members[0].model.forward).parameters.values()
    further = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][1:count]
    usable = len(further) == count - 1 and not {"x", *predictor.output_names} & set(further)
    return ["x", *(further if usable else (f"x{i}" for i in range(1, count)))]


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
