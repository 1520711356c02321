"""What every model shares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from covary._runtime.capture import capturing
from covary._runtime.checks import require_finite, require_one_device
from covary._runtime.tensors import as_points
from covary.errors import ShapeError
from covary.models.serving import Serving
from covary.module import Module


class GP(Module):
    """The base of models. ``forward(*inputs)`` returns the prior at its inputs, as a `MultivariateNormal`."""

    _covary_draws: Any = None  # a `draws.Draws`, once the model holds draws of its hyperparameters
    _covary_serving: ClassVar[type[Serving]] = Serving


def draws_of(model: GP) -> Any:
    """How the model holds draws of its hyperparameters, as a `draws.Draws`; None if it holds none."""
    return model._covary_draws


def checked_inputs(inputs: Sequence[Tensor], name: str, equally_long: bool = True) -> list[Tensor]:
    """A model's inputs as ``[..., n, d]``: finite, equally long and on one device. Errors call them ``name``."""
    points = [as_points(x) for x in inputs]
    if not points:
        raise TypeError("A model must be called with its inputs, as positional arguments.")
    if not capturing():
        named = {name if len(points) == 1 else f"{name}[{i}]": x for i, x in enumerate(points)}
        require_one_device(named)
        require_finite(named, "Drop those rows, or fill in the missing features.", can_wait=True)
        if equally_long and len({x.shape[-2] for x in points}) > 1:
            raise ShapeError(f"The tensors in {name} differ in length: {[x.shape[-2] for x in points]} rows.")
    return points
