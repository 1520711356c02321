"""`from_gpytorch`: translate, and refuse unless the translation predicts as its source does."""

from typing import Any

import torch

from covary._runtime.copying.origins import derives_from, is_foreign
from covary.compat.conversion.botorch_translator import BoTorchTranslator
from covary.compat.conversion.reference import exact_settings
from covary.compat.conversion.verifying import verify
from covary.deploy.foreign import Example, example_inputs


def from_gpytorch(model: torch.nn.Module, *, example: Example = None) -> Any:
    """A covary model with the code, parameters and data of a live GPyTorch or BoTorch one, which is left as it is.

    Its predictions are checked against the source's exact ones, in float64.

    Args:
        model: A GP, a list of them, a module that holds one, or a likelihood. BoTorch's transforms are folded in.
        example: Some inputs, for a model that holds none of its own, and for a likelihood that needs them.

    Raises:
        ConversionError: If a part has no counterpart, or the predictions differ. It names the part.
    """
    if not is_foreign(model):
        raise TypeError(f"Expected a module with something of GPyTorch's in it, not this {type(model).__name__}.")
    alone = derives_from(model, "gpytorch", "_Likelihood")
    return converted(None, model, example)[1] if alone else converted(model, None, example)[0]


def converted(model: Any, likelihood: Any, example: Example = None) -> tuple[Any, Any]:
    """Both as they are, but for what is GPyTorch's. What they shared, they still do."""
    roots = {name: part for name, part in (("model", model), ("likelihood", likelihood)) if is_foreign(part)}
    with exact_settings(list(roots.values())):
        twins = BoTorchTranslator(roots).translate()
        verify(roots, twins, example_inputs(example))
    return twins.get("model", model), twins.get("likelihood", likelihood)
