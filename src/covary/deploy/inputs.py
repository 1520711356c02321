"""What an exported file takes: its inputs' names and shapes, and which of their sizes are free."""

import inspect
from collections.abc import Sequence
from contextlib import suppress

from torch import Tensor

from covary._runtime.tensors import as_points
from covary.deploy.pipeline import Pipeline
from covary.errors import ShapeError
from covary.posterior.pairing import FORWARD_ERRORS

Shape = tuple[int | str, ...]


def checked_examples(given: Sequence[Tensor], known: Sequence[Tensor] | None, is_custom: bool) -> list[Tensor]:
    """The user's examples, or else the model's own points. Only a call of the user's own may take other widths."""
    examples = given or known
    if not examples:
        raise ValueError("The model holds no inputs to take their shape from. Pass some as example=x.")
    found, wanted = _widths(examples), _widths(known if known and not is_custom else examples)
    if found != wanted or not all(x.numel() for x in examples):
        shapes = [tuple(x.shape) for x in examples]
        raise ShapeError(f"example must hold at least one point with {wanted} features, but has shape {shapes}.")
    return [x.detach().cpu() for x in examples]


def _widths(inputs: Sequence[Tensor]) -> list[int]:
    return [as_points(x).shape[-1] for x in inputs]


def rows_to_probe(
    pipeline: Pipeline, examples: Sequence[Tensor], known: Sequence[Tensor] | None
) -> Sequence[Tensor] | None:
    """The rows from which test points are made: the model's own, or None to use the examples.

    A call of the user's own may take other units than the model holds, so there the examples win if they vary.
    """
    if not (known and known[0].numel() and _widths(known) == _widths(examples)):
        return None
    rows = as_points(examples[0])
    return None if pipeline.is_custom and (rows != rows[..., :1, :]).any() else known


def free_dimensions(pipeline: Pipeline, examples: Sequence[Tensor]) -> int:
    """How many of the examples' leading dimensions the model has no batch for."""

    def resized(x: Tensor, free: int, size: int) -> Tensor:
        two_points = x[(0,) * free][..., :2, :]
        two_points = two_points.double() if x.is_floating_point() else two_points
        return two_points.expand(*[size] * free, *two_points.shape)

    for free in range(min(x.dim() for x in examples) - 2, 0, -1):
        with suppress(*FORWARD_ERRORS):
            for size in (2, 3):  # a batch of the model's own refuses at least one
                pipeline.moments([resized(x, free, size) for x in examples])
            return free
    return 0


def named_shapes(pipeline: Pipeline, examples: Sequence[Tensor], free: int | None) -> dict[str, Shape]:
    """Each input's shape by its name, with "n" for the number of points and "b0", ... for ``free`` batch dimensions.

    If ``free`` is None, the points are on the first dimension, as images are.
    """

    def shape(x: Tensor) -> Shape:
        if free is None or x.dim() == 1:
            return "n", *x.shape[1:]
        return *(f"b{i}" for i in range(free)), *x.shape[free:-2], "n", x.shape[-1]

    return dict(zip(_names(pipeline, len(examples)), map(shape, examples), strict=True))


def _names(pipeline: Pipeline, count: int) -> list[str]:
    """``x``, and for any further inputs what ``forward`` calls them."""
    model = pipeline.members[0].model
    parameters = inspect.signature(model.forward).parameters.values()
    further = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][1:count]
    usable = len(further) == count - 1 and not {"x", *pipeline.output_names} & set(further)
    return ["x", *(further if usable else (f"x{i}" for i in range(1, count)))]
