"""`freeze`: a trained model as a self-contained module."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary._runtime.entry import entry_point
from covary._runtime.randomness import seeded
from covary._runtime.tensors import as_points, has_float64
from covary.deploy.calling import gps_in, predicting
from covary.deploy.foreign import as_native
from covary.deploy.gradients import match_differences
from covary.deploy.inputs import checked_examples, rows_to_probe
from covary.deploy.isolating import CopiedTensors, Isolator
from covary.deploy.members import Head, Member, Outputs, dtype_of, packed, parts_to_serve, sketch
from covary.deploy.original import Original, require_same_copy
from covary.deploy.pinning import pin_defaults
from covary.deploy.pipeline import Pipeline
from covary.deploy.precision import in_narrowest
from covary.deploy.predictor import Predictor
from covary.deploy.trimming import placeholder_rows, trim
from covary.deploy.user_code import names_read
from covary.deploy.verification import DEFAULT_TOLERANCE, SIZES, Inexact, Probes, Reference
from covary.errors import ExportError, NumericalWarning
from covary.models import GP, ExactGP
from covary.posterior.pairing import FORWARD_ERRORS, Route

_CHECKED_ROWS = 8


def freeze(
    model: Any,
    *,
    likelihood: torch.nn.Module | None = None,
    variance: bool = True,
    covariance: bool = False,
    quantiles: Sequence[float] | None = None,
    gradients: bool = False,
    rank: int | None = None,
    dtype: torch.dtype | None = None,
    example: Tensor | Sequence[Tensor] | None = None,
) -> Predictor:
    """A self-contained copy of a model, conditioned on its data, that any exporter can capture at once.

    It gives what ``model(x)`` or ``likelihood(model(x))`` gives in eval mode, with any overridden ``__call__`` and any
    hooks. It returns the mean, and then in this order whichever of the others are asked for.

    Args:
        model: The model, in either mode. It is left as it is. The members of a list become tasks. A GPyTorch
            or BoTorch model, or likelihood, goes through `from_gpytorch` first. An estimator from `covary.sklearn`
            takes raw features to observations in the target's units, or to probabilities.
        likelihood: Predict observations under this likelihood, instead of the latent function. Where it has no
            closed form, their moments come from quadrature.
        variance: False leaves it out, and with it the n x n matrix that it needs.
        covariance: The joint covariance ``[n t, n t]``, with each point's tasks next to each other.
        quantiles: Levels between 0 and 1, for each point's quantiles ``[n, q]`` or ``[n, t, q]``.
        gradients: Those of each point's mean and variance in the first input, ``[n, d]`` or ``[n, t, d]``.
        rank: Store ``rank x n`` numbers for the variance instead. It is then never too small, and the predictor's
            ``rank_error`` says by how much it was too large. The mean stays exact. `ConjugateGradients` always
            needs one, by default up to 512.
        dtype: That of its tensors. By default the model's, but a float32 model's predictor then computes in float64,
            between float32 inputs and outputs, where float32 is inexact. Conditioning is in float64 either way.
        example: Some inputs, for a model that takes others than it holds. None of them is kept.

    Returns:
        A `Predictor`, which maps points ``[..., n, d]`` to moments ``[..., n]``, or ``[..., n, t]`` for t tasks.

    Raises:
        ExportError: If a model with a call of its own, or with hooks, predicts differently once it is frozen.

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
        >>> mean, variance = covary.freeze(model, likelihood=model.likelihood)(torch.rand(5, 2))
        >>> mean.shape, variance.shape
        (torch.Size([5]), torch.Size([5]))
    """
    model, head, _, _, likelihood = packed(model, likelihood, dtype)
    model, likelihood, given = as_native(model, likelihood, example)
    source = Source(model, likelihood, head, Outputs.asked(variance, covariance, quantiles, gradients), given)
    with torch.inference_mode(False), torch.no_grad(), entry_point():
        if dtype is None and source.dtype == torch.float32 and has_float64(source.device):
            with suppress(RuntimeError):  # its forward may work in float32 alone
                return Predictor(_as_narrow_as_suffices(source, rank))
        pipeline, _ = _frozen(source, dtype, rank)
        if dtype == torch.float32 and _needs_float64(pipeline):
            message = "This model is too ill-conditioned for float32 to be accurate. Leave dtype out, or use float64."
            warnings.warn(message, NumericalWarning, stacklevel=2)
        return Predictor(pipeline.to(dtype=dtype))


def _needs_float64(pipeline: Pipeline) -> bool:
    return any(part.conditional.needs_float64 for _, part in pipeline.posteriors())


def _as_narrow_as_suffices(source: "Source", rank: int | None) -> Pipeline:
    """A float32 model's pipeline, which computes in float64 unless float32 is seen to be accurate."""
    pipeline, measure = _frozen(source, torch.float64, rank)
    if measure is None or _needs_float64(pipeline):
        pipeline.has_float32_interface = True
        return pipeline
    return in_narrowest(pipeline, lambda each: each if each.has_float32_interface else measure(each))


