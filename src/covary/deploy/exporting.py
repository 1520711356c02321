"""`export`: a trained model as a verified file."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import covary
from covary._runtime.c_names import function_name
from covary._runtime.entry import entry_point
from covary._runtime.files import C_HEADER, EXPORTS, atomic_pair, atomic_write, require_replaceable
from covary._runtime.memory import require_memory
from covary._runtime.tensors import as_points
from covary.deploy.blocks import Blocks, in_calls_of, plan_blocks
from covary.deploy.branches import settled_reads
from covary.deploy.disclosure import training_data_in
from covary.deploy.flat import Flat
from covary.deploy.foreign import as_native
from covary.deploy.formats import einsum_in_order, format_of, quietly
from covary.deploy.formats.base import Format, Runner, Signature, Written
from covary.deploy.freezing import Source, condition, lower_rank
from covary.deploy.gradients import unrolled
from covary.deploy.inputs import Shape, checked_examples, free_dimensions, named_shapes, rows_to_probe
from covary.deploy.members import Outputs, packed
from covary.deploy.observations import innermost
from covary.deploy.pipeline import Pipeline
from covary.deploy.precision import in_narrowest
from covary.deploy.trimming import trim
from covary.deploy.verification import DEFAULT_TOLERANCE, SIZES, Probes, Reference
from covary.errors import CovaryError, ExportError, ShapeError
from covary.likelihoods import Likelihood
from covary.models import ExactGP

_CAPTURED_AT = 5
_COPIES = 3  # of the pipeline's tensors, that an exporter and then the runtime hold


@dataclass(frozen=True)
class ExportReport:
    """What was written, and how far its outputs are from the float64 model's."""

    path: Path
    runtime: str
    """What the file was checked in, such as "ONNX Runtime"."""
    dtype: torch.dtype
    """That of the file's inputs and outputs."""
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
    arithmetic: torch.dtype | None = None
    """What the file computes in. It is float64, between float32 inputs and outputs, where float32 was too inexact."""
    training_data: str = ""
    """What the file holds of the training data, in words. Empty if it holds none."""
    checked: bool = True
    """False for C if there was no compiler. The `errors` are then those of the graph that it was generated from."""
    float32_errors: dict[str, float] = field(default_factory=dict)
    """For ONNX, the `errors` in a runtime that computes everything in float32, as OpenVINO and TensorRT do."""

    @property
    def max_error(self) -> float:
        """The largest of `errors`."""
        return max(self.errors.values())

    def __str__(self) -> str:
        inputs = ", ".join(f"{name}[{', '.join(map(str, shape))}]" for name, shape in self.inputs.items())
        errors, lowered = (
            ", ".join(f"{error:.1e} in the {name}" for name, error in each.items())
            for each in (self.errors, self.float32_errors)
        )
        lines = [
            f"Wrote {self.path} ({_name(self.dtype)}): {inputs} -> {', '.join(self.errors)}.",
            f"In {self.runtime}, at {', '.join(map(str, self.sizes))} points, the largest error is {errors}.",
        ]
        if self.arithmetic not in (None, self.dtype):
            lines.append("It computes in float64, since float32 would be too inexact. The runtime must support that.")
        if lowered and self.float32_errors != self.errors:
            lines.append(f"Under float32 arithmetic, as in OpenVINO and TensorRT, it is {lowered}.")
        if self.training_data:
            lines.append(f"It holds training data: {self.training_data}.")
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
    quantiles: Sequence[float] | None = None,
    gradients: bool = False,
    rank: int | None = None,
    rows: int | None = None,
    dtype: torch.dtype | None = None,
    example: Tensor | Sequence[Tensor] | None = None,
    feature_names: Sequence[str] | None = None,
    tolerance: float | None = None,
) -> ExportReport:
    """Write a model's predictions to a file that runs without covary, and check that file.

    The file is reloaded in its runtime and compared with the model's own call in float64, overrides and hooks
    included. Only then does it replace ``path``.

    Args:
        model: The model, in either mode and on any device. It is left as it is. It may be GPyTorch's or BoTorch's,
            or a fitted estimator from `covary.sklearn`.
        path: Its ending picks the format: ``.onnx``, ``.pt`` (TorchScript), ``.pt2`` (``torch.export``) or ``.c``.
            C comes with a header, and has one function of the file's name.
        likelihood, variance, covariance, quantiles, gradients, rank: As for `freeze`.
        rows: Fix the number of test points, and with it every shape, for TensorRT, CasADi and code generators. By
            default C takes one point. The other formats take any number, and work in blocks to bound their memory.
        dtype: That of the file's inputs, outputs and arithmetic. By default the model's, but a float32 model's file
            then computes in float64 where float32 would miss the tolerance.
        example: Inputs shaped as the file's will be. By default the training inputs or inducing points, ``[n, d]``.
            Leading dimensions that the model has no batch for may have any size in the file.
        feature_names: One for each column of the first input, for the file's metadata.
        tolerance: The error allowed in the mean, in standard deviations of the targets. The other outputs may be off
            by ten times this, relatively. By default 1e-3 in float32 and 1e-6 in float64.

    Returns:
        An `ExportReport`, with the measured errors and what the file holds of the training data.

    Raises:
        ExportError: If the model cannot be captured, or the file is too inexact. Nothing is written.
        FileExistsError: If ``path`` holds a file of another format, such as weights from ``torch.save``.

    Examples:
        >>> import covary
        >>> class Model(covary.models.ExactGP):
        ...     def __init__(self, x, y):
        ...         super().__init__(x, y, covary.likelihoods.GaussianLikelihood())
        ...         self.kernel = covary.kernels.RBFKernel()
        ...
        ...     def forward(self, x):
        ...         return covary.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))
        >>> model = Model(torch.rand(20, 2), torch.randn(20))
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     report = covary.export(model, f"{folder}/gp.pt")
        >>> report.inputs, report.max_error < 1e-3
        ({'x': ('n', 2)}, True)
    """
    path = Path(path)
    file_format = format_of(path)
    writing = _writing(path)
    if rows is not None and (isinstance(rows, bool) or not isinstance(rows, Integral) or rows < 1):
        raise ValueError(f"rows must be a positive whole number, not {rows!r}.")
    rows = file_format.rows if rows is None else int(rows)
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be a positive number, not {tolerance}.")
    model, head, described, notes, likelihood = packed(model, likelihood, dtype)
    described = {"model": type(model).__name__} | described
    model, likelihood, given = as_native(model, likelihood, example)
    source = Source(model, likelihood, head, Outputs.asked(variance, covariance, quantiles, gradients), given)
    with (
        writing as draft,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
        entry_point(),
    ):
        pipeline = source.assembled(dtype, rank).cpu().double()
        may_widen, dtype = dtype is None and source.dtype == torch.float32, dtype or source.dtype
        tolerance = DEFAULT_TOLERANCE[dtype] if tolerance is None else tolerance
        known, targets = pipeline.known_points(like=given[0] if len(given) == 1 else None)
        examples = checked_examples(given, known, pipeline.is_custom)
        metadata = _metadata(pipeline) | described
        metadata["feature_names"] = _checked_names(feature_names, examples[0]) or described.get("feature_names")
        if path.suffix.lower() == ".c" and any(member.has_layers for member in pipeline.members):
            raise ExportError(f"{metadata['model']} is a deep GP, which cannot be written as C. Use .onnx or .pt2.")
        condition(pipeline, [x.double() if x.is_floating_point() else x for x in examples])
        if not any(member.sketchable(rank) for member in pipeline.members):
            _require_room(pipeline)

        free = source.min_free_dimensions(examples)
        free = free if free is None or rows else free_dimensions(pipeline, examples)
        probed = rows_to_probe(pipeline, examples, known)
        probing = examples, source.in_own_precision(probed or examples), free
        if gradients:
            source = source.with_true_gradients(pipeline, Probes(pipeline, *probing, torch.float64))
        reference = Reference(source.original(torch.float64, "cpu"), *probing, gradients, torch.float64)
        source.verify(pipeline, reference, tolerance)
        metadata["rank"] = lower_rank(pipeline, rank, *probing, torch.float64)
        if metadata["rank"] is not None:  # the low rank's own error has been measured, and is added below
            reference = Reference(pipeline, *probing, gradients, torch.float64)
        points = reference.points(_CAPTURED_AT, torch.float64)
        data = trim(pipeline, points, for_graph=True)
        with _explaining_failures(file_format):
            stored = [each for each in (known, examples, *(inputs for _, inputs, _ in data)) if each]
            answers, left_out = settled_reads(lambda *inputs: pipeline.moments(inputs)[0], points, stored)
        if path.suffix.lower() == ".onnx":
            pipeline.anchor(for_float32=True)
        disclosed = training_data_in(pipeline, data, source.model, points)
        _require_room(pipeline)

        inputs, names = named_shapes(pipeline, examples, free), pipeline.output_names
        metadata |= {"dtype": _name(dtype), "inputs": inputs, "outputs": names}
        metadata |= {"quantiles": source.outputs.quantiles} if source.outputs.quantiles else {}
        with _explaining_failures(file_format):
            blocks = plan_blocks(pipeline, lambda count: reference.points(count, torch.float64), list(inputs.values()))
        axis = blocks.axes[0]
        if rows:
            if path.suffix.lower() == ".c" and not (axis.independent or covariance):
                raise ExportError(
                    f"The rows of a call to this {metadata['model']} influence each other, so it cannot be written "
                    "as C, which predicts a few at a time. Use .onnx or .pt2."
                )
            inputs = {name: tuple(rows if size == "n" else size for size in shape) for name, shape in inputs.items()}
            blocks, metadata["inputs"] = Blocks(), inputs
            if not axis.independent:
                reference = Reference(in_calls_of(rows, pipeline, axis), *probing, gradients, torch.float64)
        sample = reference.points(rows or _CAPTURED_AT, dtype)
        metadata["input_dtypes"] = [_name(x.dtype) for x in sample]

        def measured(run: Runner, tolerance: float) -> dict[str, float]:
            found = reference.errors(in_calls_of(rows, run, axis) if rows else run, names, targets, dtype, tolerance)
            return found | {name: found[name] + pipeline.rank_error for name in {"variance", "covariance"} & {*found}}

        def write(pipeline: Pipeline) -> tuple[Written, dict[str, float], torch.dtype]:
            arithmetic = torch.float64 if pipeline.has_float32_interface else dtype
            module = Flat(pipeline, answers, file_format.rounds_numbers)
            text = json.dumps(metadata | {"arithmetic": _name(arithmetic)})
            signature = Signature(sample, inputs, names, text, blocks, path.stem, metadata["model"], notes)
            for stale in draft.parent.iterdir():
                stale.unlink()
            with _explaining_failures(file_format), quietly(), einsum_in_order():
                written = file_format.write(unrolled(module, sample) if gradients else module, signature, draft)
                return written, measured(written.run, tolerance), arithmetic

        written, errors, arithmetic = in_narrowest(pipeline, write) if may_widen else write(pipeline.to(dtype))
        with _explaining_failures(file_format):
            run = written.in_float32 and written.in_float32()
            lowered = {} if run is None else errors if run is written.run else measured(run, math.inf)
    return ExportReport(
        path,
        written.runtime,
        dtype,
        inputs,
        errors,
        SIZES,
        pipeline.rank_error,
        (*notes, *left_out, *written.notes),
        arithmetic,
        disclosed,
        written.checked,
        lowered,
    )


