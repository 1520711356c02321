"""Gaussian-process models."""

from covary.models import deep_gps, gplvm, pyro
from covary.models.approximate_gp import ApproximateGP
from covary.models.base import GP
from covary.models.exact_gp import ExactGP
from covary.models.laplace_gp import LaplaceGP
from covary.models.model_list import AbstractModelList, IndependentModelList
from covary.models.pyro import PyroGP
from covary.models.saas import SaasGP

__all__ = ["GP", "AbstractModelList", "ApproximateGP", "ExactGP", "IndependentModelList", "SaasGP", "deep_gps", "gplvm"]

__all__ += ["LaplaceGP", "PyroGP", "pyro"]


# Earlier names.
AbstractVariationalGP = PyroVariationalGP = VariationalGP = ApproximateGP
__all__ += ["AbstractVariationalGP", "PyroVariationalGP", "VariationalGP"]