def _frozen(
    source: "Source", dtype: torch.dtype | None, rank: int | None
) -> tuple[Pipeline, Callable[[Pipeline], Pipeline] | None]:
    """The conditioned and trimmed pipeline, in float64 if ``dtype`` is, and in the model's own dtype otherwise.

    With it comes a function that passes a float32 copy, or raises `Inexact`. That is None without any example.
    """
    pipeline, given, gradients = source.assembled(dtype, rank), source.examples, source.outputs.gradients
    wide = dtype if dtype == torch.float64 else None
    known, targets = pipeline.to(dtype=wide).known_points(like=given[0] if len(given) == 1 else None)
    examples = checked_examples(given, known, pipeline.is_custom) if given else known or _inner_train_inputs(pipeline)
    examples = [x.to(source.device, wide if x.is_floating_point() else None) for x in examples or ()]
    examples = examples if examples and examples[0].numel() else []
    own_dtype = wide or next((x.dtype for x in known or examples if x.is_floating_point()), source.dtype)
    condition(pipeline, examples)
    rows, free = rows_to_probe(pipeline, examples, known), source.min_free_dimensions(examples)
    if gradients:
        source = source.with_true_gradients(pipeline, _probes(pipeline, examples, rows, free, own_dtype, bool(given)))
    reference = None
    # Only a call of the user's is compared. Any other runs the same code frozen, and is not conditioned twice.
    if examples and pipeline.is_custom:
        try:
            reference = Reference(source.original(wide, None), examples, rows, free, gradients, own_dtype)
        except Exception as error:
            if given or isinstance(error, ExportError):
                raise
            examples = []  # it takes other inputs than it holds
    if reference is not None:
        source.verify(pipeline, reference)
    lower_rank(pipeline, rank, examples, rows, free, own_dtype)
    few = [x[:_CHECKED_ROWS] if free is None else as_points(x)[..., :_CHECKED_ROWS, :] for x in examples]
    trim(pipeline, few, for_graph=False)
    if not examples:
        return pipeline, None
    overwrite_last_inputs(pipeline, few)

    def measure(narrow: Pipeline) -> Pipeline:
        own = source.in_own_precision(rows or examples)
        with predicting(source.device):
            wanted = Reference(pipeline, examples, own, free, gradients, own_dtype)
            wanted.errors(narrow, pipeline.output_names, targets, torch.float32, DEFAULT_TOLERANCE[torch.float32])
        for each in (pipeline, narrow):
            overwrite_last_inputs(each, few if each is pipeline else source.in_own_precision(few))
        return narrow

    return pipeline, measure


def _probes(
    pipeline: Pipeline, examples: Sequence[Tensor], rows: Any, free: int | None, dtype: torch.dtype, given: bool
) -> Probes | None:
    """None if there are no examples, or if the model takes other inputs than it holds."""
    try:
        return Probes(pipeline, examples, rows, free, dtype) if examples else None
    except Exception as error:
        if given or isinstance(error, ExportError):
            raise
        return None


def _inner_train_inputs(pipeline: Pipeline) -> Sequence[Tensor] | None:
    """The inputs of an exact GP in a module of the user's, which often takes the same."""
    held = (gp.train_inputs for gp in gps_in(pipeline.members[0].model) if isinstance(gp, ExactGP))
    return next((inputs for inputs in held if inputs and inputs[0].dim() == 2), None)


def overwrite_last_inputs(pipeline: Pipeline, like: Sequence[Tensor]) -> None:
    """A ``forward`` may store its last inputs or features on the model, and those must not be the user's."""
    for inputs in placeholder_rows(like):
        with suppress(*FORWARD_ERRORS):
            pipeline(*inputs)
            return


