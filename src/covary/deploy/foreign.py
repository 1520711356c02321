"""What `freeze` and `export` are given, as a covary model and a list of example inputs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from covary._runtime.copying.origins import is_foreign

Example = Tensor | Sequence[Tensor] | None


def example_inputs(example: Example) -> list[Tensor]:
    """The ``example=`` argument as one tensor for each of the model's inputs. Empty if there is no example."""
    if isinstance(example, Tensor):
        return [example]
    given = [] if example is None else list(example)
    if not all(isinstance(x, Tensor) for x in given):
        raise TypeError("example must be a tensor, or one for each input. Convert it with torch.as_tensor.")
    return given


def as_native(model: Any, likelihood: Any, example: Example) -> tuple[Any, Any, list[Tensor]]:
    """The model, the likelihood and the example inputs, converted if they hold anything of GPyTorch's."""
    if not (is_foreign(model) or is_foreign(likelihood)):
        return model, likelihood, example_inputs(example)
    # The core's only import from compat. A covary model never reaches it.
    from covary.compat.conversion import servable

    return servable(model, likelihood, example_inputs(example))
