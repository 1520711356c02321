"""Checking, comparing and extending an exact GP's training data."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from covary import settings
from covary._runtime.capture import is_fake, uncaptured, unwrapped
from covary._runtime.checks import require_one_device
from covary._runtime.tensors import as_points
from covary.errors import GPInputWarning, ShapeError
from covary.posterior.pairing import join

Inputs = Tensor | Sequence[Tensor]


def require_training_inputs(model: Any, inputs: Sequence[Tensor]) -> bool:
    """Whether these are the training inputs. Under `settings.debug` they must be."""
    if len(inputs) == len(model.train_inputs) == 1 and inputs[0] is model.train_inputs[0]:
        return True
    with uncaptured():
        at_training_inputs = are_training_inputs(model, inputs)
    if settings.debug.on() and not at_training_inputs:
        require_one_device({"the training inputs": model.train_inputs[0], "these inputs": inputs[0]})
        raise RuntimeError(
            "You must train on the training inputs: the model is in training mode, and these are other points.\n"
            "Call model.eval() to predict, or set_train_data to change the data."
        )
    return at_training_inputs


def are_training_inputs(model: Any, inputs: Sequence[Tensor]) -> bool:
    """Whether these equal the training inputs."""
    if model.train_inputs is None or len(inputs) != len(model.train_inputs):
        return False
    return all(x is own or _equal(x, own) for x, own in zip(inputs, model.train_inputs, strict=True))


def _equal(x: Tensor, own: Tensor) -> bool:
    if str(x.shape) != str(own.shape) or x.device != own.device:  # comparing a free size would fix it
        return False
    return is_fake(x) or is_fake(own) or bool(unwrapped(x.to(own.dtype) == own).all())


def as_tuple(inputs: Inputs) -> tuple[Tensor, ...]:
    """One tensor of inputs or several, each as ``[..., n, d]``."""
    return tuple(as_points(x) for x in (inputs if isinstance(inputs, tuple | list) else (inputs,)))


def as_targets(targets: Any) -> Tensor:
    """The targets, which must be a tensor."""
    if not isinstance(targets, Tensor):
        raise TypeError(f"Targets must be a tensor, not {type(targets).__name__}. Convert them with torch.as_tensor.")
    return targets


def require_alike(model: Any, inputs: Sequence[Tensor] | None, targets: Tensor | None) -> None:
    """Raise unless new training data has the shapes, dtypes and devices of the model's own."""
    pairs = [("inputs", *pair) for pair in zip(model.train_inputs or (), inputs or (), strict=False)]
    for name, before, after in [("targets", model.train_targets, targets), *pairs]:
        for quality in ("shape", "dtype", "device") if before is not None else ():
            if getattr(before, quality) != getattr(after, quality):
                raise RuntimeError(
                    f"Cannot modify the {quality} of the {name}, from {getattr(before, quality)} to "
                    f"{getattr(after, quality)}, without strict=False."
                )


def appended(model: Any, new: Sequence[Tensor], targets: Tensor, multitask: bool) -> tuple[tuple[Tensor, ...], Tensor]:
    """The model's training inputs and targets, followed by k new ones. Their batch shapes broadcast."""
    if model.train_inputs is None or model.train_targets is None:
        return tuple(new), targets
    if [x.shape[-1] for x in new] != [x.shape[-1] for x in model.train_inputs]:
        shapes = [[tuple(x.shape) for x in side] for side in (new, model.train_inputs)]
        raise ShapeError(f"The new inputs, {shapes[0]}, do not have the features of the old, {shapes[1]}.")
    require_one_device(
        {"the training inputs": model.train_inputs[0], "the new inputs": new[0], "their targets": targets}
    )
    inputs = tuple(join(old, x) for old, x in zip(model.train_inputs, new, strict=True))
    sides = model.train_targets, targets
    return inputs, join(*sides) if multitask else join(*(side.unsqueeze(-1) for side in sides)).squeeze(-1)


def warn_of_missing_data() -> None:
    """For a model that has loaded a state dict but has no data, and so would silently predict its prior."""
    message = (
        "A state dict was loaded into this model, but it has no training data, so it predicts its prior: a "
        "state dict does not hold the data.\n"
        "Call set_train_data(x, y, strict=False), or predict under settings.prior_mode() if you want the prior."
    )
    warnings.warn(message, GPInputWarning, stacklevel=5)


def warn_of_eval_mode() -> None:
    """For a prediction at the training inputs, which was probably meant as a training step."""
    message = "The input matches the training data, and the model is in eval mode. To train, call model.train()."
    warnings.warn(message, GPInputWarning, stacklevel=4)
