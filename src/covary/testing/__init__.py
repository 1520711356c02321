"""The conformance suites that covary's own parts pass, for kernels, likelihoods, models and solvers of your own.

Each function works on copies, needs no test framework, and raises one `ConformanceError` for all that fails.
"""

from covary.testing.models import check_model
from covary.testing.parts import check_kernel, check_likelihood, check_solver
from covary.testing.suite import ConformanceError

__all__ = ["ConformanceError", "check_kernel", "check_likelihood", "check_model", "check_solver"]