class Source(NamedTuple):
    """The user's model and likelihood, which are never changed, and the outputs that are asked of them."""

    model: Any
    likelihood: Any
    head: Head
    asked: Outputs
    examples: Sequence[Tensor]
    """The user's ``example=``, which may be empty."""

    @property
    def outputs(self) -> Outputs:
        return self.head.outputs(self.asked)

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.model)

    @property
    def device(self) -> torch.device:
        data = (x for gp in self.model.modules() if isinstance(gp, ExactGP) for x in gp.train_inputs or ())
        return next((t.device for t in (*data, *self.model.parameters(), *self.model.buffers())), torch.device("cpu"))

    def in_own_precision(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The inputs in the model's dtype, so that test points made from them are ones that its user could give."""
        return [x.to(self.dtype) if x.is_floating_point() else x for x in inputs]

    def min_free_dimensions(self, examples: Sequence[Tensor]) -> int | None:
        """The ``free`` of `Probes` without any free batch: 0, or None if the points come first, as images do."""
        return None if examples and not isinstance(self.model, GP) and examples[0].dim() > 2 else 0

    def assembled(self, dtype: torch.dtype | None, rank: int | None) -> Pipeline:
        """A pipeline of isolated copies with pinned defaults, ready to be cast or moved, and then conditioned."""
        if isinstance(self.model, Predictor):
            raise TypeError("This is a frozen predictor already. Pass the model that it was made from.")
        if dtype not in (None, torch.float32, torch.float64):
            raise ValueError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}.")
        has_variance = "variance" in self.head.names(self.outputs)
        if rank is not None and not (isinstance(rank, Integral) and int(rank) > 0 and has_variance):
            raise ValueError(f"rank must be a positive whole number, for a GP with variance=True. It is {rank!r}.")
        parts = parts_to_serve(self.model, self.likelihood)
        # Apart, because conditioning one member may change a module that it shares, such as a kernel's grid.
        copies = [(isolator := Isolator(), isolator(part)) for part in parts]
        members = [Member(*part) for _, part in copies]
        for member in members:
            pin_defaults(member.model, member.likelihood, self.examples)
        listed, copied = (
            parts[0][0] is not self.model,
            CopiedTensors(*(isolator for isolator, _ in copies)),
        )
        return Pipeline(members, listed, self.outputs, Isolator()(self.head), copied)

    def original(self, dtype: torch.dtype | None, device: str | None) -> Original:
        """The unfrozen reference, in this dtype and on this device. None keeps the model's own."""
        return Original(self.model, self.likelihood, self.head, self.outputs, self.examples, dtype, device)

    def with_true_gradients(self, pipeline: Pipeline, probes: Probes | None) -> "Source":
        """Have the pipeline differentiate through ``torch.no_grad`` if it must. Refuses gradients that stay wrong."""
        forced = self._replace(asked=self.outputs._replace(past_no_grad=True))
        if probes is None:
            if names_read(pipeline) & {"detach", "data", "numpy", "inference_mode"}:
                raise ValueError(
                    "This model's gradients must be checked at inputs like its own. Pass some as example=x."
                )
            pipeline.outputs = forced.outputs
            return forced
        points, count = probes.points(30, probes.dtype), 1 + self.outputs.variance
        for source in (self, forced):
            pipeline.outputs = source.outputs
            if match_differences(pipeline, points, count, by_first=probes.free is None):
                return source
        raise ExportError(
            f"The gradients of this {type(self.model).__name__} are not the slopes of its predictions.\n"
            "Its inputs must reach them without detach, inference_mode or NumPy. Remove those, or leave out gradients."
        )

    def verify(self, pipeline: Pipeline, reference: Reference, tolerance: float = 0.0) -> None:
        """Refuse a pipeline that does not give what the model's own call does, in the same precision."""
        dtype = reference.dtype
        try:
            reference.errors(pipeline, pipeline.output_names, None, dtype, max(tolerance, DEFAULT_TOLERANCE[dtype]))
        except Inexact as error:
            raise ExportError(
                f"Once frozen, this {type(self.model).__name__} gives another {error.name}, by {error.size:.1e}.\n"
                "Its __call__ and hooks must not draw at random, count calls, or change its parameters or data."
            ) from None
        if not pipeline.is_custom:
            return
        for own in dict.fromkeys((self.dtype, torch.float32)):  # a network may be narrower than the targets
            points = [x.to(self.device) for x in reference.points(SIZES[1], own)]
            if require_same_copy(self.model, self.likelihood, points):
                return


def condition(pipeline: Pipeline, examples: Sequence[Tensor]) -> None:
    """Condition every member. ``examples`` may be empty."""
    with seeded(0, next(pipeline.buffers(), torch.empty(0, device="cpu")).device):  # a first call may draw features
        for member in pipeline.members:
            member.condition(pipeline.head.needs(pipeline.outputs), examples)
    pipeline.eval()
    if pipeline.outputs.gradients and any(part.route is Route.COUPLED for _, part in pipeline.posteriors()):
        raise ValueError("gradients=True needs a forward in which rows do not influence each other.")


def lower_rank(
    pipeline: Pipeline,
    rank: int | None,
    examples: Sequence[Tensor],
    rows: Sequence[Tensor] | None,
    free: int | None,
    dtype: torch.dtype,
) -> int | None:
    """Give each variance a low rank, and measure the error as ``rank_error``. Returns the largest rank applied."""
    wanted = [pair for member in pipeline.members for pair in member.sketchable(rank and int(rank))]
    if not wanted:
        return None
    if not examples:
        raise ValueError("The error of a low rank is measured at inputs like the model's. Pass some as example=x.")
    exact = Probes(pipeline, rows or examples, rows, None if free is None else 0, dtype)
    applied = [own for gp, own in wanted if sketch(gp, own)]
    if {"variance", "covariance"} & set(pipeline.output_names):
        found = pipeline(*exact.points(SIZES[-1], dtype))[1]
        pipeline.rank_error = max((found.cpu() - exact.expected[-1][1]).max().item(), 0.0)
    return max(applied, default=None)
