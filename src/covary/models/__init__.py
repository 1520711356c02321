"""Gaussian-process models."""

from covary._aliases import alias_modules
from covary.models.exact_gp import GP, ExactGP
from covary.models.model_list import IndependentModelList

__all__ = ["GP", "ExactGP", "IndependentModelList"]

alias_modules(__name__, "gp")
