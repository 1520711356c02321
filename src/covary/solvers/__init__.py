"""Solvers turn a covariance, noise included, into a log density and into a posterior."""

from covary.solvers.cholesky.solver import Cholesky
from covary.solvers.conjugate_gradients.solver import ConjugateGradients
from covary.solvers.low_rank.solver import LowRank
from covary.solvers.protocol import Conditional, Solver
from covary.solvers.state_space import StateSpace
from covary.solvers.vecchia import Vecchia

__all__ = ["Cholesky", "Conditional", "ConjugateGradients", "LowRank", "Solver", "StateSpace", "Vecchia"]
