"""Solvers turn a covariance, noise included, into a log density and into a posterior."""

from covary.solvers.cholesky import Cholesky
from covary.solvers.protocol import Conditional, Solver

__all__ = ["Cholesky", "Conditional", "Solver"]
