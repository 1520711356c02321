"""The iterative solver, which needs only products with the covariance."""

from covary.solvers.conjugate_gradients.solver import ConjugateGradients

__all__ = ["ConjugateGradients"]
