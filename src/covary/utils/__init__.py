"""Only the names that GPyTorch users import from its ``utils``."""

from covary.utils import errors, grid, interpolation, quadrature, transforms, warnings

__all__ = ["errors", "grid", "interpolation", "quadrature", "transforms", "warnings"]
