"""`from_gpytorch`: translate, and refuse unless the translation predicts as its source does."""

from typing import Any

import torch
from torch import Tensor

from covary._runtime.copying.origins import derives_from, is_foreign, parts_of
from covary.compat.conversion.botorch_translator import BoTorchTranslator
from covary.compat.conversion.posteriors import PosteriorOf, WholeTranslator, after_first_call, raw_inputs
from covary.compat.conversion.reference import exact_settings
from covary.compat.conversion.translator import Translator
from covary.compat.conversion.verifying import verify
from covary.deploy.foreign import Example, example_inputs
from covary.errors import ConversionError


def from_gpytorch(model: torch.nn.Module, *, example: Example = None) -> Any:
    """Convert a live GPyTorch or BoTorch model, with its code, parameters and data. The source is left as it is.

    The result's predictions are checked against the source's exact ones, in float64.

    Args:
        model: A GP, a list of them, a module that holds one, or a likelihood. BoTorch's transforms become constants.
        example: Some inputs ``[n, d]``, or a tensor for each argument of ``forward``. Needed for a model that holds no
            inputs of its own, and for a likelihood that takes them.

    Returns:
        A covary module that holds nothing of GPyTorch's. The user's own classes are rebuilt over covary's.

    Raises:
        ConversionError: If a part has no counterpart, or the predictions differ. It names the part.

    Examples:
        >>> import gpytorch, covary
        >>> likelihood = covary.from_gpytorch(gpytorch.likelihoods.GaussianLikelihood())
        >>> isinstance(likelihood, covary.likelihoods.GaussianLikelihood)
        True
    """
    if not is_foreign(model):
        raise TypeError(f"Expected a module with something of GPyTorch's in it, not this {type(model).__name__}.")
    alone = derives_from(model, "gpytorch", "_Likelihood")
    return converted(None, model, example)[1] if alone else converted(model, None, example)[0]


def servable(model: Any, likelihood: Any, examples: list[Tensor]) -> tuple[Any, Any, list[Tensor]]:
    """What `freeze` and `export` serve, with inputs for it: the conversion, or else BoTorch's own ``posterior``."""
    try:
        return *converted(model, likelihood, examples), examples
    except ConversionError:
        if not (isinstance(model, torch.nn.Module) and parts_of([model], "botorch", "Model")):
            raise
    if derives_from(model, "botorch", "Model"):
        if likelihood is not None and likelihood is not getattr(model, "likelihood", None):
            raise TypeError("A BoTorch model predicts under its own noise. Pass likelihood=model.likelihood, or none.")
        examples = examples or raw_inputs(model)
        model, likelihood = after_first_call(PosteriorOf(model, likelihood is not None), examples), None
    return *converted(model, likelihood, examples, WholeTranslator), examples


def converted(
    model: Any, likelihood: Any, example: Example = None, translator: type[Translator] = BoTorchTranslator
) -> tuple[Any, Any]:
    """Convert whichever of the two hold GPyTorch modules, as at least one must. Shared parts stay shared."""
    roots = {name: part for name, part in (("model", model), ("likelihood", likelihood)) if is_foreign(part)}
    with exact_settings(list(roots.values())):
        twins = translator(roots).translate()
        verify(roots, twins, example_inputs(example), translator)
    return twins.get("model", model), twins.get("likelihood", likelihood)
