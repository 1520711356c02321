"""Vecchia's approximation: each observation depends on its nearest neighbours alone."""

from covary.solvers.vecchia.solver import Vecchia

__all__ = ["Vecchia"]
