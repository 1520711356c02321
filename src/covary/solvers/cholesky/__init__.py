"""The dense Cholesky solver, which is exact for any covariance."""

from covary.solvers.cholesky.solver import Cholesky

__all__ = ["Cholesky"]
