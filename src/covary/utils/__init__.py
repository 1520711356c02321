"""Only the names that GPyTorch users import from its ``utils``."""

from covary.utils import errors, grid, quadrature, transforms, warnings

__all__ = ["errors", "grid", "quadrature", "transforms", "warnings"]
