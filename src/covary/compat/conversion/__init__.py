"""Live GPyTorch and BoTorch models as covary models."""

from covary.compat.conversion.converting import converted, from_gpytorch

__all__ = ["converted", "from_gpytorch"]
