"""Linear-time inference over one feature, by a Kalman filter and its smoother."""

from covary.solvers.state_space.solver import StateSpace

__all__ = ["StateSpace"]
