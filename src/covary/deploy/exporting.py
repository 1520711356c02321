"""`export`: a trained model as a verified file."""

import inspect
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from covary import settings
from covary._tensors import as_points
from covary.deploy.formats import Format, Signature, format_of, quietly
from covary.deploy.freezing import dtype_of, freeze
from covary.deploy.verification import DEFAULT_TOLERANCE, SIZES, Reference
from covary.errors import CovaryError, ExportError, ShapeError
from covary.likelihoods import Likelihood, _GaussianLikelihoodBase
from covary.models import GP


@dataclass(frozen=True)
class ExportReport:
    """What was written, and how far its outputs are from the float64 model's."""

    path: Path
    runtime: str
    dtype: torch.dtype
    inputs: dict[str, tuple[int | str, ...]]
    """Each input's shape, with ``"n"`` for the free number of points."""
    errors: dict[str, float]
    """Each output's largest absolute error."""
    sizes: tuple[int, ...]
    """The numbers of test points that were tried."""

    @property
    def max_error(self) -> float:
        return max(self.errors.values())

    def __str__(self) -> str:
        inputs = ", ".join(f"{name}[{', '.join(map(str, shape))}]" for name, shape in self.inputs.items())
        errors = ", ".join(f"{error:.1e} in the {name}" for name, error in self.errors.items())
        return (
            f"Wrote {self.path} ({str(self.dtype).removeprefix('torch.')}): {inputs} -> {', '.join(self.errors)}.\n"
            f"In {self.runtime}, at {', '.join(map(str, self.sizes))} points, the largest error is {errors}."
        )


def export(
    model: GP,
    path: str | os.PathLike[str],
    *,
    likelihood: Likelihood | None = None,
    variance: bool = True,
    dtype: torch.dtype | None = None,
    example: Tensor | Sequence[Tensor] | None = None,
    tolerance: float | None = None,
) -> ExportReport:
    """Write a model's predictions to a file that takes any number of test points, and check that file.

    The file is reloaded in its runtime and compared with the float64 model. Only then does it replace ``path``.

    Args:
        model: The model, in either mode. It is left as it is.
        path: Its ending picks the format: ``.onnx``, ``.pt`` (TorchScript) or ``.pt2`` (``torch.export``).
        likelihood, variance, dtype: As for `freeze`.
        example: Inputs shaped as the file's will be. By default the training inputs or inducing points, ``[n, d]``.
        tolerance: The error allowed in the mean, in standard deviations of the targets. The variance may be off by
            ten times this, relatively. By default 1e-3 in float32 and 1e-6 in float64.

    Raises:
        ExportError: If the model cannot be captured, or the file is too inexact. Nothing is written.
    """
    path = Path(path)
    file_format = format_of(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if dtype not in (None, *DEFAULT_TOLERANCE):
        raise ValueError(f"dtype must be torch.float32 or torch.float64, not {dtype}.")
    predictor = freeze(model, likelihood=likelihood, variance=variance, dtype=torch.float64)
    dtype = dtype or dtype_of(model)
    tolerance = DEFAULT_TOLERANCE[dtype] if tolerance is None else tolerance
    examples = _examples(model, example)
    inputs, outputs = _input_names(model, len(examples)), ["mean", "variance"][: 1 + variance]
    # A float64 model keeps its lower floor, so that small variances are not flattened in a float32 file.
    floor = settings.min_variance.value(torch.promote_types(dtype, dtype_of(model)))
    with settings.min_variance(floor, floor), _replacing(path) as draft:
        known, targets = model._known_points()
        if likelihood is not None and not isinstance(likelihood, _GaussianLikelihoodBase):
            targets = None  # probabilities and rates are not on the targets' scale
        reference = Reference(predictor, examples, known if known and known[0].numel() else None, targets)
        with _blaming_the_model(file_format), quietly(), torch.no_grad():
            file_format.write(predictor.to(dtype), Signature(reference.points(5, dtype), inputs, outputs), draft)
            errors = reference.errors(file_format.load(draft), dtype, tolerance)
    shapes = [("n",) if x.dim() == 1 else (*x.shape[:-2], "n", x.shape[-1]) for x in examples]
    named = dict(zip(inputs, shapes, strict=True)), dict(zip(outputs, errors, strict=True))
    return ExportReport(path, file_format.runtime, dtype, *named, SIZES)


def _examples(model: GP, example: Tensor | Sequence[Tensor] | None) -> list[Tensor]:
    known = model._known_points()[0]
    given = known if example is None else example
    if given is None:
        raise ValueError("The model holds no inputs to take their shape from. Pass some as example=x.")
    examples = [given] if isinstance(given, Tensor) else list(given)
    widths = [[as_points(x).shape[-1] for x in side] for side in (examples, known or examples)]
    if widths[0] != widths[1] or not all(x.numel() for x in examples):
        shapes = [tuple(x.shape) for x in examples]
        raise ShapeError(f"example must hold at least one point with {widths[1]} features, but has shape {shapes}.")
    return examples


def _input_names(model: GP, count: int) -> list[str]:
    """``x``, and for any further inputs what ``forward`` calls them."""
    declared = [
        p.name for p in inspect.signature(model.forward).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    further = declared[1:count]
    usable = len(further) == count - 1 and not {"x", "mean", "variance"} & set(further)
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


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A draft that takes the place of ``path`` in one step, and only if the block succeeds."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".covary-", dir=target.parent) as folder:
        draft = Path(folder, f"model{path.suffix.lower()}")
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(target)
