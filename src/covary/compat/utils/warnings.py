"""GPyTorch's path to the warnings in `covary.errors`."""

from covary.errors import GPInputWarning, NumericalWarning, OldVersionWarning

__all__ = ["GPInputWarning", "NumericalWarning", "OldVersionWarning"]
