"""The Woodbury solver, for a low-rank covariance plus diagonal noise."""

from covary.solvers.low_rank.solver import LowRank

__all__ = ["LowRank"]
