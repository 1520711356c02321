"""Linear-time inference over one feature, by a Kalman filter and its smoother."""

from covary.solvers.state_space.solver import StateSpace, for_time_series

__all__ = ["StateSpace", "for_time_series"]
