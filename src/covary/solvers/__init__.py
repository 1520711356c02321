"""Solvers turn a covariance, noise included, into a log density for training and a posterior for prediction.

Start with `protocol.py`, which says what a solver promises, and `choice.py`, which picks one. Each family has a
folder, and each file opens with its mathematics. Throughout, K is the covariance of the n observations with their
noise, r is the residual (targets minus prior mean), ``alpha = K^-1 r``, and L is a lower Cholesky factor.
"""

from covary.solvers import algebra as algebra  # gives lazy matrices their structured solves
from covary.solvers.cholesky.solver import Cholesky
from covary.solvers.conjugate_gradients.solver import ConjugateGradients
from covary.solvers.low_rank.solver import LowRank
from covary.solvers.protocol import Conditional, Solver
from covary.solvers.state_space import StateSpace
from covary.solvers.vecchia import Vecchia

__all__ = ["Cholesky", "Conditional", "ConjugateGradients", "LowRank", "Solver", "StateSpace", "Vecchia"]
