"""Live GPyTorch and BoTorch models as covary models.

The model that is given is the *source*, and the covary module made from each of its modules is that module's *twin*.
`converting` has two steps. `translator` makes the twins, with `rebinding` for the user's own classes and
`botorch_translator` for BoTorch's. Then `verifying` compares the `quantities` that a float64 `reference` copy of the
source predicts with those of its twin. `posteriors` serves the BoTorch models that have no such twin.
"""

from covary.compat.conversion.converting import from_gpytorch, servable

__all__ = ["from_gpytorch", "servable"]
