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
from covary.deploy.verification import DEFAULT_TOLERANCE, SIZES, Discrepancy, compare, outputs_of, sample_points
from covary.errors import CovaryError, ExportError
from covary.likelihoods import Likelihood
from covary.models import ExactGP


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
            f"Wrote {self.path} ({_name(self.dtype)}): {inputs} -> {', '.join(self.errors)}.\n"
            f"In {self.runtime}, at {', '.join(map(str, self.sizes))} points, the largest error is {errors}."
        )


def export(
    model: ExactGP,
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
        example: Inputs shaped as the file's will be. By default the training inputs, ``[n, d]``.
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
    examples = _examples(model, example)

    def points(count: int, seed: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        # Drawn in the model's own precision: a narrower file answers for what it rounds off its inputs.
        drawn = sample_points([as_points(x) for x in examples], count, seed)
        drawn = [x.squeeze(-1) if like.dim() == 1 else x for x, like in zip(drawn, examples, strict=True)]
        return tuple(x.to(dtype) if x.is_floating_point() else x for x in drawn)

    floor = settings.min_variance.value(torch.promote_types(dtype, dtype_of(model)))
    with settings.min_variance(floor, floor):
        expected = [outputs_of(predictor, points(size, size, torch.float64)) for size in SIZES]
        signature = Signature(
            points(5, 0, dtype), _input_names(model, len(examples)), ["mean", "variance"][: 1 + variance]
        )
        with _replacing(path) as draft:
            found = _round_trip(
                file_format, predictor.to(dtype), signature, draft, [points(size, size, dtype) for size in SIZES]
            )
            tolerance = DEFAULT_TOLERANCE[dtype] if tolerance is None else tolerance
            trials = [
                compare(*pair, _spread(model, expected[-1][0]), tolerance) for pair in zip(found, expected, strict=True)
            ]
            worst = {
                name: Discrepancy(*map(max, *column))
                for name, column in zip(signature.outputs, zip(*trials, strict=True), strict=True)
            }
            _require_agreement(worst, dtype, file_format, tolerance)
    shapes = {
        name: ("n",) if x.dim() == 1 else (*x.shape[:-2], "n", x.shape[-1])
        for name, x in zip(signature.inputs, examples, strict=True)
    }
    return ExportReport(path, file_format.runtime, dtype, shapes, {name: d.error for name, d in worst.items()}, SIZES)


def _examples(model: ExactGP, example: Tensor | Sequence[Tensor] | None) -> list[Tensor]:
    given = model.train_inputs if example is None else example
    if given is None:
        raise ValueError("The model holds no inputs to take their shape from. Pass some as example=x.")
    examples = list(given) if isinstance(given, tuple | list) else [given]
    if not all(as_points(x).numel() for x in examples):
        raise ValueError("The example needs at least one point.")
    return examples


def _input_names(model: ExactGP, count: int) -> list[str]:
    """``x``, and for any further inputs what ``forward`` calls them."""
    declared = [
        p.name for p in inspect.signature(model.forward).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    further = declared[1:count]
    usable = len(further) == count - 1 and not {"x", "mean", "variance"} & set(further)
    return ["x", *(further if usable else (f"x{i}" for i in range(1, count)))]


def _spread(model: ExactGP, means: Tensor) -> Tensor:
    """The size of what is being predicted."""
    targets = means if model.train_targets is None else model.train_targets.detach().cpu().double()
    level = targets.nanmean(-1, keepdim=True)
    spread = (targets - level).square().nanmean(-1, keepdim=True).sqrt()
    return spread.where(spread > 1e-6 * level.abs(), level.abs().clamp_min(1).nan_to_num(1))


def _round_trip(
    file_format: Format, module: torch.nn.Module, signature: Signature, path: Path, queries: Sequence[Sequence[Tensor]]
) -> list[list[Tensor]]:
    try:
        with quietly(), torch.no_grad():
            file_format.write(module, signature, path)
            run = file_format.load(path)
            return [outputs_of(run, query) for query in queries]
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


def _require_agreement(
    worst: dict[str, Discrepancy], dtype: torch.dtype, file_format: Format, tolerance: float
) -> None:
    name, failure = max(worst.items(), key=lambda item: item[1].share)
    if failure.share <= 1:
        return
    remedy = (
        "float32 is too inexact for this model: export with dtype=torch.float64."
        if dtype == torch.float32
        else "The model's forward may branch on its inputs' values or sizes, or its noise may be too small to be stable."
    )
    raise ExportError(
        f"In {_name(dtype)}, the {name} from {file_format.runtime} is off by {failure.error:.1e}, "
        f"{failure.share:.1f} times what tolerance={tolerance:g} allows. Nothing was written.\n{remedy}"
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
