"""Gaussian-process models."""

from covary._aliases import alias_modules
from covary.models import deep_gps, gplvm
from covary.models.approximate_gp import ApproximateGP
from covary.models.exact_gp import GP, ExactGP
from covary.models.model_list import AbstractModelList, IndependentModelList
from covary.models.saas import SaasGP

__all__ = ["GP", "AbstractModelList", "ApproximateGP", "ExactGP", "IndependentModelList", "SaasGP", "deep_gps", "gplvm"]

alias_modules(__name__, "gp")

# Earlier names.
AbstractVariationalGP = VariationalGP = ApproximateGP
__all__ += ["AbstractVariationalGP", "VariationalGP"]
