"""Gaussian-process models."""

from covary._aliases import alias_modules
from covary.models.exact_gp import GP, ExactGP

__all__ = ["GP", "ExactGP"]

alias_modules(__name__, "gp")