def _writing(path: Path) -> AbstractContextManager[Path]:
    """What yields the draft. Raises at once if the file, or C's header, may not be written."""
    require_replaceable(path, kind := EXPORTS[path.suffix.lower()])
    if path.suffix.lower() != ".c":
        return atomic_write(path, kind)
    function_name(path)
    require_replaceable(header := path.with_suffix(".h"), C_HEADER)
    return atomic_pair(path, kind, header, C_HEADER)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _require_room(pipeline: Pipeline) -> None:
    needed = _COPIES * sum(buffer.nbytes for buffer in pipeline.buffers())
    advice = "Export with variance=False, or with rank= for a smaller variance."
    require_memory(needed, torch.device("cpu"), "Writing and checking this file", advice)


def _checked_names(names: Sequence[str] | None, x: Tensor) -> list[str] | None:
    if names is None:
        return None
    found, width = [str(name) for name in names], as_points(x).shape[-1]
    if isinstance(names, str) or len(found) != width:
        raise ShapeError(f"feature_names must be a list of {width} names, one for each column of the input.")
    return found


def _metadata(pipeline: Pipeline) -> dict[str, Any]:
    noise = {gp for part in pipeline.modules() if isinstance(part, Likelihood) for gp in part.modules()}
    exact = [gp for gp in pipeline.modules() if isinstance(gp, ExactGP) and gp not in noise]
    sizes = [gp.train_inputs[0].shape[-2] for gp in exact if gp.train_inputs]
    likelihood = innermost(pipeline.members[0].likelihood)
    return {
        "covary_version": covary.__version__,
        "likelihood": likelihood and type(likelihood).__name__,
        "feature_names": None,
        "training_size": sum(sizes) if sizes else None,
    }


@contextmanager
def _explaining_failures(file_format: Format) -> Iterator[None]:
    """Turn an exporter's or a runtime's failure into one that says what to change."""
    try:
        yield
    except (CovaryError, OSError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        lines = str(cause).strip().splitlines()
        # TorchScript lists its graph before it says what went wrong.
        reason = lines[-1] if lines and "TorchScript interpreter" in lines[0] else "\n".join(lines)
        raise ExportError(
            f"The model does not run in {file_format.runtime}: {type(cause).__name__}: {reason[:500]}\n"
            "Its forward, and any kernel, mean or likelihood of your own, must not branch on values or sizes, and may "
            "use only operations that the format has. len(x) fixes the number of rows: write x.shape[0], or pass rows=."
        ) from error
