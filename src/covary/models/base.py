"""What every model shares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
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


def widen_to_load(
    model: GP, state_dict: Mapping[str, Any], prefix: str, points: Sequence[Any], targets: Any = None
) -> None:
    """In a model of float64 data, cast to float64 each tensor that is about to be loaded with float64 values.

    A new model's parameters are float32, and those that `covary.fit` left are not. Loading would round them, which
    moves a mean near 1e9 by up to 32. A float32 network that gets float32 ``points`` must stay as it is.
    """
    takes_float64 = {x.dtype for x in points if isinstance(x, Tensor) and x.is_floating_point()} == {torch.float64}
    if not takes_float64 and getattr(targets, "dtype", None) != torch.float64:
        return
    for path, module in model.named_modules():
        if takes_float64 or type(module).__module__.startswith("covary."):
            for name, tensor in (*module.named_parameters(path, False), *module.named_buffers(path, False)):
                saved = state_dict.get(prefix + name)
                if tensor.dtype == torch.float32 and isinstance(saved, Tensor) and saved.dtype == torch.float64:
                    tensor.grad, tensor.data = None, tensor.data.double()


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
