"""Live GPyTorch and BoTorch models as covary models.

The model that is given is the *source*, and the covary module made from each of its modules is that module's *twin*.
`converting` has two steps. `translator` makes the twins, with `rebinding` for the user's own classes and
`botorch_translator` for BoTorch's. Then `verifying` compares the `quantities` that a float64 `reference` copy of the
source predicts with those of its twin.
"""

from covary.compat.conversion.converting import converted, from_gpytorch

__all__ = ["converted", "from_gpytorch"]
